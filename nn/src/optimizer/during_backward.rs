//! A step that updates each weight within backward, so that its gradient can go at once.

use std::{collections::HashMap, mem};

use ebbtide_autograd::{BackwardPass, Gradients, Param, Tensor, off_the_tape};
use ebbtide_device::{Checks, Phase, Place, Result};

use super::{
    batch::Batch,
    states::{Rule, States, Update, nothing_to_train},
};
use crate::Module;

impl States {
    /// See [`Optimizer::step_during_backward`](super::Optimizer::step_during_backward).
    #[track_caller]
    pub(super) fn step_during_backward(&mut self, model: &dyn Module, loss: Tensor, rule: &Rule) -> Result<Gradients> {
        let (device, checks) = (loss.device().clone(), loss.checks().clone());
        let pass = BackwardPass::new(loss, Gradients::default())?;
        self.begin()?;
        self.guard.prepare(&[])?;
        // Backward would wait for these at its end, which is too late to keep a bad index from the weights.
        device.settle(&checks)?;

        Place { phase: Phase::Backward, ..Place::here() }.enter(|| {
            off_the_tape(|| {
                let weights = weights_in(&pass, model, rule);
                self.witnesses.prepare(weights.values().map(|(_, param)| param))?;
                let rest = self.run(pass, weights, rule);
                // Also after an error, since the counts of steps rest on it.
                let concluded = self.witnesses.conclude(&mut self.by_weight);
                let rest = rest?;
                concluded.and_then(|()| self.witnesses.report_if_waiting()).map(|()| rest)
            })
        })
    }

    fn run(
        &mut self,
        pass: BackwardPass,
        mut weights: HashMap<u64, (String, Param)>,
        rule: &Rule,
    ) -> Result<Gradients> {
        // The updates whose weights are still held by a tensor, a rule or a replay to come.
        let (mut waiting, mut trains) = (Vec::new(), false);
        let rest = pass.run_with_pauses(|finals| {
            for (id, gradient) in finals {
                let Some((name, param)) = weights.remove(id) else { continue };
                let Some(gradient) = gradient.take() else { continue };
                trains = true;
                waiting.push(self.prepare_update(name, param, gradient, rule)?);
                self.apply_unheld(&mut waiting, 0)?;
            }
            // The newest may have waited only for the product that gave its input's gradient.
            let newest = waiting.len().saturating_sub(1);
            self.apply_unheld(&mut waiting, newest)
        })?;
        if !trains {
            return Err(nothing_to_train(rest.len()));
        }
        // What holds these outlasts the pass, so they are copied, as in any step.
        waiting.into_iter().try_for_each(|update| self.apply_alone(update)).map(|()| rest)
    }

    /// Applies those from `first` on whose weights nothing else holds.
    fn apply_unheld(&mut self, waiting: &mut Vec<Update>, first: usize) -> Result<()> {
        for update in waiting.split_off(first) {
            if update.param.lock().try_make_exclusive() {
                self.apply_alone(update)?;
            } else {
                waiting.push(update);
            }
        }
        Ok(())
    }

    fn apply_alone(&mut self, mut update: Update) -> Result<()> {
        update.gradient.device().settle(update.gradient.checks())?;
        let param = update.param.clone();
        let mut weight = param.lock();
        weight.make_exclusive()?;
        self.make_state_exclusive(&mut update)?;
        self.witnesses.inspect(param.id(), mem::take(&mut update.name), &update.gradient.clone(), |witness| {
            Batch(vec![(update, &mut weight)]).run(witness, &Checks::default(), &mut self.by_weight)
        })
    }
}

/// The model's trainable weights that the pass may reach, by id. A tied weight goes by its first name.
fn weights_in(pass: &BackwardPass, model: &dyn Module, rule: &Rule) -> HashMap<u64, (String, Param)> {
    let trainable = model.parameters().into_iter().filter(|(_, param)| param.is_trainable());
    let mut all: HashMap<_, _> = trainable.rev().map(|(name, param)| (param.id(), (name, param))).collect();
    let weights = pass.order().filter_map(|id| all.remove_entry(&id));
    // A panic is for now, while no weight has changed.
    weights.inspect(|(_, (name, param))| rule.format.expect_weight(name, &param.tensor())).collect()
}
