use std::{array, fmt, iter, path::Path};

use ebbtide_autograd::{Gradients, PlannedUpdate, Tensor};
use ebbtide_device::Result;

use super::{
    Optimizer, ParamGroup,
    format::{Buffer, Format},
    groups::settings_of,
    non_negative,
    states::{Rule, States, Step},
};
use crate::{Module, Weights};

/// An optimiser made of your rule for one weight, with `N` tensors of state for each. It keeps every promise of
/// [`Optimizer`]: a step is all or nothing, skips gradients that are not finite, can run during backward, and saves and
/// resumes.
///
/// The rule takes a [`StepInfo`], the weight, its gradient and its state, and gives the new weight and the new state.
/// All are `f32` and of the weight's shape, and the state starts as zeros. This is Lion:
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// # let (mut model, x, y) = (Linear::new(8, 1, init), init.normal([4, 8], 1.0), init.normal([4, 1], 1.0));
/// let mut lion = CustomOptimizer::new("Lion", 1e-4, ["momentum"], |step, weight, gradient, [momentum]| {
///     let direction = (&momentum * 0.9 + &gradient * 0.1).sign();
///     let weight = weight * (1.0 - step.lr * step.weight_decay) - direction * step.lr;
///     (weight, [momentum * 0.99 + gradient * 0.01])
/// })
/// .weight_decay(0.1);
/// let gradients = model.forward(x).mse(y).backward()?;
/// lion.step(&mut model, gradients)?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
///
/// The elementwise ops that a rule ends in become one kernel for each weight, which overwrites the weight and the state
/// and takes no memory. A rule may use any other op too, such as a norm or a matrix product. Those run before the first
/// weight changes, and what the kernel reads of them is kept until the step ends.
///
/// Only the gradients are checked: a rule that makes a NaN of finite ones writes it.
#[must_use]
pub struct CustomOptimizer<const N: usize> {
    name: &'static str,
    buffers: [Buffer; N],
    rule: Box<CustomRule<N>>,
    lr: f32,
    weight_decay: f32,
    groups: Vec<ParamGroup>,
    states: States,
}

type CustomRule<const N: usize> =
    dyn Fn(StepInfo<'_>, Tensor, Tensor, [Tensor; N]) -> (Tensor, [Tensor; N]) + Send + Sync;

/// What the rule of a [`CustomOptimizer`] is told of one weight's step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepInfo<'a> {
    /// The weight's name, or its first if it is tied.
    pub name: &'a str,
    /// How many steps the weight has taken, with this one. A step that was skipped does not count.
    pub number: u64,
    /// The learning rate, with the factor of the weight's [`ParamGroup`].
    pub lr: f32,
    /// The optimiser's, or that of the weight's group. It is for the rule to apply.
    pub weight_decay: f32,
}

impl<const N: usize> CustomOptimizer<N> {
    /// With a weight decay of 0. Files hold `name`, and load only into an optimiser of that name. `state` has their
    /// names for each weight's tensors, of which there are at most five.
    #[track_caller]
    pub fn new(
        name: &'static str,
        lr: f32,
        state: [&'static str; N],
        rule: impl Fn(StepInfo<'_>, Tensor, Tensor, [Tensor; N]) -> (Tensor, [Tensor; N]) + Send + Sync + 'static,
    ) -> Self {
        let most = PlannedUpdate::MAX_TARGETS - 1;
        assert!(N <= most, "{name} has {N} tensors of state for each weight, and the most is {most}");
        let are_distinct = (0..N).all(|index| !state[..index].contains(&state[index]));
        assert!(are_distinct, "the state of {name} needs distinct names, got {state:?}");
        let (lr, (groups, states)) = (non_negative("a learning rate", lr), Default::default());
        Self { name, buffers: state.map(Buffer::Floats), rule: Box::new(rule), lr, weight_decay: 0.0, groups, states }
    }

    /// What the rule gets as [`StepInfo::weight_decay`].
    #[track_caller]
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay: non_negative("weight decay", weight_decay), ..self }
    }

    /// Gives some parameters another learning rate or weight decay.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    fn format(&self) -> Format<'_> {
        Format { kind: self.name, buffers: &self.buffers }
    }

    fn parts(&mut self) -> (&mut States, Rule<'_>) {
        let Self { name: kind, ref buffers, ref rule, lr, weight_decay, ref groups, ref mut states } = *self;
        let new_values = move |name: &str, number, gradient, old: &[Tensor]| {
            let (lr, weight_decay) = settings_of(name, groups, lr, weight_decay);
            let (weight, state) = (&old[0], array::from_fn(|index| old[index + 1].clone()));
            let (new, state) = rule(StepInfo { name, number, lr, weight_decay }, weight.clone(), gradient, state);
            let new = Vec::from_iter(iter::once(new).chain(state));
            let fits = |new: &Tensor| {
                (new.shape(), new.dtype(), new.device()) == (weight.shape(), weight.dtype(), weight.device())
            };
            assert!(
                new.iter().all(fits),
                "the rule of {kind} must give tensors like `{name}`, {weight:?}, and gave {new:?}"
            );
            new
        };
        (states, Rule { format: Format { kind, buffers }, step: Step::Custom(Box::new(new_values)) })
    }
}

impl<const N: usize> Optimizer for CustomOptimizer<N> {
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
        self.lr
    }

    #[track_caller]
    fn set_lr(&mut self, lr: f32) {
        self.lr = non_negative("a learning rate", lr);
    }

    fn save_to(&self, model: &dyn Module, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        self.states.save(self.format(), model, path, metadata)
    }

    fn load(&mut self, model: &dyn Module, file: &Weights) -> Result<()> {
        States::load(self.format(), model, file).map(|states| self.states = states)
    }
}

impl<const N: usize> fmt::Debug for CustomOptimizer<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, lr, weight_decay, groups, .. } = self;
        f.debug_struct(name)
            .field("lr", lr)
            .field("weight_decay", weight_decay)
            .field("groups", groups)
            .finish_non_exhaustive()
    }
}
