//! Copies into another dtype or layout.

use ebbtide_device::{DType, Layout, kernels::MapOp};

use super::elementwise::map_into;
use crate::{TapeEntry, Tensor};

/// Kernels load 16 bytes at a time.
pub(super) const ALIGNMENT: usize = 16;

impl Tensor {
    /// Converts the elements. A float becomes an integer by truncation, and leaves the tape.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype && !self.has_excess_precision() {
            return self.unchanged();
        }
        let entry = TapeEntry::new([dtype.is_float().then_some(&self)]);
        let (layout, x) = (self.layout().packed(), self.unrounded());
        entry.record_view(if x.dtype() == dtype { x } else { x.copy_as(dtype, layout) }, |dy, slots| slots.add(0, dy))
    }

    /// The same values, row-major in memory and 16-byte aligned. It copies only if they are not.
    #[track_caller]
    pub fn contiguous(self) -> Self {
        let layout = Layout::contiguous(self.shape());
        self.to_layout(layout)
    }

    /// The same `[N, C, …]` values, lying as `[N, …, C]` and 16-byte aligned. It copies only if they do not.
    /// Convolutions and pooling do this themselves, and their results lie so.
    #[track_caller]
    pub fn channels_last(self) -> Self {
        assert!(self.shape().len() >= 3, "channels_last needs at least 3 axes, got {self:?}");
        self.channels_innermost()
    }

    /// The same values, aligned and in a dense layout.
    #[doc(hidden)]
    #[track_caller]
    pub fn to_layout(self, layout: Layout) -> Self {
        let (dtype, stored, offset) = (self.dtype(), self.view.dtype, self.layout().offset);
        if self.layout().matches(&layout) && (offset * stored.size()).is_multiple_of(ALIGNMENT) {
            let mut same = self.unchanged();
            same.view.layout = Layout { offset, ..layout };
            return same;
        }
        let entry = TapeEntry::new([&self]);
        entry.record_view(self.copy_as(stored, layout).standing_for(dtype), |dy, slots| slots.add(0, dy))
    }

    #[track_caller]
    pub(crate) fn copy_as(self, dtype: DType, layout: Layout) -> Self {
        map_into(MapOp::Copy, [self.unrounded()], layout, dtype)
    }
}
