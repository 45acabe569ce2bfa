//! Adding and removing axes of size 1.

use ebbtide_device::{Layout, Shape};

use crate::{TapeEntry, Tensor};

impl Tensor {
    /// A view with a new axis of size 1, which is the result's `axis`. Saves nothing.
    #[track_caller]
    pub fn unsqueeze(self, axis: usize) -> Self {
        self.expect_new_axis("unsqueeze", axis);
        let Layout { shape, strides, offset } = self.layout();
        // Any stride would do for one position. This one puts the axis outside the later ones when `stack` grows it.
        let stride = (axis..shape.len()).map(|later| shape[later].max(1) * strides[later]).max().unwrap_or(1);
        let with = |old: Shape, new| old[..axis].iter().chain(&[new]).chain(&old[axis..]).copied().collect();
        let layout = Layout { shape: with(shape, 1), strides: with(strides, stride), offset };
        TapeEntry::new([&self]).record_view(self.with_layout(layout), move |dy, slots| slots.add(0, dy.squeeze(axis)))
    }

    /// A view without `axis`, whose size must be 1. Saves nothing.
    #[track_caller]
    pub fn squeeze(self, axis: usize) -> Self {
        assert!(self.expect_axis("squeeze", axis) == 1, "squeeze: axis {axis} of {self:?} is not of size 1");
        let shape = self.shape();
        self.reshape(Shape::from_iter(shape[..axis].iter().chain(&shape[axis + 1..]).copied()))
    }

    #[track_caller]
    pub(super) fn expect_new_axis(&self, op: &str, axis: usize) {
        let (rank, most) = (self.shape().len(), Shape::MAX_RANK);
        assert!(axis <= rank, "{op}: a new axis of {self:?} is one of 0 to {rank}, not {axis}");
        assert!(rank < most, "{op}: {self:?} already has {most} axes, which is the most");
    }
}
