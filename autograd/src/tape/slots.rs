use std::{collections::BTreeMap, sync::Arc};

use ebbtide_device::{Error, kernels::MapOp};

use super::entry::{Edge, Entry, Input, Leaf};
use crate::{Tensor, ops::map};

/// The gradients that backward has gathered so far.
#[derive(Default)]
pub(super) struct Frontier {
    /// Unrun entries by sequence number, with a slot for each output.
    pub entries: BTreeMap<u64, (Arc<Entry>, Vec<Option<Tensor>>)>,
    pub leaves: BTreeMap<Leaf, Option<Tensor>>,
    pub error: Option<Error>,
}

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
        let Some(Some(Input { edge, shape, dtype, is_outdated })) = self.inputs.get(input) else { return };
        if *is_outdated {
            self.frontier.error.get_or_insert(Error::OutdatedWeight);
        }
        if gradient.shape() != *shape {
            let fits = shape.broadcast(&gradient.shape()) == Some(gradient.shape());
            assert!(fits, "a backward rule gave {gradient:?} for an input of shape {shape:?}");
            gradient = gradient.sum_to(*shape, *dtype);
        }
        let total = match self.frontier.slot(edge).take() {
            Some(partial) => map(MapOp::Add, [partial, gradient], *dtype),
            None => gradient.cast(*dtype),
        };
        if let Err(error) = total.check() {
            self.frontier.error.get_or_insert(error);
        }
        *self.frontier.slot(edge) = Some(total.detach());
    }

    /// Takes what other rules have added to an input's gradient so far, so that a kernel can add into it with
    /// [`Call::update`](crate::Call::update). Hand the result back with [`add`](Self::add). This spares a temporary of
    /// the input's size.
    pub fn take(&mut self, input: usize) -> Option<Tensor> {
        self.frontier.slot(&self.inputs.get(input)?.as_ref()?.edge).take()
    }
}
