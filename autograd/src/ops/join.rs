//! Joining tensors.

use ebbtide_device::{
    DType, Layout,
    kernels::{Map, MapOp},
};

use super::as_caller;
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// Joins tensors along an axis that they have.
    #[track_caller]
    pub fn cat(parts: impl IntoIterator<Item = Tensor>, axis: usize) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let first = parts.first().expect("cat needs at least one tensor");
        first.expect_axis("cat", axis);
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
        let (mut joined, mut start) = (Self::filled(layout, 0.0, stored, first.device()), 0);
        for (part, &size) in parts.into_iter().zip(&sizes) {
            let copy = Call::new(joined.device(), Map { op: MapOp::Copy, in_place: None }).input(&part.unrounded());
            joined = copy.update_part(joined, |whole| whole.slice(axis, start, size, 1)).run();
            start += size;
        }
        entry.record(joined.standing_for(dtype), move |dy, slots| {
            let mut start = 0;
            for (input, size) in sizes.into_iter().enumerate() {
                slots.add(input, dy.clone().narrow(axis, start, size));
                start += size;
            }
        })
    }

    /// Joins tensors of one shape along a new axis, which is the result's `axis`. Saves nothing.
    #[track_caller]
    pub fn stack(parts: impl IntoIterator<Item = Tensor>, axis: usize) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let first = parts.first().expect("stack needs at least one tensor");
        first.expect_new_axis("stack", axis);
        for part in &parts {
            let fits = part.shape() == first.shape() && part.dtype() == first.dtype();
            assert!(fits, "stack needs one shape and dtype, got {first:?} and {part:?}");
        }
        Self::cat(as_caller(|| Vec::from_iter(parts.into_iter().map(|part| part.unsqueeze(axis)))), axis)
    }
}
