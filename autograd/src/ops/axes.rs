//! Finding the axes that a caller names, and adding and removing those of size 1.

use ebbtide_device::{Axes, Axis, Layout, Shape};

use crate::{TapeEntry, Tensor};

/// Counted from 0, if it is one of `rank`.
fn resolve(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
}

impl Tensor {
    /// The size of one axis, as in `x.size(-1)`.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> usize {
        self.shape()[self.axis("size", axis)]
    }

    /// A view with a new axis of size 1, which is the result's `axis`. Saves nothing.
    #[track_caller]
    pub fn unsqueeze(self, axis: impl Axis) -> Self {
        let axis = self.new_axis("unsqueeze", axis);
        let Layout { shape, strides, offset } = self.layout();
        // Any stride would do for one position. This one puts the axis outside the later ones when `stack` grows it.
        let stride = (axis..shape.len()).map(|later| shape[later].max(1) * strides[later]).max().unwrap_or(1);
        let with = |old: Shape, new| old[..axis].iter().chain(&[new]).chain(&old[axis..]).copied().collect();
        let layout = Layout { shape: with(shape, 1), strides: with(strides, stride), offset };
        TapeEntry::new([&self]).record_view(self.with_layout(layout), move |dy, slots| slots.add(0, dy.squeeze(axis)))
    }

    /// A view without `axis`, whose size must be 1. Saves nothing.
    #[track_caller]
    pub fn squeeze(self, axis: impl Axis) -> Self {
        let axis = self.axis("squeeze", axis);
        assert!(self.shape()[axis] == 1, "squeeze: axis {axis} of {self:?} is not of size 1");
        let shape = self.shape();
        self.reshape(Shape::from_iter(shape[..axis].iter().chain(&shape[axis + 1..]).copied()))
    }

    /// One of its axes, counted from 0.
    #[track_caller]
    pub(crate) fn axis(&self, op: &str, axis: impl Axis) -> usize {
        let axis = axis.signed();
        let Some(found) = resolve(axis, self.shape().len()) else { panic!("{op}: {self:?} has no axis {axis}") };
        found
    }

    /// Distinct axes of it, counted from 0.
    #[track_caller]
    pub(crate) fn axes(&self, op: &str, axes: impl Axes) -> Shape {
        let (axes, mut found) = (axes.signed(), Shape::default());
        for &axis in &axes {
            let axis = self.axis(op, axis);
            assert!(!found.contains(&axis), "{op}: the axes {axes:?} of {self:?} name {axis} twice");
            found = found.iter().copied().chain([axis]).collect();
        }
        found
    }

    /// An axis of a result that has one more, counted from 0.
    #[track_caller]
    pub(super) fn new_axis(&self, op: &str, axis: impl Axis) -> usize {
        let (axis, rank, most) = (axis.signed(), self.shape().len(), Shape::MAX_RANK);
        assert!(rank < most, "{op}: {self:?} already has {most} axes, which is the most");
        let Some(found) = resolve(axis, rank + 1) else {
            panic!("{op}: a new axis of {self:?} is one of -{} to {rank}, not {axis}", rank + 1)
        };
        found
    }
}
