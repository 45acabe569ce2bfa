//! What optimisers share: the state of each weight, and a step that changes all or nothing.

use std::{
    collections::HashMap,
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use ebbtide_autograd::{Gradients, Param, PlannedUpdate, Tensor, WeakParam, off_the_tape};
use ebbtide_device::{Category, Checks, Device, Error, Place, Result, kernels::WeightStep};

use super::{batch::Batch, format::Format, guard::Guard, witnesses::Witnesses};
use crate::Module;

#[derive(Debug, Default)]
pub(super) struct States {
    /// By `Param::id`.
    pub by_weight: HashMap<u64, State>,
    pub guard: Guard,
    pub witnesses: Witnesses,
}

#[derive(Debug)]
pub(super) struct State {
    weight: WeakParam,
    /// They leave the optimiser only for a custom rule, so a built-in kernel can always overwrite them.
    pub buffers: Vec<Tensor>,
    /// With the last one, which the device may yet turn out to have skipped.
    pub steps_started: u64,
    pub last_step: LastStep,
}

/// Tells whether a weight's last update was skipped.
#[derive(Clone, Debug, Default)]
pub(super) struct LastStep {
    pub check: Checks,
    /// The update's place among those that the check covers.
    pub position: usize,
    /// How many of those were taken even so, once the check has failed.
    pub taken: Arc<AtomicUsize>,
}

/// What sets one optimiser's step apart from another's.
pub(super) struct Rule<'a> {
    pub format: Format<'a>,
    pub step: Step<'a>,
}

pub(super) enum Step<'a> {
    BuiltIn(Box<StepFor<'a>>),
    Custom(Box<NewValuesFor<'a>>),
}

/// The settings for the weight of a name, at its step of a number, counted from 1.
pub(super) type StepFor<'a> = dyn Fn(&str, u64) -> WeightStep + 'a;

/// Likewise the new weight and state, from the gradient and the old ones.
pub(super) type NewValuesFor<'a> = dyn Fn(&str, u64, Tensor, &[Tensor]) -> Vec<Tensor> + 'a;

pub(super) enum Change {
    BuiltIn(WeightStep),
    Custom(Box<PlannedUpdate>),
}

/// One weight's update, with the memory for its gradient and its state.
pub(super) struct Update {
    pub change: Change,
    pub name: String,
    pub param: Param,
    pub gradient: Tensor,
    /// What the guard looks at in its place.
    witness: Option<Tensor>,
    /// The weight's steps, with this one.
    pub steps: u64,
    pub new_buffers: Option<Vec<Tensor>>,
}

impl State {
    pub fn new(weight: &Param, buffers: Vec<Tensor>, steps: u64) -> Self {
        Self { weight: weight.downgrade(), buffers, steps_started: steps, last_step: LastStep::default() }
    }

    /// The steps that have changed the weight, which lies on `device`.
    pub fn steps(&self, device: &Device) -> u64 {
        let LastStep { check, position, taken } = &self.last_step;
        let was_skipped = device.outcome(check).is_err() && *position >= taken.load(Ordering::Relaxed);
        self.steps_started - u64::from(was_skipped)
    }
}

impl States {
    /// See [`Optimizer::step`](super::Optimizer::step).
    #[track_caller]
    pub fn step(&mut self, model: &dyn Module, gradients: Gradients, rule: &Rule) -> Result<()> {
        self.begin()?;
        let step = || self.prepare(model, gradients, rule).and_then(|updates| self.apply(updates));
        Place::here().enter(|| off_the_tape(step))
    }

    /// Frees the state of weights that are gone, and reports a step during backward that stopped early.
    pub fn begin(&mut self) -> Result<()> {
        self.by_weight.retain(|_, state| state.weight.is_alive());
        self.witnesses.report()
    }

    fn prepare(&self, model: &dyn Module, mut gradients: Gradients, rule: &Rule) -> Result<Vec<Update>> {
        gradients.check()?;
        let (given, mut updates) = (gradients.len(), Vec::new());
        for (name, param) in model.parameters() {
            let witness = gradients.witness_of(&param);
            // Taking the gradient out leaves none for a tied weight's other names.
            let Some(gradient) = gradients.remove(&param).filter(|_| param.is_trainable()) else { continue };
            updates.push(Update { witness, ..self.prepare_update(name, param, gradient, rule)? });
        }
        if updates.is_empty() { Err(nothing_to_train(given)) } else { Ok(updates) }
    }

    /// Makes the new state, and runs the groups' predicates and a custom rule. It changes no value.
    pub fn prepare_update(&self, name: String, param: Param, gradient: Tensor, rule: &Rule) -> Result<Update> {
        let (weight, buffers) = (param.tensor(), rule.format.buffers);
        rule.format.expect_weight(&name, &weight);
        let gradient = gradient.to_layout(weight.layout().packed());
        let state = self.by_weight.get(&param.id());
        let steps = state.map_or(0, |state| state.steps(weight.device())) + 1;
        let has_buffers = state.is_some_and(|state| state.buffers.len() == buffers.len());
        let zeros = buffers.iter().map(|buffer| buffer.zeros_for(&weight).reported_as(Category::OptimizerState));
        let new_buffers = (!has_buffers).then(|| Vec::from_iter(zeros));
        new_buffers.iter().flatten().chain([&gradient]).try_for_each(Tensor::check)?;
        let change = match &rule.step {
            Step::BuiltIn(step) => Change::BuiltIn(step(&name, steps)),
            Step::Custom(new_values) => {
                let buffers = new_buffers.as_ref().or(state.map(|state| &state.buffers)).into_iter().flatten();
                let old = Vec::from_iter([weight.detach()].into_iter().chain(buffers.cloned()));
                let compute = || new_values(&name, steps, gradient.clone().detach(), &old);
                Change::Custom(Box::new(PlannedUpdate::new("a custom optimiser's step", &old, compute)?))
            }
        };
        Ok(Update { change, name, param, gradient, witness: None, steps, new_buffers })
    }

    /// Copies the state that a custom rule has kept a tensor of.
    pub fn make_state_exclusive(&mut self, update: &mut Update) -> Result<()> {
        let Change::Custom(_) = update.change else { return Ok(()) };
        let old_buffers = self.by_weight.get_mut(&update.param.id()).map(|state| &mut state.buffers);
        let mut buffers = update.new_buffers.as_mut().or(old_buffers).into_iter().flatten();
        buffers.try_for_each(|buffer| buffer.make_exclusive(Category::OptimizerState))
    }

    fn apply(&mut self, mut updates: Vec<Update>) -> Result<()> {
        updates.sort_by_cached_key(|update| update.param.id());
        let params: Vec<_> = updates.iter().map(|update| update.param.clone()).collect();
        self.guard.prepare(&updates.iter().map(|update| &update.gradient).collect::<Vec<_>>())?;

        // Until the locks go, no thread can take a weight and no eviction can hold on to one, so no more is copied.
        let mut weights: Vec<_> = params.iter().map(Param::lock).collect();
        weights.iter_mut().try_for_each(|weight| weight.make_exclusive())?;
        updates.iter_mut().try_for_each(|update| self.make_state_exclusive(update))?;
        for Update { gradient, witness, .. } in &mut updates {
            *witness = gradient.witness_if_needed(witness.take())?;
        }
        let inspected =
            updates.iter_mut().map(|it| (mem::take(&mut it.name), it.witness.as_ref().unwrap_or(&it.gradient)));
        self.guard.inspect(inspected.collect())?;

        let batches = Batch::deal(updates.into_iter().zip(&mut weights));
        // Only now is the verdict sure to be on the card. Without it, every update would need room on the host.
        let verdict_for = |batch: &Batch| self.guard.verdict_on(batch.device());
        // A lone batch on the card is all or nothing by itself.
        let to_secure = batches.iter().filter(|batch| batches.len() > 1 || batch.device().is_offloading());
        let secured = to_secure.map(|batch| batch.secure(&verdict_for(batch).not_finite, &self.by_weight));
        let mut secured = secured.collect::<Result<Vec<_>>>()?.into_iter();
        for batch in batches {
            let (verdict, _secured) = (verdict_for(&batch), secured.next());
            // Only the driver can fail here, and what it refuses, it refuses for the first batch.
            batch.run(&verdict.not_finite, &verdict.check, &mut self.by_weight)?;
        }
        Ok(())
    }
}

pub(super) fn nothing_to_train(gradients: usize) -> Error {
    Error::invalid(format!(
        "the step at {} would train nothing: none of its {gradients} gradients is for a trainable weight of its model. \
         Pass the model that the loss was computed with",
        Place::current()
    ))
}
