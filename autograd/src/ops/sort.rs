use ebbtide_device::{Axis, DType, kernels::Sort};

use crate::{Call, TapeEntry, Tensor};

/// The direction of a sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The least value comes first, and NaNs last.
    Ascending,
    /// NaNs come first, and then the greatest value.
    Descending,
}

impl Tensor {
    /// The values in order along `axis`, and the `i32` indices that they came from. Equal values keep their order.
    /// Saves the indices.
    ///
    /// The axis has a size of at most 2³¹. Past 2,048, a GPU takes a workspace of about 16 bytes an element.
    #[doc(alias = "argsort")]
    #[track_caller]
    pub fn sort(self, axis: impl Axis, order: Order) -> (Self, Self) {
        let axis = self.axis("sort", axis);
        let size = self.shape()[axis];
        self.first_in_order("sort", axis, size, order)
    }

    /// The first `k` values and indices of a descending [`sort`](Self::sort), for less time and memory.
    /// Saves the indices.
    #[doc(alias = "topk")]
    #[track_caller]
    pub fn top_k(self, axis: impl Axis, k: usize) -> (Self, Self) {
        let axis = self.axis("top_k", axis);
        assert!(k <= self.shape()[axis], "top_k: axis {axis} of {self:?} has fewer than {k} values");
        self.first_in_order("top_k", axis, k, Order::Descending)
    }

    #[track_caller]
    fn first_in_order(self, op: &str, axis: usize, kept: usize, order: Order) -> (Self, Self) {
        self.expect_indexable(op, axis);
        // The entry covers the sort too, so that a budget can evict the indices.
        let (entry, last) = (TapeEntry::new([&self]), self.shape().len() - 1);
        let x = self.clone().unrounded().transpose(axis, last).contiguous();
        let (mut shape, rows, columns) = (x.shape(), x.shape()[..last].iter().product(), x.shape()[last]);
        shape[last] = kept;
        let sort = Call::new(self.device(), Sort { rows, columns, kept, descending: order == Order::Descending });
        let sort = sort.input(&x.reshape([rows, columns])).output([rows, kept], DType::I32);
        let indices = sort.run().reshape(shape).transpose(axis, last);
        (self.pick(entry, axis, indices.clone(), false), indices)
    }
}
