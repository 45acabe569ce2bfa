//! Picking whole slices by index.

use ebbtide_device::{
    Axis, DType, Shape,
    kernels::{AddRows, SelectRows},
};

use crate::{Call, TapeEntry, Tensor};

/// `table.select_rows(ids).cast(dtype)` for a matrix of floats, without the rows in between.
#[track_caller]
pub fn embed(table: Tensor, ids: Tensor, dtype: DType) -> Tensor {
    table.expect_float("Embedding");
    let [entries, _] = table.dims();
    table.look_up([0, 1].into(), ids.checked_below(entries, "Embedding", "id"), dtype)
}

impl Tensor {
    /// The slices of `axis` at `i32` indices `[R]`. A negative index gives zeros, and one past the axis is an
    /// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange). Saves the indices.
    ///
    /// Unless `axis` is the outermost in memory, it first makes a passing copy of the whole tensor in which it is.
    /// The result lies that way too.
    #[track_caller]
    pub fn index_select(self, axis: impl Axis, indices: Tensor) -> Self {
        let axis = self.axis("index_select", axis);
        let indices = self.expect_slices("index_select", axis, indices);
        let (mut order, dtype) = (self.layout().packed().order(), self.dtype());
        order.sort_by_key(|&other| other != axis);
        self.look_up(order, indices, dtype)
    }

    /// Like [`index_select`](Self::index_select) on the first axis, with a row-major result.
    #[track_caller]
    pub fn select_rows(self, indices: Tensor) -> Self {
        let indices = self.expect_slices("select_rows", 0, indices);
        let (order, dtype) = (Shape::from_iter(0..self.shape().len()), self.dtype());
        self.look_up(order, indices, dtype)
    }

    #[track_caller]
    fn expect_slices(&self, op: &'static str, axis: usize, indices: Tensor) -> Tensor {
        let size = self.expect_axis(op, axis);
        let is_valid = indices.dtype() == DType::I32 && indices.shape().len() == 1;
        assert!(is_valid, "{op} needs i32 indices [R], got {indices:?}");
        indices.checked_below(size, op, "index")
    }

    /// Picks along the axis `order[0]`, from a table whose axes lie in that order.
    #[track_caller]
    pub(super) fn look_up(self, order: Shape, indices: Tensor, dtype: DType) -> Self {
        let inverse = order.inverse_order();
        // The entry comes before the views, so that its slot is the one that the table's other readers add into.
        let (entry, own) = (TapeEntry::new([&self]), self.dtype());
        let stored = if dtype == own { self.view.dtype } else { dtype };
        let table = self.unrounded().permute(order);
        let shape = table.shape();
        let (rows, picks, width) = (shape[0], indices.count(), shape[1..].iter().product());

        let (table, indices) = (table.reshape([rows, width]).contiguous(), indices.contiguous());
        let call = Call::new(table.device(), SelectRows).inputs([&table, &indices]);
        let picked = call.output([picks, width], stored).run().standing_for(dtype);
        let picked = picked.reshape(Shape::from_iter([picks].into_iter().chain(shape[1..].iter().copied())));
        let picked = picked.permute(inverse);
        let Some(indices) = entry.save_for(0, &indices) else { return picked };
        entry.record(picked, move |dy, slots| {
            let (dy, indices) = (dy.unrounded().permute(order).reshape([picks, width]).contiguous(), indices.take());
            // One pick adds nothing up, so the table's whole gradient need not go to `f32` and back.
            let wide = if picks == 1 && dy.dtype() == own { own } else { DType::F32 };
            let total = match slots.take_at_least(0, wide) {
                Some(partial) => partial.permute(order).contiguous().reshape([rows, width]),
                None => Tensor::zeros([rows, width], wide, dy.device()),
            };
            let total = match total.dtype() {
                DType::F32 => Call::new(dy.device(), AddRows).inputs([&dy, &indices]).update(total).run(),
                _ => total.add_at(0, &indices.broadcast_to([1, width]), &dy),
            };
            slots.add(0, total.reshape(shape).permute(inverse));
        })
    }
}
