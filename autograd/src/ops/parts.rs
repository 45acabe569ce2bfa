//! Cutting a tensor into views. In backward, all parts add into one gradient of the whole.

use std::{
    fmt::Debug,
    ops::{Bound, RangeBounds},
};

use crate::Tensor;

impl Tensor {
    /// A view of a range of positions along `axis`, as in `x.slice(1, 2..)`. Saves nothing.
    ///
    /// As with a Rust slice, a range that passes the end panics.
    #[track_caller]
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize> + Debug) -> Self {
        let size = self.expect_axis("slice", axis);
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
    pub fn split(self, axis: usize, sizes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let (size, sizes) = (self.expect_axis("split", axis), Vec::from_iter(sizes));
        let total = sizes.iter().copied().try_fold(0, usize::checked_add);
        assert!(total == Some(size), "split: the sizes {sizes:?} do not add up to axis {axis} of {self:?}");
        let (mut parts, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for len in sizes {
            parts.push(self.clone().narrow(axis, start, len));
            start += len;
        }
        parts
    }

    /// Views of `count` consecutive parts of `axis`. Saves nothing.
    ///
    /// Each takes `size.div_ceil(count)` positions while they last, as in PyTorch. There are always `count` parts, so
    /// the last ones may be shorter or empty.
    #[track_caller]
    pub fn chunk(self, axis: usize, count: usize) -> Vec<Self> {
        let size = self.expect_axis("chunk", axis);
        assert!(count > 0, "chunk cannot cut {self:?} into 0 parts");
        let len = size.div_ceil(count);
        self.split(axis, (0..count).map(|part| size.saturating_sub(part * len).min(len)))
    }
}
