//! Picking whole slices by index.

use ebbtide_device::{
    DType, Shape,
    kernels::{AddRows, SelectRows},
};

use crate::{Call, TapeEntry, Tensor};

/// `table.select_rows(indices).cast(dtype)` for floats, without the rows in between.
#[track_caller]
pub fn select_rows_as(table: Tensor, indices: Tensor, dtype: DType) -> Tensor {
    table.expect_axis("select_rows", 0);
    let is_valid = indices.dtype() == DType::I32 && indices.shape().len() == 1;
    assert!(is_valid, "select_rows needs i32 indices [R], got {indices:?}");
    let converts = dtype == table.dtype() || (dtype.is_float() && table.dtype().is_float());
    assert!(converts, "select_rows cannot give {dtype} from {table:?}");
    let order = Shape::from_iter(0..table.shape().len());
    table.look_up(order, indices, dtype)
}

impl Tensor {
    /// The slices of `axis` at `i32` indices `[R]`. An index outside the axis, such as -1, gives zeros.
    /// Saves the indices.
    ///
    /// Unless `axis` is the outermost in memory, it first makes a passing copy of the whole tensor in which it is.
    /// The result lies that way too.
    #[track_caller]
    pub fn index_select(self, axis: usize, indices: Tensor) -> Self {
        self.expect_axis("index_select", axis);
        let is_valid = indices.dtype() == DType::I32 && indices.shape().len() == 1;
        assert!(is_valid, "index_select needs i32 indices [R], got {indices:?}");
        let (mut order, dtype) = (self.layout().packed().order(), self.dtype());
        order.sort_by_key(|&other| other != axis);
        self.look_up(order, indices, dtype)
    }

    /// The slices of the first axis at `i32` indices `[R]`. An index outside the axis, such as -1, gives zeros.
    /// Saves the indices.
    #[track_caller]
    pub fn select_rows(self, indices: Tensor) -> Self {
        let dtype = self.dtype();
        select_rows_as(self, indices, dtype)
    }

    /// Picks along the axis `order[0]`, from a table whose axes lie in that order.
    #[track_caller]
    fn look_up(self, order: Shape, indices: Tensor, dtype: DType) -> Self {
        let mut inverse = Shape::from_iter(0..order.len());
        inverse.sort_by_key(|&position| order[position]);
        // The entry comes before the views, so that its slot is the one that the table's other readers add into.
        let (entry, own) = (TapeEntry::new([&self]), self.dtype());
        let table = self.detach().permute(order);
        let shape = table.shape();
        let (rows, picks, width) = (shape[0], indices.count(), shape[1..].iter().product());

        let (table, indices) = (table.reshape([rows, width]).contiguous(), indices.contiguous());
        let call = Call::new(table.device(), SelectRows).inputs([&table, &indices]);
        let picked = call.output([picks, width], dtype).run();
        let picked = picked.reshape(Shape::from_iter([picks].into_iter().chain(shape[1..].iter().copied())));
        let picked = picked.permute(inverse);
        let Some(indices) = entry.save_for(0, &indices) else { return picked };
        entry.record(picked, move |dy, slots| {
            let (dy, indices) = (dy.permute(order).reshape([picks, width]).contiguous(), indices.take());
            // One pick adds nothing up, so the table's whole gradient need not go to `f32` and back.
            let wide = if picks == 1 { own } else { DType::F32 };
            let total = match slots.take(0) {
                Some(partial) => partial.cast(wide).permute(order).contiguous().reshape([rows, width]),
                None => Tensor::zeros([rows, width], wide, dy.device()),
            };
            let total = match wide {
                DType::F32 => Call::new(dy.device(), AddRows).inputs([&dy, &indices]).update(total).run(),
                _ => total.add_at(0, &indices.broadcast_to([1, width]), &dy),
            };
            slots.add(0, total.reshape(shape).permute(inverse));
        })
    }
}
