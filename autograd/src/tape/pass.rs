//! A backward pass that says when each parameter's gradient is final, so that it can be sent while the rest runs.

use std::{
    collections::{BTreeMap, HashSet},
    iter, mem,
};

use ebbtide_device::Result;

use super::{
    Gradients,
    backward::{discard, run},
    node::{Edge, Leaf},
    off_the_tape,
    slots::Frontier,
};
use crate::{Tensor, recompute::aside};

/// A backward pass that has not run yet. Dropping it frees the graph.
pub struct BackwardPass {
    frontier: Frontier,
    /// Each parameter with the oldest entry that adds to its gradient, from the last to be final to the first.
    finals: Vec<(u64, Leaf)>,
}

impl BackwardPass {
    /// What `loss.backward_onto(earlier)` would run.
    #[track_caller]
    pub fn new(loss: Tensor, earlier: Gradients) -> Result<Self> {
        let one = loss.unit_gradient();
        let pass = Self::of(off_the_tape(|| loss.into_frontier(one, earlier))?);
        pass.frontier.error.clone().map_or(Ok(pass), Err)
    }

    pub(super) fn of(frontier: Frontier) -> Self {
        Self { finals: finals(&frontier), frontier }
    }

    /// Makes each parameter's [witness](Tensor::witness) while its gradient is still on the card.
    pub(super) fn run_with_witnesses(self) -> Result<Gradients> {
        let mut by_id = BTreeMap::new();
        let mut gradients = self.run(|id, gradient| {
            let witness = gradient.as_ref().map(Tensor::witness);
            witness.iter().try_for_each(Tensor::check)?;
            by_id.extend(witness.map(|witness| (id, witness)));
            Ok(())
        })?;
        gradients.witnesses =
            gradients.by_leaf.keys().filter_map(|leaf| Some((*leaf, by_id.remove(&leaf.id)?))).collect();
        Ok(gradients)
    }

    /// The ids of the parameters that may get a gradient, in the order in which those will be final.
    pub fn order(&self) -> impl Iterator<Item = u64> {
        self.finals.iter().rev().map(|(_, leaf)| leaf.id)
    }

    /// Calls `on_final` with each id of [`order`](Self::order) and its gradient, which it may take. An error from it
    /// ends the pass.
    pub fn run(self, mut on_final: impl FnMut(u64, &mut Option<Tensor>) -> Result<()>) -> Result<Gradients> {
        self.run_with_pauses(|finals| finals.iter_mut().try_for_each(|(id, gradient)| on_final(*id, gradient)))
    }

    /// Like `run`, with one call between any two entries, for all the gradients that have become final, if any.
    pub fn run_with_pauses(
        mut self,
        mut pause: impl FnMut(&mut [(u64, Option<Tensor>)]) -> Result<()>,
    ) -> Result<Gradients> {
        let frontier = mem::take(&mut self.frontier);
        let hand_over = |frontier: &mut Frontier| {
            if frontier.error.is_some() {
                return;
            }
            let next = frontier.entries.last_key_value().map(|(&sequence, _)| sequence);
            let leaves =
                Vec::from_iter(iter::from_fn(|| Some(self.finals.pop_if(|(oldest, _)| next < Some(*oldest))?.1)));
            let mut finals =
                Vec::from_iter(leaves.iter().map(|leaf| (leaf.id, frontier.leaves.remove(leaf).flatten())));
            frontier.error = aside(|| pause(&mut finals)).err();
            frontier.leaves.extend(leaves.into_iter().zip(finals.into_iter().map(|(_, gradient)| gradient)));
        };
        off_the_tape(|| run(frontier, hand_over))
    }
}

impl Drop for BackwardPass {
    fn drop(&mut self) {
        discard(mem::take(&mut self.frontier));
    }
}

fn finals(frontier: &Frontier) -> Vec<(u64, Leaf)> {
    // What only an earlier pass has reached is final from the start.
    let mut oldest: BTreeMap<_, _> = frontier.leaves.keys().map(|&leaf| (leaf, u64::MAX)).collect();
    let mut unvisited: Vec<_> = frontier.entries.values().map(|(entry, _)| entry.clone()).collect();
    let mut seen = HashSet::new();
    while let Some(entry) = unvisited.pop() {
        for input in entry.pending.lock().iter().flat_map(|pending| &pending.inputs).flatten() {
            match &input.edge {
                Edge::Leaf(leaf, _) => {
                    let oldest = oldest.entry(*leaf).or_insert(u64::MAX);
                    *oldest = entry.sequence.min(*oldest);
                }
                Edge::Output(earlier, _) => unvisited.extend(seen.insert(earlier.sequence).then(|| earlier.clone())),
            }
        }
    }
    let mut finals: Vec<_> =
        oldest.into_iter().filter(|(leaf, _)| leaf.is_param).map(|(leaf, at)| (at, leaf)).collect();
    finals.sort_unstable();
    finals
}
