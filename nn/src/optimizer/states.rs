//! What optimisers share: the state of each weight, and a step that changes all or nothing.

use std::{collections::HashMap, mem};

use ebbtide_autograd::{Gradients, Param, Tensor, WeakParam, off_the_tape};
use ebbtide_device::{Category, Checks, DType, Device, Error, Kernel, Place, Result};

use super::guard::Guard;
use crate::Module;

#[derive(Debug, Default)]
pub(super) struct States {
    /// By `Param::id`.
    pub by_weight: HashMap<u64, State>,
    guard: Guard,
}

#[derive(Debug)]
pub(super) struct State {
    weight: WeakParam,
    /// Laid out like the weight. They never leave the optimiser, so a kernel can always overwrite them.
    pub buffers: Vec<Tensor>,
    /// With the last one, which the device may yet turn out to have skipped.
    steps_started: u64,
    last_step: Checks,
}

/// One weight's update, with the memory for its gradient and its state.
struct Update<K> {
    kernel: K,
    name: String,
    param: Param,
    gradient: Tensor,
    /// The weight's steps, with this one.
    steps: u64,
    new_buffers: Option<Vec<Tensor>>,
}

impl State {
    pub fn new(weight: &Param, buffers: Vec<Tensor>, steps: u64) -> Self {
        Self { weight: weight.downgrade(), buffers, steps_started: steps, last_step: Checks::default() }
    }

    /// The steps that have changed the weight, which lies on `device`.
    pub fn steps(&self, device: &Device) -> u64 {
        self.steps_started - u64::from(device.outcome(&self.last_step).is_err())
    }
}

impl States {
    /// Runs `kernel(name, t)` on each weight and `buffers` tensors of state. `t` counts its steps from 1.
    #[track_caller]
    pub fn step<K: Kernel>(
        &mut self,
        model: &dyn Module,
        gradients: Gradients,
        buffers: usize,
        kernel: impl Fn(&str, u64) -> K,
    ) -> Result<()> {
        self.by_weight.retain(|_, state| state.weight.is_alive());
        let step = || self.prepare(model, gradients, buffers, kernel).and_then(|updates| self.apply(updates));
        Place::here().enter(|| off_the_tape(step))
    }

    /// Makes the new state, and runs the groups' predicates. It changes no value.
    fn prepare<K>(
        &self,
        model: &dyn Module,
        mut gradients: Gradients,
        buffers: usize,
        kernel: impl Fn(&str, u64) -> K,
    ) -> Result<Vec<Update<K>>> {
        gradients.check()?;
        let (given, mut updates) = (gradients.len(), Vec::new());
        for (name, param) in model.parameters() {
            // Taking the gradient out leaves none for a tied weight's other names.
            let Some(gradient) = gradients.remove(&param).filter(|_| param.is_trainable()) else { continue };
            let weight = param.tensor();
            assert!(weight.dtype() == DType::F32, "an optimiser needs f32 weights, and `{name}` is {weight:?}");
            let gradient = gradient.to_layout(weight.layout().packed());
            let state = self.by_weight.get(&param.id());
            let steps = state.map_or(0, |state| state.steps(weight.device())) + 1;
            let has_buffers = state.is_some_and(|state| state.buffers.len() == buffers);
            let new_buffer = |_| weight.zeros_like().reported_as(Category::OptimizerState);
            let new_buffers = (!has_buffers).then(|| Vec::from_iter((0..buffers).map(new_buffer)));
            new_buffers.iter().flatten().chain([&gradient]).try_for_each(Tensor::check)?;
            updates.push(Update { kernel: kernel(&name, steps), name, param, gradient, steps, new_buffers });
        }
        if updates.is_empty() {
            return Err(Error::invalid(format!(
                "the step at {} would train nothing: none of its {given} gradients is for a trainable weight of its \
                 model. Pass the model that the loss was computed with",
                Place::current()
            )));
        }
        Ok(updates)
    }

    fn apply<K: Kernel>(&mut self, mut updates: Vec<Update<K>>) -> Result<()> {
        updates.sort_by_key(|update| update.param.id());
        let params: Vec<_> = updates.iter().map(|update| update.param.clone()).collect();
        let gradients: Vec<_> =
            updates.iter_mut().map(|update| (mem::take(&mut update.name), &update.gradient)).collect();
        self.guard.prepare(&gradients)?;

        // Until the locks go, no thread can take a weight and no eviction can hold on to one, so no more is copied.
        let mut weights: Vec<_> = params.iter().map(Param::lock).collect();
        weights.iter_mut().try_for_each(|weight| weight.make_exclusive())?;
        self.guard.inspect(gradients)?;

        for (Update { kernel, param, gradient, steps, new_buffers, .. }, weight) in
            updates.into_iter().zip(&mut weights)
        {
            let verdict = self.guard.verdict_on(gradient.device());
            let state = self.by_weight.entry(param.id()).or_insert_with(|| State::new(&param, Vec::new(), 0));
            if let Some(buffers) = new_buffers {
                state.buffers = buffers;
            }
            // Only the driver can fail here, and what it refuses, it refuses for the first weight.
            weight.overwrite(&kernel, &[&gradient, &verdict.not_finite], &mut state.buffers)?;
            (state.steps_started, state.last_step) = (steps, verdict.check.clone());
        }
        Ok(())
    }
}
