//! Picking and adding single elements by index.

use ebbtide_device::{
    Axis, DType, Layout,
    kernels::{Gather, ScatterAdd},
};

use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// For each `i32` index, the element at the same position but with that index along `axis`: along axis 1 of a
    /// matrix, `y[i][j] = x[i][indices[i][j]]`. A negative index gives zero, and one past the axis is an
    /// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange).
    ///
    /// `indices` has as many axes as this tensor, and along the others it is no larger. Saves the indices.
    #[doc(alias = "take_along_dim")]
    #[track_caller]
    pub fn gather(self, axis: impl Axis, indices: Tensor) -> Self {
        let axis = self.axis("gather", axis);
        self.expect_indices("gather", axis, &indices);
        let may_repeat = indices.shape()[axis] > 1;
        let indices = indices.checked_below(self.shape()[axis], "gather", "index");
        let entry = TapeEntry::new([&self]);
        self.pick(entry, axis, indices, may_repeat)
    }

    /// Adds each of `values` to the element that [`gather`](Self::gather) would pick for its index. A negative index
    /// adds nothing, and one past the axis is an error. `values` has this tensor's dtype, a float or `i32`, and
    /// broadcasts to the indices' shape.
    ///
    /// Floats add in `f32`, and on a GPU in no fixed order. Saves the indices.
    #[doc(alias = "bincount")]
    #[track_caller]
    pub fn scatter_add(self, axis: impl Axis, indices: Tensor, values: Tensor) -> Self {
        let axis = self.axis("scatter_add", axis);
        self.expect_indices("scatter_add", axis, &indices);
        let dtype = self.dtype();
        let fits = values.shape().broadcast(&indices.shape()) == Some(indices.shape());
        assert!(fits, "scatter_add: the values {values:?} do not broadcast to the indices {indices:?}");
        let is_valid = values.dtype() == dtype && dtype != DType::U8;
        assert!(is_valid, "scatter_add needs one dtype, a float or i32, got {self:?} and {values:?}");

        let indices = indices.checked_below(self.shape()[axis], "scatter_add", "index");
        let entry = TapeEntry::new([&self, &values]);
        let saved = entry.save_for(1, &indices);
        let total = self.detach().cast(if dtype.is_float() { DType::F32 } else { dtype });
        let total = total.add_at(axis, &indices, &values.detach().broadcast_to(indices.shape())).cast(dtype);
        entry.record(total, move |dy, slots| {
            if let Some(indices) = saved {
                slots.add(1, dy.clone().pick(TapeEntry::new([&dy]), axis, indices.take(), false));
            }
            slots.add(0, dy);
        })
    }

    /// `gather`, recorded in `entry`. Unless two indices `may_repeat` a place, the gradient adds nothing up, and so
    /// needs no `f32`.
    #[track_caller]
    pub(super) fn pick(self, entry: TapeEntry, axis: usize, indices: Tensor, may_repeat: bool) -> Self {
        let (dtype, whole) = (self.dtype(), self.layout());
        let table = self.unrounded().with_layout(reach(whole, axis, &indices));
        let call = Call::new(table.device(), Gather { axis }).inputs([&table, &indices]);
        let picked = call.output_with_layout(indices.layout().packed(), table.dtype()).run().standing_for(dtype);
        let Some(indices) = entry.save_for(0, &indices) else { return picked };
        entry.record(picked, move |dy, slots| {
            let dy = dy.unrounded();
            let wide = if may_repeat { DType::F32 } else { dy.dtype() };
            let total = match slots.take_at_least(0, wide) {
                Some(partial) => partial,
                None => Tensor::filled(whole.packed(), 0.0, wide, dy.device()),
            };
            slots.add(0, total.add_at(axis, &indices.take(), &dy));
        })
    }

    #[track_caller]
    pub(super) fn add_at(self, axis: usize, indices: &Tensor, values: &Tensor) -> Self {
        let call = Call::new(self.device(), ScatterAdd { axis }).inputs([values, indices]);
        call.update_part(self, |whole| reach(whole, axis, indices)).run()
    }

    #[track_caller]
    fn expect_indices(&self, op: &str, axis: usize, indices: &Tensor) {
        let (own, theirs) = (self.shape(), indices.shape());
        let fits =
            own.len() == theirs.len() && (0..own.len()).all(|other| other == axis || theirs[other] <= own[other]);
        assert!(
            fits && indices.dtype() == DType::I32,
            "{op} on axis {axis} of {self:?} needs i32 indices with as many axes, the others no larger, got {indices:?}"
        );
    }

    #[track_caller]
    pub(super) fn expect_indexable(&self, op: &str, axis: usize) {
        assert!(self.expect_axis(op, axis) <= 1 << 31, "{op}: axis {axis} of {self:?} is too long for i32 indices");
    }
}

/// The part of a table that indices along `axis` can reach.
fn reach(table: Layout, axis: usize, indices: &Tensor) -> Layout {
    let mut shape = indices.shape();
    shape[axis] = table.shape[axis];
    Layout { shape, ..table }
}
