//! Cutting a tensor into views. In backward, all parts add into one gradient of the whole.

use std::{
    fmt::Debug,
    ops::{Bound, Range, RangeBounds},
};

use ebbtide_device::{
    Axis, Layout,
    kernels::{Map, MapOp},
};

use super::{join::join_pair, rejoin::rejoined, second_order};
use crate::{Call, Slots, TapeEntry, Tensor};

impl Tensor {
    /// A view of a range of positions along `axis`, as in `x.slice(1, 2..)`. Saves nothing.
    ///
    /// As with a Rust slice, a range that passes the end panics.
    #[track_caller]
    pub fn slice(self, axis: impl Axis, range: impl RangeBounds<usize> + Debug) -> Self {
        let axis = self.axis("slice", axis);
        let size = self.shape()[axis];
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        assert!(start <= end && end <= size, "slice: {range:?} is no range of axis {axis} of {self:?}");
        self.narrow(axis, start, end - start)
    }

    /// Views of consecutive parts of `axis`, whose `sizes` add up to its size. Saves nothing.
    #[track_caller]
    pub fn split(self, axis: impl Axis, sizes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let axis = self.axis("split", axis);
        let (size, sizes) = (self.shape()[axis], Vec::from_iter(sizes));
        let total = sizes.iter().copied().try_fold(0, usize::checked_add);
        assert!(total == Some(size), "split: the sizes {sizes:?} do not add up to axis {axis} of {self:?}");
        let (mut ranges, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for len in sizes {
            ranges.push(start..start + len);
            start += len;
        }
        let (entry, whole) = (TapeEntry::new([&self]), self.layout());
        let views = ranges.iter().map(|range| self.clone().with_layout(cut(whole, axis, range))).collect();
        let parts = ranges.clone();
        let entry = entry
            .with_second_order_of_many(move |gradients, slots| second_order::split(gradients, axis, &parts, slots));
        entry.record_views(views, move |gradients, slots| join(gradients, whole.packed(), axis, &ranges, slots))
    }

    /// Views of `count` consecutive parts of `axis`. Saves nothing.
    ///
    /// Each takes `size.div_ceil(count)` positions while they last, as in PyTorch. There are always `count` parts, so
    /// the last ones may be shorter or empty.
    #[track_caller]
    pub fn chunk(self, axis: impl Axis, count: usize) -> Vec<Self> {
        let axis = self.axis("chunk", axis);
        let size = self.shape()[axis];
        assert!(count > 0, "chunk cannot cut {self:?} into 0 parts");
        let len = size.div_ceil(count);
        self.split(axis, (0..count).map(|part| size.saturating_sub(part * len).min(len)))
    }
}

fn cut(whole: Layout, axis: usize, range: &Range<usize>) -> Layout {
    whole.slice(axis, range.start, range.len(), 1)
}

/// Writes each part of the whole's gradient once: a copy of the part's gradient, or zeros if it has none. If the whole
/// has a gradient already, the parts add into it.
fn join(gradients: Vec<Option<Tensor>>, whole: Layout, axis: usize, ranges: &[Range<usize>], slots: &mut Slots<'_>) {
    if let Some(total) = rejoined(&gradients, ranges.iter().map(|range| cut(whole, axis, range)), whole) {
        drop(gradients);
        return slots.add(0, total);
    }
    let gradients = Vec::from_iter(gradients.into_iter().map(|gradient| gradient.map(Tensor::unrounded)));
    let any = gradients.iter().flatten().next().expect("an entry runs only with a gradient");
    if any.shape() == whole.shape {
        return slots.add(0, any.clone());
    }
    let widest = gradients.iter().flatten().map(Tensor::dtype).max_by_key(|dtype| dtype.size());
    let (device, dtype) = (any.device().clone(), widest.unwrap_or(any.dtype()));
    let gradients = match gradients.iter().all(Option::is_some) {
        true => match join_pair(gradients.into_iter().flatten().collect(), axis, whole, dtype) {
            Ok(joined) => return slots.add(0, joined),
            Err(parts) => parts.into_iter().map(Some).collect(),
        },
        false => gradients,
    };
    let mut total = slots.take_at_least(0, dtype);
    let adds = total.is_some();
    for (gradient, range) in gradients.into_iter().zip(ranges) {
        let kernel = match (&gradient, adds) {
            (None, true) => continue,
            (Some(_), true) => Map { op: MapOp::Add, in_place: Some(0) },
            (None, false) => Map { op: MapOp::Fill(0.0), in_place: None },
            (Some(_), false) => Map { op: MapOp::Copy, in_place: None },
        };
        let call = Call::new(&device, kernel).inputs(&gradient);
        let call = match total {
            Some(total) => call.update_part(total, |whole| cut(whole, axis, range)),
            None => call.output_part(whole, cut(whole, axis, range), dtype),
        };
        total = Some(call.run());
    }
    slots.add(0, total.expect("there is a part"));
}
