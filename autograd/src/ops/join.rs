//! Joining tensors.

use ebbtide_device::{
    Axis, DType, Layout,
    kernels::{Map, MapOp},
};

use super::{as_caller, elementwise::map_into};
use crate::{Call, TapeEntry, Tensor};

/// The most elements in a row that come from one part of a pair. Its kernel reads both parts for each element, so the
/// other's must still be in the cache.
const MAX_RUN_OF_A_PAIR: usize = 4096;

/// Two parts of one shape and dtype, joined by an elementwise op, so that they fuse with the ops around them. Such are
/// the halves of a rotary embedding. It gives the parts back if they do not suit.
#[track_caller]
pub(super) fn join_pair(parts: Vec<Tensor>, axis: usize, whole: Layout, dtype: DType) -> Result<Tensor, Vec<Tensor>> {
    let half = whole.shape[axis] / 2;
    let suits = |part: &Tensor| part.shape()[axis] == half && part.dtype() == dtype && part.count() > 0;
    let is_pair = parts.len() == 2 && parts.iter().all(suits) && half * whole.strides[axis] <= MAX_RUN_OF_A_PAIR;
    let Some(split) = is_pair.then(|| whole.split(axis, half)).flatten() else { return Err(parts) };
    let which =
        Tensor::generated(MapOp::Count { start: 0 }, Layout::contiguous([2].into()), DType::I32, parts[0].device());
    let strides = (0..split.shape.len()).map(|other| usize::from(other == axis)).collect();
    let [first, second] = <[_; 2]>::try_from(parts)?.map(|part| {
        let layout = part.layout().split(axis, half).expect("it has as many axes as the whole");
        part.with_layout(layout)
    });
    let operands = [second, first, which.with_layout(Layout { strides, ..split })];
    Ok(map_into(MapOp::Where, operands, split, dtype).with_layout(whole))
}

#[track_caller]
fn join_by_copies(parts: Vec<Tensor>, axis: usize, whole: Layout, dtype: DType) -> Tensor {
    let (mut joined, mut start) = (None, 0);
    for part in parts {
        let cut = whole.slice(axis, start, part.shape()[axis], 1);
        start += cut.shape[axis];
        let copy = Call::new(part.device(), Map { op: MapOp::Copy, in_place: None }).take_input(part);
        joined = Some(match joined {
            Some(joined) => copy.update_part(joined, |_| cut).run(),
            None => copy.output_part(whole, cut, dtype).run(),
        });
    }
    joined.expect("there is a part")
}

impl Tensor {
    /// Joins tensors along an axis that they have.
    #[track_caller]
    pub fn cat(parts: impl IntoIterator<Item = Tensor>, axis: impl Axis) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let first = parts.first().expect("cat needs at least one tensor");
        let axis = first.axis("cat", axis);
        let mut shape = first.shape();
        for part in &parts {
            shape[axis] = part.shape().get(axis).copied().unwrap_or(0);
            assert!(part.shape() == shape && part.dtype() == first.dtype(), "cat on axis {axis}: {first:?}, {part:?}");
        }
        let sizes: Vec<_> = parts.iter().map(|part| part.shape()[axis]).collect();
        shape[axis] = sizes.iter().sum();

        let entry = TapeEntry::new(&parts);
        let layout = Layout::in_order(shape, &first.layout().packed().order());
        let dtype = first.dtype();
        let stored = if parts.iter().any(Self::has_excess_precision) { DType::F32 } else { dtype };
        let parts = parts.into_iter().map(Self::unrounded).collect();
        let joined = match join_pair(parts, axis, layout, stored) {
            Ok(joined) => joined,
            Err(parts) => join_by_copies(parts, axis, layout, stored),
        };
        entry.record_differentiable(joined.standing_for(dtype), move |dy, slots| {
            let mut start = 0;
            for (input, size) in sizes.into_iter().enumerate() {
                slots.add(input, dy.clone().narrow(axis, start, size));
                start += size;
            }
        })
    }

    /// Joins tensors of one shape along a new axis, which is the result's `axis`. Saves nothing.
    #[track_caller]
    pub fn stack(parts: impl IntoIterator<Item = Tensor>, axis: impl Axis) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let first = parts.first().expect("stack needs at least one tensor");
        let axis = first.new_axis("stack", axis);
        for part in &parts {
            let fits = part.shape() == first.shape() && part.dtype() == first.dtype();
            assert!(fits, "stack needs one shape and dtype, got {first:?} and {part:?}");
        }
        Self::cat(as_caller(|| Vec::from_iter(parts.into_iter().map(|part| part.unsqueeze(axis)))), axis)
    }
}
