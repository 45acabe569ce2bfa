use ebbtide_device::{DType, Layout, Shape, kernels::Sum};

use crate::{Call, TapeEntry, Tensor};

struct Reduction {
    is_mean: bool,
    keeps_axes: bool,
}

impl Tensor {
    /// The sum over these axes, which the result no longer has. It adds in `f32`.
    #[track_caller]
    pub fn sum(self, axes: impl Into<Shape>) -> Self {
        self.reduce("sum", axes.into(), Reduction { is_mean: false, keeps_axes: false })
    }

    /// The mean over these axes, which the result no longer has. It adds in `f32`.
    #[track_caller]
    pub fn mean(self, axes: impl Into<Shape>) -> Self {
        self.reduce("mean", axes.into(), Reduction { is_mean: true, keeps_axes: false })
    }

    /// Like [`sum`](Self::sum), but the axes stay with size 1, so the result broadcasts against this tensor.
    #[doc(alias = "keepdim")]
    #[track_caller]
    pub fn sum_keep_axes(self, axes: impl Into<Shape>) -> Self {
        self.reduce("sum_keep_axes", axes.into(), Reduction { is_mean: false, keeps_axes: true })
    }

    /// Like [`mean`](Self::mean), but the axes stay with size 1, so the result broadcasts against this tensor.
    #[doc(alias = "keepdim")]
    #[track_caller]
    pub fn mean_keep_axes(self, axes: impl Into<Shape>) -> Self {
        self.reduce("mean_keep_axes", axes.into(), Reduction { is_mean: true, keeps_axes: true })
    }

    /// The sum of all elements, as a scalar.
    #[track_caller]
    pub fn sum_all(self) -> Self {
        let axes = Shape::from_iter(0..self.shape().len());
        self.sum(axes)
    }

    /// The mean of all elements, as a scalar.
    #[track_caller]
    pub fn mean_all(self) -> Self {
        let axes = Shape::from_iter(0..self.shape().len());
        self.mean(axes)
    }

    #[track_caller]
    fn reduce(self, op: &str, axes: Shape, Reduction { is_mean, keeps_axes }: Reduction) -> Self {
        self.expect_float(op);
        let (shape, dtype) = (self.shape(), self.dtype());
        let (mut kept, mut terms) = (shape, 1);
        for (index, &axis) in axes.iter().enumerate() {
            terms *= self.expect_axis(op, axis);
            assert!(!axes[..index].contains(&axis), "{op}: the axes {axes:?} name {axis} twice");
            kept[axis] = 1;
        }
        let scale = if is_mean { (terms as f32).recip() } else { 1.0 };
        let remains = |axis: &usize| keeps_axes || !axes.contains(axis);
        let remaining = Shape::from_iter((0..shape.len()).filter(remains).map(|axis| kept[axis]));
        let entry = TapeEntry::new([&self]);
        entry.record(self.scaled_sum_to(kept, scale, dtype).reshape(remaining), move |dy, slots| {
            let dy = if is_mean { dy * scale } else { dy };
            slots.add(0, dy.reshape(kept).broadcast_to(shape));
        })
    }

    /// Undoes a broadcast from `shape`, off the tape.
    pub(crate) fn sum_to(self, shape: Shape, dtype: DType) -> Self {
        let added = self.shape().len() - shape.len();
        let kept = Shape::from_iter(std::iter::repeat_n(1, added).chain(shape.iter().copied()));
        self.scaled_sum_to(kept, 1.0, dtype).reshape(shape)
    }

    /// Sums along the axes that `kept` shrinks to 1. It copies first unless those are neighbours in memory.
    fn scaled_sum_to(self, kept: Shape, scale: f32, dtype: DType) -> Self {
        let shape = self.shape();
        let is_summed = |axis: &usize| kept[*axis] != shape[*axis];
        let mut order = self.layout().packed().order();
        order.sort_by_key(|&axis| shape[axis] != 1);
        if order.iter().skip_while(|axis| !is_summed(axis)).skip_while(|axis| is_summed(axis)).any(is_summed) {
            order.sort_by_key(is_summed);
        }
        let first = order.iter().position(is_summed).unwrap_or(0);
        let end = order.iter().rposition(is_summed).map_or(0, |last| last + 1);
        let parts = [&order[..first], &order[first..end], &order[end..]];
        let parts = parts.map(|axes| axes.iter().map(|&axis| shape[axis]).product());

        let x = self.detach().flat_as(Layout::in_order(shape, &order), parts);
        let sum = Call::new(x.device(), Sum { scale, squares: false, accumulate: false }).input(&x);
        sum.output_with_layout(Layout::in_order(kept, &order), dtype).run()
    }

    /// Adds the sum of its squares to an `f32` scalar, off the tape.
    pub(crate) fn add_squares_to(&self, total: Option<Self>) -> Self {
        let x = self.clone().detach().flat_as(self.layout().packed(), [1, self.count(), 1]);
        let sum = Call::new(x.device(), Sum { scale: 1.0, squares: true, accumulate: total.is_some() }).input(&x);
        sum.update_or_output(total, Layout::contiguous(Shape::default()), DType::F32).run()
    }

    /// Its memory in a dense layout, seen as three row-major axes.
    fn flat_as(self, layout: Layout, parts: [usize; 3]) -> Self {
        let dense = self.to_layout(layout);
        let offset = dense.layout().offset;
        dense.with_layout(Layout { offset, ..Layout::contiguous(parts.into()) })
    }
}
