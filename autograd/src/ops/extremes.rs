//! The greatest and least values along axes.

use ebbtide_device::{
    Axes, Axis, DType, Shape,
    kernels::{MapOp, Reduce},
};

use super::{map, reduce::ReducedAxes};
use crate::{TapeEntry, Tensor};

impl Tensor {
    /// The greatest value over these axes, which the result no longer has. It is NaN if any is. Of a mask, it tells
    /// whether any element is true. Equal values share the gradient. Saves a byte an element.
    #[doc(alias = "amax", alias = "any")]
    #[track_caller]
    pub fn max(self, axes: impl Axes) -> Self {
        self.extreme("max", axes, false, true)
    }

    /// Like [`max`](Self::max), for the least value. Of a mask, it tells whether all elements are true.
    #[doc(alias = "amin", alias = "all")]
    #[track_caller]
    pub fn min(self, axes: impl Axes) -> Self {
        self.extreme("min", axes, false, false)
    }

    /// Like [`max`](Self::max), but the axes stay with size 1.
    #[track_caller]
    pub fn max_keep_axes(self, axes: impl Axes) -> Self {
        self.extreme("max_keep_axes", axes, true, true)
    }

    /// Like [`min`](Self::min), but the axes stay with size 1.
    #[track_caller]
    pub fn min_keep_axes(self, axes: impl Axes) -> Self {
        self.extreme("min_keep_axes", axes, true, false)
    }

    /// The [`max`](Self::max) of all elements, as a scalar.
    #[track_caller]
    pub fn max_all(self) -> Self {
        let axes = Shape::from_iter(0..self.shape().len());
        self.max(axes)
    }

    /// The [`min`](Self::min) of all elements, as a scalar.
    #[track_caller]
    pub fn min_all(self) -> Self {
        let axes = Shape::from_iter(0..self.shape().len());
        self.min(axes)
    }

    /// The `i32` index of the first greatest value along `axis`, or of the first NaN. The result no longer has the
    /// axis, whose size must be from 1 to 2³¹.
    #[track_caller]
    pub fn argmax(self, axis: impl Axis) -> Self {
        let axis = self.axis("argmax", axis);
        self.position_of_extreme("argmax", axis, true)
    }

    /// Like [`argmax`](Self::argmax), for the first least value or NaN.
    #[track_caller]
    pub fn argmin(self, axis: impl Axis) -> Self {
        let axis = self.axis("argmin", axis);
        self.position_of_extreme("argmin", axis, false)
    }

    #[track_caller]
    fn extreme(self, op: &str, axes: impl Axes, keeps_axes: bool, greatest: bool) -> Self {
        let axes = self.axes(op, axes);
        let ReducedAxes { kept, result, terms } = ReducedAxes::new(op, &self, axes, keeps_axes);
        assert!(terms > 0, "{op}: {self:?} has no values along the axes {axes:?}");
        let (entry, dtype, x) = (TapeEntry::new([&self]), self.dtype(), self.detach());
        let extreme = x.clone().reduce_to(kept, Reduce::Extreme { greatest }, x.view.dtype).standing_for(dtype);
        if !entry.wants_any() {
            return extreme.reshape(result);
        }
        let winners = x.eq(extreme.clone()).save();
        entry.record(extreme.reshape(result), move |dy, slots| {
            let winners = winners.take();
            let ties = winners.clone().reduce_to(kept, Reduce::IntegerSum, DType::I32);
            let share = map(MapOp::Div, [dy.reshape(kept), ties], DType::F32);
            slots.add(0, map(MapOp::Mul { scale: 1.0 }, [share, winners], dtype));
        })
    }

    #[track_caller]
    fn position_of_extreme(self, op: &str, axis: usize, greatest: bool) -> Self {
        let ReducedAxes { kept, result, terms } = ReducedAxes::new(op, &self, [axis], false);
        assert!(terms > 0, "{op}: {self:?} has no values along axis {axis}");
        self.expect_indexable(op, axis);
        self.reduce_to(kept, Reduce::Position { greatest }, DType::I32).reshape(result)
    }
}
