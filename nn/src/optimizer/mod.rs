mod adamw;
mod file;
mod groups;
mod guard;
mod loss_scale;
mod schedule;
mod sgd;
mod states;

use std::path::Path;

pub use adamw::AdamW;
use ebbtide_autograd::Gradients;
use ebbtide_device::{Error, Result};
pub use groups::ParamGroup;
pub use loss_scale::LossScale;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::{Module, Weights};

/// Moves a model's weights along their gradients.
///
/// What the methods promise holds for [`Sgd`] and [`AdamW`]. One of your own can compute new values under `no_grad` and
/// store them with `Param::set`, and need not implement `save_to` and `load`.
pub trait Optimizer {
    /// Updates each trainable weight of `model` that has a gradient, once even if it is tied. Weights must be `f32`.
    ///
    /// After an error no weight and no state has changed, and the loop can go on. It is an error if no gradient is for
    /// one of its trainable weights. It overwrites each weight in place, unless a tensor still holds the old value.
    ///
    /// If any gradient holds a NaN or an infinity, the whole step is skipped, with [`Error::NotFinite`]. On the CPU,
    /// and among several ranks, that step gives it. A lone GPU's step does not wait, so the error comes from `sync`, or
    /// else from this optimiser's next step, which is then not taken either.
    #[track_caller]
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()>;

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
