//! The updates that go to a device as one kernel call.

use std::{collections::HashMap, iter, mem};

use ebbtide_autograd::{ParamLock, Tensor};
use ebbtide_device::{Checks, Device, Result, Secured, kernels::UpdateWeights};

use super::states::{Change, LastStep, State, Update};

/// Each update with its weight, which was made exclusive. There is at least one.
pub(super) struct Batch<'a, 'lock>(pub Vec<(Update, &'a mut ParamLock<'lock>)>);

impl<'a, 'lock> Batch<'a, 'lock> {
    /// One batch for each device. On one that offloads, each weight goes alone, since its operands must all be on one
    /// side. The newest go first: that is backward's order as a rule, which suits those that run on the host.
    /// A custom update is a kernel of its own, and goes alone too.
    pub fn deal(updates: impl DoubleEndedIterator<Item = (Update, &'a mut ParamLock<'lock>)>) -> Vec<Self> {
        let (mut whole, mut singles) = (Vec::<Self>::new(), Vec::new());
        for (update, weight) in updates.rev() {
            let device = update.gradient.device();
            match whole.iter_mut().find(|batch| batch.device() == device) {
                Some(batch) => batch.0.push((update, weight)),
                None if device.is_offloading() || matches!(update.change, Change::Custom(_)) => {
                    singles.push(Self(vec![(update, weight)]))
                }
                None => whole.push(Self(vec![(update, weight)])),
            }
        }
        whole.into_iter().chain(singles).collect()
    }

    pub fn device(&self) -> &Device {
        self.0[0].0.gradient.device()
    }

    /// Of the built-in updates.
    fn kernel(&self) -> UpdateWeights {
        let step_of = |(update, _): &(Update, _)| match update.change {
            Change::BuiltIn(step) => Some(step),
            Change::Custom(_) => None,
        };
        UpdateWeights(self.0.iter().filter_map(step_of).collect())
    }

    /// Makes sure that it will find room, so that no step stops halfway.
    pub fn secure(&self, not_finite: &Tensor, states: &HashMap<u64, State>) -> Result<Secured> {
        let mut operands = Vec::new();
        for (update, weight) in &self.0 {
            let old_buffers = states.get(&update.param.id()).map(|state| &state.buffers);
            operands.extend([weight.tensor(), &update.gradient, not_finite]);
            operands.extend(update.new_buffers.as_ref().or(old_buffers).into_iter().flatten());
        }
        match &self.0[0].0.change {
            Change::BuiltIn(_) => Tensor::secure(&self.kernel(), &operands),
            Change::Custom(planned) => planned.secure(&operands),
        }
    }

    /// Enqueues the kernel, which does nothing unless `not_finite` is 0. `check` will tell the host of that.
    pub fn run(mut self, not_finite: &Tensor, check: &Checks, states: &mut HashMap<u64, State>) -> Result<()> {
        let kernel = self.kernel();
        let take_buffers = |(update, _): &mut (Update, _)| {
            let state = states.entry(update.param.id()).or_insert_with(|| State::new(&update.param, Vec::new(), 0));
            update.new_buffers.take().unwrap_or_else(|| mem::take(&mut state.buffers))
        };
        let mut buffers: Vec<_> = self.0.iter_mut().map(take_buffers).collect();

        let (mut inputs, mut outputs, mut custom) = (Vec::new(), Vec::new(), None);
        for ((update, weight), buffers) in self.0.iter_mut().zip(&mut buffers) {
            inputs.push(&update.gradient);
            if let Change::Custom(planned) = &mut update.change {
                custom = Some(planned);
            }
            outputs.extend(iter::once(weight.to_overwrite()).chain(buffers));
        }
        inputs.push(not_finite);
        let outcome = match custom {
            Some(planned) => planned.unless(not_finite).run(outputs),
            None => Tensor::overwrite(&kernel, &inputs, outputs),
        };

        let last_step = LastStep { check: check.clone(), ..LastStep::default() };
        for ((update, _), buffers) in self.0.iter().zip(buffers) {
            let state = states.get_mut(&update.param.id()).expect("it was made above");
            state.buffers = buffers;
            if outcome.is_ok() {
                (state.steps_started, state.last_step) = (update.steps, last_step.clone());
            }
        }
        outcome
    }
}
