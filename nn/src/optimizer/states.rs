//! What optimisers share: the state of each weight, and a step that allocates before it writes.

use std::{collections::HashMap, mem};

use ebbtide_autograd::{Call, Gradients, Param, Tensor};
use ebbtide_device::{Category, DType, Kernel, Place, Result};

use crate::Module;

/// By `Param::id`.
#[derive(Debug, Default)]
pub(super) struct States(pub(super) HashMap<u64, State>);

#[derive(Debug, Default)]
pub(super) struct State {
    /// Laid out like the weight. They never leave the optimiser, so a kernel can always overwrite them.
    pub buffers: Vec<Tensor>,
    pub steps: u64,
}

/// One weight's update, with all the memory that it needs.
struct Update<K> {
    kernel: K,
    param: Param,
    gradient: Tensor,
    new_buffers: Option<Vec<Tensor>>,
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
        for Update { kernel, param, gradient, new_buffers } in self.prepare(model, gradients, buffers, kernel)? {
            let state = self.0.entry(param.id()).or_default();
            let buffers = new_buffers.unwrap_or_else(|| mem::take(&mut state.buffers));
            state.steps += 1;
            let update = |weight| {
                let call = Call::new(gradient.device(), kernel).input(&gradient).update(weight);
                let mut updated = buffers.into_iter().fold(call, Call::update).run_vec().into_iter();
                let weight = updated.next().expect("it is the first output");
                state.buffers = updated.map(|buffer| buffer.booked_as(Category::OptimizerState)).collect();
                weight
            };
            Place::here().enter(|| param.update(update));
            // Only the driver can fail here.
            param.tensor().check()?;
        }
        Ok(())
    }

    /// Everything that can run out of memory, or runs a group's predicate. It changes no value.
    #[track_caller]
    fn prepare<K>(
        &self,
        model: &dyn Module,
        mut gradients: Gradients,
        buffers: usize,
        kernel: impl Fn(&str, u64) -> K,
    ) -> Result<Vec<Update<K>>> {
        gradients.check()?;
        let mut updates = Vec::new();
        for (name, param) in model.parameters() {
            // Taking the gradient out leaves none for a tied weight's other names.
            let Some(gradient) = gradients.remove(&param).filter(|_| param.is_trainable()) else { continue };
            Place::here().enter(|| make_exclusive(&param))?;
            let weight = param.tensor();
            assert!(weight.dtype() == DType::F32, "an optimiser needs f32 weights, and `{name}` is {weight:?}");
            let gradient = gradient.to_layout(weight.layout().packed());
            let state = self.0.get(&param.id());
            let kernel = kernel(&name, state.map_or(0, |state| state.steps) + 1);
            let has_buffers = state.is_some_and(|state| state.buffers.len() == buffers);
            let new_buffer = |_| weight.zeros_like().booked_as(Category::OptimizerState);
            let new_buffers =
                Place::here().enter(|| (!has_buffers).then(|| Vec::from_iter((0..buffers).map(new_buffer))));
            new_buffers.iter().flatten().chain([&gradient]).try_for_each(Tensor::check)?;
            updates.push(Update { kernel, param, gradient, new_buffers });
        }
        Ok(updates)
    }
}

/// Copies the weight if some tensor still holds its buffer.
fn make_exclusive(param: &Param) -> Result<()> {
    let mut outcome = Ok(());
    param.update(|weight| {
        let exclusive = weight.exclusive();
        outcome = exclusive.check();
        if outcome.is_ok() { exclusive } else { weight }
    });
    outcome
}
