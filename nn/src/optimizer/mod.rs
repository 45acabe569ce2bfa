mod adamw;
mod schedule;
mod sgd;
mod states;

pub use adamw::AdamW;
use ebbtide_autograd::Gradients;
use ebbtide_device::Result;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::Module;

/// Moves a model's weights along their gradients.
pub trait Optimizer {
    /// Updates each trainable weight of `model` that has a gradient, once even if it is tied. Weights must be `f32`.
    ///
    /// It allocates before it writes: if a gradient carries an error or memory runs out, no weight and no state has
    /// changed, and the loop can go on. It overwrites each weight in place, unless a tensor still holds the old value.
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()>;

    /// The learning rate.
    fn lr(&self) -> f32;

    /// Sets the learning rate from the next step on, such as to [`Schedule::at`].
    fn set_lr(&mut self, lr: f32);
}

#[track_caller]
fn non_negative(what: &str, value: f32) -> f32 {
    assert!(value >= 0.0 && value.is_finite(), "{what} must be finite and at least 0, got {value}");
    value
}
