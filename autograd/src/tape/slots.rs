use std::{collections::BTreeMap, sync::Arc};

use ebbtide_device::{Checks, DType, Device, Error, kernels::MapOp};

use super::entry::{Edge, Entry, Input, Leaf};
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
    /// For each output of a narrowing cast: how many more terms its gradient may take in 16 bits.
    pub narrow_terms_left: BTreeMap<(u64, usize), usize>,
}

/// A cast weight sums its gradient in `f32` from the second term on. An activation is far larger, and its few readers
/// add in place, so it does so only past this many.
const NARROW_TERMS_OF_AN_ACTIVATION: usize = 4;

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

    fn narrow_terms_left(&mut self, edge: &Edge) -> Option<&mut usize> {
        let Edge::Output(entry, output) = edge else { return None };
        let terms = if entry.version.is_some() { 1 } else { NARROW_TERMS_OF_AN_ACTIVATION };
        entry.is_narrowed.then(|| self.narrow_terms_left.entry((entry.sequence, *output)).or_insert(terms))
    }

    /// What an input's gradient is summed in, once it has taken a term of this dtype.
    fn dtype_of_sum(&mut self, input: &Input, term: DType) -> DType {
        match self.narrow_terms_left(&input.edge) {
            Some(&mut left) if left == 0 || term == DType::F32 => DType::F32,
            _ => input.dtype,
        }
    }
}

/// Where a backward rule puts the gradients of its op's inputs.
pub struct Slots<'a> {
    pub(super) inputs: &'a [Option<Input>],
    pub(super) frontier: &'a mut Frontier,
}

impl Slots<'_> {
    /// Whether this input's gradient is wanted.
    pub fn wants(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    /// Adds to an input's gradient, if that is wanted. It sums over the axes along which the input was broadcast, and
    /// casts to the input's dtype.
    #[track_caller]
    pub fn add(&mut self, input: usize, mut gradient: Tensor) {
        let Some(Some(input @ Input { edge, shape, is_outdated, .. })) = self.inputs.get(input) else { return };
        let dtype = self.frontier.dtype_of_sum(input, gradient.dtype());
        if let Some(left) = self.frontier.narrow_terms_left(edge) {
            *left = if dtype == DType::F32 { 0 } else { *left - 1 };
        }
        if *is_outdated {
            self.frontier.error.get_or_insert(Error::OutdatedWeight);
        }
        if gradient.shape() != *shape {
            let fits = shape.broadcast(&gradient.shape()) == Some(gradient.shape());
            assert!(fits, "a backward rule gave {gradient:?} for an input of shape {shape:?}");
            gradient = gradient.sum_to(*shape, dtype);
        }
        let total = match self.frontier.slot(edge).take() {
            Some(partial) => map(MapOp::Add, [partial, gradient.unrounded()], dtype),
            None => gradient.cast(dtype),
        };
        if let Err(error) = total.check() {
            self.frontier.error.get_or_insert(error);
        }
        *self.frontier.slot(edge) = Some(total.detach());
    }

    /// Takes what other rules have added to an input's gradient so far, so that a kernel can add into it with
    /// [`Call::update`](crate::Call::update). Hand the result back with [`add`](Self::add). This spares a temporary of
    /// the input's size. It has the input's dtype: a sum that is kept in more bits stays where it is.
    pub fn take(&mut self, input: usize) -> Option<Tensor> {
        let input = self.inputs.get(input)?.as_ref()?;
        let is_narrow = self.frontier.dtype_of_sum(input, input.dtype) == input.dtype;
        self.frontier.slot(&input.edge).take_if(|_| is_narrow)
    }

    /// Like `take`, for a kernel that can add into `f32` too. The result is `f32` if `dtype` is, or if the sum must be.
    pub(crate) fn take_at_least(&mut self, input: usize, dtype: DType) -> Option<Tensor> {
        let input = self.inputs.get(input)?.as_ref()?;
        let dtype = if dtype == DType::F32 { dtype } else { self.frontier.dtype_of_sum(input, dtype) };
        Some(self.frontier.slot(&input.edge).take()?.cast(dtype))
    }
}
