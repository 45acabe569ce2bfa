use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use ebbtide_device::{Checks, DType, Device, Error, kernels::MapOp};

use super::{
    node::{Edge, Entry, Input, Leaf},
    second_order::Taped,
};
use crate::{Tensor, ops::map};

/// The gradients that backward has gathered so far.
#[derive(Default)]
pub(super) struct Frontier {
    /// Unrun entries by sequence number, with a slot for each output.
    pub entries: BTreeMap<u64, (Arc<Entry>, Vec<Option<Tensor>>)>,
    pub leaves: BTreeMap<Leaf, Option<Tensor>>,
    pub error: Option<Error>,
    /// The loss's device, and the checks that the loss carries.
    pub checks: Option<(Device, Checks)>,
    /// How many sums each 16-bit gradient has been through, by its leaf's or its entry's number and its output.
    pub sums: BTreeMap<(u64, usize), usize>,
}

/// An activation's gradient is large, and has few terms as a rule. It is summed in `f32` only after this many.
const MAX_NARROW_SUMS: usize = 16;

impl Frontier {
    pub fn slot(&mut self, edge: &Edge) -> &mut Option<Tensor> {
        match edge {
            Edge::Leaf(leaf, _) => self.leaves.entry(*leaf).or_default(),
            Edge::Output(entry, output) => {
                let empty = || (entry.clone(), vec![None; entry.outputs]);
                &mut self.entries.entry(entry.sequence).or_insert_with(empty).1[*output]
            }
        }
    }

    fn count_sum(&mut self, input: &Input) {
        if input.dtype != DType::F32 && self.slot(&input.edge).is_some() {
            *self.sums.entry(key(&input.edge)).or_default() += 1;
        }
    }

    /// What an input's gradient is stored in, once it has taken a term that is stored in `term`. That is `f32` for an
    /// input with excess precision, for a cast weight from its second term on, and for a long sum.
    fn dtype_of_sum(&mut self, input: &Input, term: DType) -> DType {
        let is_weight = input.edge.version().is_some();
        let is_wide = input.has_excess_precision
            || (is_weight && (term == DType::F32 || self.slot(&input.edge).is_some()))
            || self.sums.get(&key(&input.edge)).is_some_and(|&sums| sums >= MAX_NARROW_SUMS);
        if is_wide { DType::F32 } else { input.dtype }
    }
}

pub(super) fn key(edge: &Edge) -> (u64, usize) {
    match edge {
        Edge::Leaf(leaf, _) => (leaf.id, 0),
        Edge::Output(entry, output) => (entry.sequence, *output),
    }
}

/// Where a backward rule puts the gradients of its op's inputs.
pub struct Slots<'a> {
    pub(super) inputs: &'a [Option<Input>],
    pub(super) frontier: &'a mut Frontier,
    /// Only for a second-order rule.
    pub(super) taped: Option<&'a Taped<'a>>,
}

impl Slots<'_> {
    /// Whether this input's gradient is wanted.
    pub fn wants(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    /// Adds to an input's gradient, if that is wanted. It sums over the axes along which the input was broadcast, and
    /// casts to the input's dtype.
    #[track_caller]
    pub fn add(&mut self, input: usize, gradient: Tensor) {
        if self.taped.is_some() {
            return self.add_on_tape(input, gradient);
        }
        let Some(Some(input @ Input { edge, shape, is_outdated, .. })) = self.inputs.get(input) else { return };
        self.frontier.count_sum(input);
        let mut gradient = gradient.unrounded();
        let dtype = self.frontier.dtype_of_sum(input, gradient.dtype());
        if *is_outdated {
            self.frontier.error.get_or_insert(Error::OutdatedWeight);
        }
        if gradient.shape() != *shape {
            let fits = shape.broadcast(&gradient.shape()) == Some(gradient.shape());
            assert!(fits, "a backward rule gave {gradient:?} for an input of shape {shape:?}");
            gradient = gradient.sum_to(*shape, dtype);
        }
        let total = match self.frontier.slot(edge).take() {
            Some(partial) => map(MapOp::Add, [partial.unrounded(), gradient], dtype),
            None => gradient.cast(dtype),
        };
        if total.value.error().is_some()
            && let Err(error) = total.check()
        {
            self.frontier.error.get_or_insert(error);
        }
        *self.frontier.slot(edge) = Some(total.detach().standing_for(input.dtype));
        self.mark_gated(edge, false);
    }

    /// Whether this input is a ReLU's output, and this rule, after its [`take`](Self::take), has the whole of that
    /// output's gradient. A kernel that reads the input anyway can then zero the total where the input is not positive,
    /// and hand it to [`add_gated`](Self::add_gated). That spares the ReLU a pass, and changes no bit.
    #[doc(hidden)]
    pub fn can_gate(&mut self, input: usize) -> bool {
        let Some(Some(Input { edge: edge @ Edge::Output(entry, _), .. })) = self.inputs.get(input) else {
            return false;
        };
        entry.gate.is_some() && !entry.has_unrun_readers() && self.frontier.slot(edge).is_none()
    }

    /// Like `add`. `is_gated` says that the gradient is zero where the input is not positive.
    #[doc(hidden)]
    #[track_caller]
    pub fn add_gated(&mut self, input: usize, gradient: Tensor, is_gated: bool) {
        let Some(Some(Input { edge, .. })) = self.inputs.get(input) else { return };
        let is_whole = self.frontier.slot(edge).is_none();
        self.add(input, gradient);
        self.mark_gated(edge, is_gated && is_whole);
    }

    fn mark_gated(&self, edge: &Edge, is_gated: bool) {
        if let Edge::Output(entry, _) = edge {
            entry.gate.iter().for_each(|gate| gate.store(is_gated, Ordering::Relaxed));
        }
    }

    /// Takes what other rules have added to an input's gradient so far, so that a kernel can add into it with
    /// [`Call::update`](crate::Call::update). Hand the result back with [`add`](Self::add). This spares a temporary of
    /// the input's size. It is `None` too where the sum is kept in more bits than the input's dtype has.
    pub fn take(&mut self, input: usize) -> Option<Tensor> {
        let input = self.inputs.get(input)?.as_ref().filter(|_| self.taped.is_none())?;
        let is_narrow = self.frontier.dtype_of_sum(input, input.dtype) == input.dtype;
        self.frontier.slot(&input.edge).take_if(|_| is_narrow)
    }

    /// Like `take`, for a kernel that can add into `f32` too. The result is `f32` if `dtype` is, or if the sum must be.
    pub(crate) fn take_at_least(&mut self, input: usize, dtype: DType) -> Option<Tensor> {
        // A kernel that added into a sum on the tape would lose its graph.
        let input = self.inputs.get(input)?.as_ref().filter(|_| self.taped.is_none())?;
        let dtype = if dtype == DType::F32 { dtype } else { self.frontier.dtype_of_sum(input, dtype) };
        Some(self.frontier.slot(&input.edge).take()?.cast(dtype))
    }

    /// Like `take_at_least`, for a term that covers the whole input, and so makes the sum longer.
    pub(crate) fn take_for_term(&mut self, input: usize, dtype: DType) -> Option<Tensor> {
        self.frontier.count_sum(self.inputs.get(input)?.as_ref()?);
        self.take_at_least(input, dtype)
    }
}
