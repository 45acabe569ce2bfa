use std::path::Path;

use ebbtide_autograd::{Gradients, Tensor};
use ebbtide_device::{
    Result,
    kernels::{SgdStep, WeightStep},
};

use super::{
    Optimizer, ParamGroup,
    format::{Buffer, Format},
    groups::settings_of,
    non_negative,
    states::{Rule, States, Step},
};
use crate::{Module, Weights};

/// Stochastic gradient descent, with PyTorch's arithmetic:
/// `velocity = momentum * velocity + gradient + weight_decay * weight`, then `weight -= lr * velocity`.
///
/// With momentum it keeps one tensor for each weight, and without it none.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// # let (mut model, x, y) = (Linear::new(8, 1, init), init.normal([4, 8], 1.0), init.normal([4, 1], 1.0));
/// let mut optimizer = Sgd::new(0.1).momentum(0.9).weight_decay(1e-4);
/// let gradients = model.forward(x).mse(y).backward()?;
/// optimizer.step(&mut model, gradients)?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Sgd {
    kernel: SgdStep,
    groups: Vec<ParamGroup>,
    states: States,
}

impl Sgd {
    /// Without momentum or weight decay.
    #[track_caller]
    pub fn new(lr: f32) -> Self {
        let kernel = SgdStep { lr: non_negative("a learning rate", lr), momentum: 0.0, weight_decay: 0.0 };
        Self { kernel, groups: Vec::new(), states: States::default() }
    }

    /// The share of the velocity that lasts to the next step.
    #[track_caller]
    pub fn momentum(mut self, momentum: f32) -> Self {
        self.kernel.momentum = non_negative("momentum", momentum);
        self
    }

    /// The multiple of each weight that is added to its gradient.
    #[track_caller]
    pub fn weight_decay(mut self, weight_decay: f32) -> Self {
        self.kernel.weight_decay = non_negative("weight decay", weight_decay);
        self
    }

    /// Gives some parameters another learning rate or weight decay.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    fn format(&self) -> Format<'static> {
        Format { kind: "SGD", buffers: if self.kernel.momentum == 0.0 { &[] } else { &[Buffer::Floats("velocity")] } }
    }

    fn parts(&mut self) -> (&mut States, Rule<'_>) {
        let (format, own, groups) = (self.format(), self.kernel, &self.groups);
        let step = move |name: &str, _| {
            let (lr, weight_decay) = settings_of(name, groups, own.lr, own.weight_decay);
            WeightStep::Sgd(SgdStep { lr, weight_decay, ..own })
        };
        (&mut self.states, Rule { format, step: Step::BuiltIn(Box::new(step)) })
    }
}

impl Optimizer for Sgd {
    #[track_caller]
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()> {
        let (states, rule) = self.parts();
        states.step(model, gradients, &rule)
    }

    #[track_caller]
    fn step_during_backward(&mut self, model: &mut dyn Module, loss: Tensor) -> Result<Gradients> {
        let (states, rule) = self.parts();
        states.step_during_backward(model, loss, &rule)
    }

    fn lr(&self) -> f32 {
        self.kernel.lr
    }

    #[track_caller]
    fn set_lr(&mut self, lr: f32) {
        self.kernel.lr = non_negative("a learning rate", lr);
    }

    fn save_to(&self, model: &dyn Module, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        self.states.save(self.format(), model, path, metadata)
    }

    fn load(&mut self, model: &dyn Module, file: &Weights) -> Result<()> {
        States::load(self.format(), model, file).map(|states| self.states = states)
    }
}
