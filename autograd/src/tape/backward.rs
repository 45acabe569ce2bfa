use std::collections::BTreeMap;

use ebbtide_device::{Error, Result};

use super::{
    BackwardPass, Gradients, Slots,
    node::{Edge, Input, Pending},
    off_the_tape,
    slots::Frontier,
};
use crate::{
    Tensor,
    ops::as_caller,
    recompute::{end_backward, unrecorded},
};

impl Tensor {
    /// The gradients of this loss, which has one element.
    ///
    /// Each entry of the tape runs once, and frees what it saved at once. So the graph is gone
    /// afterwards, and on an error too. Only views of a parameter or a tracked input last, and its `cast`,
    /// `contiguous`, `channels_last` and `to_device`.
    ///
    /// Once all is enqueued, it waits for the forward pass's checks of indices, and for no more. A loss that was
    /// computed from its gradients is an [`Error::GradientInLoss`]: for that, use [`grad`](Self::grad).
    ///
    /// ```
    /// # use ebbtide_autograd::*;
    /// # use ebbtide_device::{DType, Device};
    /// # let device = Device::dry();
    /// let weight = Param::new(Tensor::ones([3], DType::F32, &device));
    /// let x = Tensor::ones([8, 3], DType::F32, &device).tracked();
    /// let gradients = (x.clone() * weight.tensor()).tanh().mean_all().backward()?;
    /// assert_eq!(gradients.get(&weight).unwrap().dims(), [3]);
    /// assert_eq!(gradients.of(&x).unwrap().dims(), [8, 3]);
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    #[track_caller]
    pub fn backward(self) -> Result<Gradients> {
        self.backward_onto(Gradients::default())
    }

    /// Like [`backward`](Self::backward), adding to the gradients of earlier passes. This trains on a batch in parts,
    /// with only one set of gradients in memory.
    #[track_caller]
    pub fn backward_onto(self, earlier: Gradients) -> Result<Gradients> {
        let one = self.unit_gradient();
        self.backward_with(one, earlier)
    }

    /// Like [`backward`](Self::backward), from a given gradient of this tensor.
    #[track_caller]
    pub fn backward_from(self, gradient: Tensor) -> Result<Gradients> {
        let fits = gradient.shape() == self.shape() && gradient.device() == self.device();
        assert!(fits, "backward_from: {gradient:?} is no gradient of {self:?}");
        self.backward_with(gradient, Gradients::default())
    }

    fn backward_with(self, gradient: Tensor, earlier: Gradients) -> Result<Gradients> {
        let is_offloading = self.device().is_offloading();
        let frontier = off_the_tape(|| self.into_frontier(gradient, earlier))?;
        if is_offloading {
            BackwardPass::of(frontier).run_with_witnesses()
        } else {
            off_the_tape(|| run(frontier, |_| ()))
        }
    }

    #[track_caller]
    pub(super) fn unit_gradient(&self) -> Tensor {
        assert!(
            self.count() == 1,
            "backward needs a loss of one element, got {self:?}: reduce it, or use backward_from"
        );
        as_caller(|| unrecorded(|| Tensor::full(self.shape(), 1.0, self.dtype(), self.device())))
    }

    pub(super) fn into_frontier(mut self, gradient: Tensor, earlier: Gradients) -> Result<Frontier> {
        let refusal = self.is_from_gradient.then_some(Error::GradientInLoss);
        let Some(edge) = self.edge.take() else { return self.check().and(Err(refusal.unwrap_or(Error::NotTracked))) };
        let gradient = gradient.detach();
        let error = self.check().and(gradient.check()).and(earlier.check()).err().or(refusal);
        let checks = Some((self.device().clone(), self.checks.join(&gradient.checks)));
        let leaves = earlier.by_leaf.into_iter().map(|(leaf, gradient)| (leaf, Some(gradient))).collect();
        let mut frontier = Frontier { error, leaves, checks, ..Frontier::default() };
        let inputs = [Some(Input::new(&self, edge, false))];
        Slots { inputs: &inputs, frontier: &mut frontier, taped: None }.add(0, gradient);
        Ok(frontier)
    }
}

/// Calls `between` before each entry, and after the last.
pub(super) fn run(mut frontier: Frontier, mut between: impl FnMut(&mut Frontier)) -> Result<Gradients> {
    let mut followers = Vec::new();
    loop {
        between(&mut frontier);
        if let Some(error) = frontier.error.take() {
            discard(frontier);
            return Err(error);
        }
        let follower = followers.pop().and_then(|sequence| frontier.entries.remove_entry(&sequence));
        let Some((_, (entry, gradients))) = follower.or_else(|| frontier.entries.pop_last()) else { break };
        if gradients.iter().all(Option::is_none) {
            continue;
        }
        match entry.take_pending() {
            Some(Pending { inputs, rule, place, small_operands, .. }) => {
                place.enter(|| rule(gradients, &mut Slots { inputs: &inputs, frontier: &mut frontier, taped: None }));
                drop(small_operands);
                followers.extend(inputs.iter().flatten().filter_map(|input| match &input.edge {
                    Edge::Output(earlier, _) => earlier.can_follow(&entry).then_some(earlier.sequence),
                    Edge::Leaf(..) => None,
                }));
            }
            None => frontier.error = Some(Error::GraphConsumed),
        }
    }
    // The last gradients are still deferred. Newest first, so that each can bring the others into its kernel.
    frontier.leaves.values().rev().flatten().try_for_each(Tensor::check)?;
    // Only now, so that the device has the whole pass to get on with.
    frontier.checks.iter().try_for_each(|(device, checks)| device.settle(checks))?;
    let gradients = frontier.leaves.into_iter().filter_map(|(leaf, gradient)| Some((leaf, gradient?.into_gradient())));
    frontier.checks.iter().for_each(|(device, _)| end_backward(device));
    Ok(Gradients { by_leaf: gradients.collect(), witnesses: BTreeMap::new() })
}

/// Frees the rest of a failed step, even if the caller still holds some of its tensors.
pub(super) fn discard(frontier: Frontier) {
    // Newest first, as backward goes, so that each entry is met once and after all its readers.
    let mut entries: BTreeMap<_, _> =
        frontier.entries.into_iter().map(|(sequence, (entry, _))| (sequence, entry)).collect();
    while let Some((_, entry)) = entries.pop_last() {
        let Some(pending) = entry.take_pending() else { continue };
        entries.extend(pending.inputs.into_iter().flatten().filter_map(|input| match input.edge {
            Edge::Output(entry, _) => Some((entry.sequence, entry)),
            Edge::Leaf(..) => None,
        }));
    }
}
