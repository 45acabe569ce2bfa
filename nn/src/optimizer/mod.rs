mod adamw;
mod batch;
mod custom;
mod during_backward;
mod file;
mod format;
mod groups;
mod guard;
mod loss_scale;
mod schedule;
mod sgd;
mod states;
mod witnesses;

use std::path::Path;

pub use adamw::AdamW;
pub use custom::{CustomOptimizer, StepInfo};
use ebbtide_autograd::{Gradients, Tensor};
use ebbtide_device::{Error, Result};
pub use groups::ParamGroup;
pub use loss_scale::LossScale;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::{Module, Weights};

/// Moves a model's weights along their gradients.
///
/// What the methods promise holds for [`Sgd`], [`AdamW`] and any [`CustomOptimizer`], which runs a rule of yours.
/// Implement this trait only for what that cannot express, such as state of another shape than its weight: compute new
/// values under `no_grad`, and store them with `Param::set`. `save_to` and `load` are optional.
pub trait Optimizer {
    /// Updates each trainable weight of `model` that has a gradient, once even if it is tied. Weights must be `f32`,
    /// or `bf16` for [`AdamW::compact`].
    ///
    /// After an error no weight and no state has changed, and the loop can go on. It is an error if no gradient is for
    /// one of its trainable weights. It overwrites each weight in place, unless a tensor still holds the old value.
    ///
    /// If any gradient holds a NaN or an infinity, the whole step is skipped, with [`Error::NotFinite`]. On the CPU,
    /// and among several ranks, that step gives it. A lone GPU's step does not wait, so the error comes from `sync`, or
    /// else from this optimiser's next step, which is then not taken either.
    #[track_caller]
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()>;

    /// Runs backward from `loss`, and updates each weight as soon as its gradient is final. The gradient is then freed,
    /// so they never all exist at once. The results are those of `backward` and then [`step`](Self::step). It gives
    /// the gradients that it did not use, such as those of tracked inputs.
    ///
    /// A weight that a tensor, a later rule or a replay still holds waits for that, with its gradient.
    ///
    /// It gives up two things:
    /// - **Whatever needs all the gradients first:** clipping by their norm, a [`LossScale`], micro-batches, and
    ///   averaging over ranks.
    /// - **A step that is all or nothing.** After an error within backward, such as running out of memory, the weights
    ///   that it had reached have taken the step and the others have not. Each weight agrees with its own state, so the
    ///   loop can go on. An error of the forward pass, such as an index past its axis, still changes nothing.
    ///
    /// A gradient that holds a NaN or an infinity still reaches no weight and no state. The updates on its device stop
    /// there, and [`Error::NotFinite`] comes when it would from `step`.
    ///
    /// By default it is `backward` and then `step`, which saves no memory.
    ///
    /// ```
    /// # use ebbtide_nn::*;
    /// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
    /// # let (mut model, x, y) = (Linear::new(8, 1, init), init.normal([4, 8], 1.0), init.normal([4, 1], 1.0));
    /// let mut optimizer = AdamW::new(3e-4);
    /// let loss = model.forward(x).mse(y);
    /// optimizer.step_during_backward(&mut model, loss)?;
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    #[track_caller]
    fn step_during_backward(&mut self, model: &mut dyn Module, loss: Tensor) -> Result<Gradients> {
        let (mut rest, mut own) = (loss.backward()?, Gradients::default());
        for (_, param) in model.parameters() {
            rest.remove(&param).into_iter().for_each(|gradient| own.insert(&param, gradient));
        }
        self.step(model, own).map(|()| rest)
    }

    /// The learning rate, before any [`ParamGroup`]'s factor.
    fn lr(&self) -> f32;

    /// Sets the learning rate from the next step on, such as to [`Schedule::at`].
    #[track_caller]
    fn set_lr(&mut self, lr: f32);

    /// Writes `model`'s parameters, their state in this optimiser and its dropouts' generators as one file, as
    /// [`save_weights`](crate::save_weights) does. Settings such as the learning rate are not in it.
    /// Keys that start with `optimizer` are reserved.
    fn save(&self, model: &dyn Module, path: impl AsRef<Path>, metadata: &[(&str, &str)]) -> Result<()>
    where
        Self: Sized,
    {
        self.save_to(model, path.as_ref(), metadata)
    }

    /// What [`save`](Self::save) calls. It is the one to implement, and the one that a `&dyn Optimizer` has.
    fn save_to(&self, model: &dyn Module, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        let _ = (model, metadata);
        Err(Error::file(path, "this optimiser cannot save its state"))
    }

    /// Sets `model`'s parameters and replaces this optimiser's state, by parameter name, from a file that
    /// [`save`](Self::save) wrote. Later steps are those that the saved pair would have taken. After an error neither
    /// has changed.
    fn load(&mut self, model: &dyn Module, file: &Weights) -> Result<()> {
        let _ = model;
        Err(Error::file(&file.path, "this optimiser cannot load its state"))
    }
}

impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()> {
        O::step(self, model, gradients)
    }

    fn step_during_backward(&mut self, model: &mut dyn Module, loss: Tensor) -> Result<Gradients> {
        O::step_during_backward(self, model, loss)
    }

    fn lr(&self) -> f32 {
        O::lr(self)
    }

    fn set_lr(&mut self, lr: f32) {
        O::set_lr(self, lr);
    }

    fn save_to(&self, model: &dyn Module, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        O::save_to(self, model, path, metadata)
    }

    fn load(&mut self, model: &dyn Module, file: &Weights) -> Result<()> {
        O::load(self, model, file)
    }
}

#[track_caller]
fn non_negative(what: &str, value: f32) -> f32 {
    assert!(value >= 0.0 && value.is_finite(), "{what} must be finite and at least 0, got {value}");
    value
}
