//! Joining tensors, and picking from them.

use ebbtide_device::{
    DType, Layout, Shape,
    kernels::{AddRows, Map, MapOp, SelectRows},
};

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
        let (mut joined, mut start) = (Self::filled(layout, 0.0, first.dtype(), first.device()), 0);
        for (part, &size) in parts.into_iter().zip(&sizes) {
            let copy = Call::new(joined.device(), Map { op: MapOp::Copy, in_place: None }).input(&part);
            joined = copy.update_part(joined, |whole| whole.slice(axis, start, size, 1)).run();
            start += size;
        }
        entry.record(joined, move |dy, slots| {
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
        Self::cat(parts.into_iter().map(|part| part.unsqueeze(axis)), axis)
    }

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
        let mut order = self.layout().packed().order();
        order.sort_by_key(|&other| other != axis);
        let mut inverse = Shape::from_iter(0..order.len());
        inverse.sort_by_key(|&position| order[position]);
        self.permute(order).select_rows(indices).permute(inverse)
    }

    /// The slices of the first axis at `i32` indices `[R]`. An index outside the axis, such as -1, gives zeros.
    /// Saves the indices.
    #[track_caller]
    pub fn select_rows(self, indices: Tensor) -> Self {
        let (shape, rows) = (self.shape(), self.expect_axis("select_rows", 0));
        let is_valid = indices.dtype() == DType::I32 && indices.shape().len() == 1;
        assert!(is_valid, "select_rows needs i32 indices [R], got {indices:?}");
        let (picks, width) = (indices.count(), shape[1..].iter().product());

        let entry = TapeEntry::new([&self]);
        let (table, indices) = (self.detach().reshape([rows, width]).contiguous(), indices.contiguous());
        let call = Call::new(table.device(), SelectRows).inputs([&table, &indices]);
        let picked = call.output([picks, width], table.dtype()).run();
        let picked = picked.reshape(Shape::from_iter([picks].into_iter().chain(shape[1..].iter().copied())));
        let Some(indices) = entry.save_for(0, &indices) else { return picked };
        entry.record(picked, move |dy, slots| {
            let dy = dy.reshape([picks, width]).contiguous();
            let total = match slots.take(0) {
                Some(partial) => partial.cast(DType::F32).contiguous().reshape([rows, width]),
                None => Tensor::zeros([rows, width], DType::F32, dy.device()),
            };
            let total = Call::new(dy.device(), AddRows).inputs([&dy, &indices.take()]).update(total).run();
            slots.add(0, total.reshape(shape));
        })
    }
}
