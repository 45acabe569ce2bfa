use ebbtide_device::{
    Axes, DType, Kernel, Layout, Shape,
    kernels::{MapOp, Reduce, Sum},
};

use super::{as_caller, map, second_order};
use crate::{Call, TapeEntry, Tensor};

/// The shapes of a reduction.
pub(super) struct ReducedAxes {
    /// The input's, with 1 for each reduced axis.
    pub kept: Shape,
    pub result: Shape,
    /// How many elements go into each result.
    pub terms: usize,
}

impl ReducedAxes {
    #[track_caller]
    pub fn new(op: &str, x: &Tensor, axes: impl Axes, keeps_axes: bool) -> Self {
        let (axes, mut kept, mut terms) = (x.axes(op, axes), x.shape(), 1);
        for &axis in axes.iter() {
            terms *= kept[axis];
            kept[axis] = 1;
        }
        let remains = |axis: &usize| keeps_axes || !axes.contains(axis);
        Self { kept, result: (0..kept.len()).filter(remains).map(|axis| kept[axis]).collect(), terms }
    }
}

fn sum_over(divisor: usize) -> Sum {
    Sum { divisor, squares: false, accumulate: false }
}

impl Tensor {
    /// The sum over these axes, which the result no longer has. Integers and masks add exactly, and give an `i32` that
    /// saturates.
    ///
    /// Floats add in `f32`. A 16-bit sum has its input's dtype, but keeps its values in `f32` until they are cast or meet
    /// an op that needs 16 bits, such as a matrix product. So it is as exact as under PyTorch's autocast.
    #[track_caller]
    pub fn sum(self, axes: impl Axes) -> Self {
        let reduction = ReducedAxes::new("sum", &self, axes, false);
        self.total(reduction, false)
    }

    /// The mean over these axes, which the result no longer has. Floats add in `f32`. Integers and masks add exactly,
    /// and give `f32`.
    #[track_caller]
    pub fn mean(self, axes: impl Axes) -> Self {
        let reduction = ReducedAxes::new("mean", &self, axes, false);
        self.total(reduction, true)
    }

    /// Like [`sum`](Self::sum), but the axes stay with size 1, so the result broadcasts against this tensor.
    #[doc(alias = "keepdim")]
    #[track_caller]
    pub fn sum_keep_axes(self, axes: impl Axes) -> Self {
        let reduction = ReducedAxes::new("sum_keep_axes", &self, axes, true);
        self.total(reduction, false)
    }

    /// Like [`mean`](Self::mean), but the axes stay with size 1, so the result broadcasts against this tensor.
    #[doc(alias = "keepdim")]
    #[track_caller]
    pub fn mean_keep_axes(self, axes: impl Axes) -> Self {
        let reduction = ReducedAxes::new("mean_keep_axes", &self, axes, true);
        self.total(reduction, true)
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

    /// The variance over these axes, which the result no longer has: the sum of the squared distances from the mean,
    /// over their number less `correction`. PyTorch's default correction is 1. Saves its input.
    #[doc(alias = "var")]
    #[track_caller]
    pub fn variance(self, axes: impl Axes, correction: usize) -> Self {
        self.spread("variance", axes, correction, false)
    }

    /// Like [`variance`](Self::variance), but the axes stay with size 1.
    #[track_caller]
    pub fn variance_keep_axes(self, axes: impl Axes, correction: usize) -> Self {
        self.spread("variance_keep_axes", axes, correction, true)
    }

    /// The standard deviation: the root of the [`variance`](Self::variance), whose gradient is 0 where all the values
    /// are equal. PyTorch's default correction is 1. Saves its input and its output.
    #[track_caller]
    pub fn std(self, axes: impl Axes, correction: usize) -> Self {
        let reduction = ReducedAxes::new("std", &self, axes, false);
        self.deviation(reduction, correction)
    }

    /// Like [`std`](Self::std), but the axes stay with size 1.
    #[track_caller]
    pub fn std_keep_axes(self, axes: impl Axes, correction: usize) -> Self {
        let reduction = ReducedAxes::new("std_keep_axes", &self, axes, true);
        self.deviation(reduction, correction)
    }

    #[track_caller]
    fn total(self, ReducedAxes { kept, result, terms }: ReducedAxes, is_mean: bool) -> Self {
        let (shape, dtype) = (self.shape(), self.dtype());
        if !dtype.is_float() {
            let (kernel, dtype) =
                if is_mean { (Reduce::IntegerMean, DType::F32) } else { (Reduce::IntegerSum, DType::I32) };
            return self.reduce_to(kept, kernel, dtype).reshape(result);
        }
        let kernel = sum_over(if is_mean { terms } else { 1 });
        let (entry, own) = (TapeEntry::new([&self]), self.view.dtype);
        let stored = if is_mean { own } else { DType::F32 };
        let total = self.reduce_to(kept, kernel, stored).standing_for(dtype).reshape(result);
        entry.record_differentiable(total, move |dy, slots| {
            let dy = if is_mean { dy / terms as f32 } else { dy };
            // Rounded before it is broadcast, so that the whole is never written out.
            slots.add(0, dy.cast(own).reshape(kept).broadcast_to(shape));
        })
    }

    #[track_caller]
    fn spread(self, op: &str, axes: impl Axes, correction: usize, keeps_axes: bool) -> Self {
        self.expect_float(op);
        let ReducedAxes { kept, result, terms } = ReducedAxes::new(op, &self, axes, keeps_axes);
        let (entry, dtype, stored) = (TapeEntry::new([&self]), self.dtype(), self.view.dtype);
        let distances = move |x: Tensor| {
            let mean = x.clone().reduce_to(kept, sum_over(terms), DType::F32);
            map(MapOp::Sub, [x, mean], DType::F32)
        };
        let (saved, divisor) = (entry.save_for(0, &self), terms.saturating_sub(correction));
        let squares = Sum { squares: true, ..sum_over(divisor) };
        let variance =
            as_caller(|| distances(self)).reduce_to(kept, squares, stored).standing_for(dtype).reshape(result);
        let Some(x) = saved else { return variance };
        let entry = entry.with_second_order(second_order::variance(x.clone(), kept, divisor));
        entry.record(variance, move |dy, slots| {
            slots.add(
                0,
                map(MapOp::Mul { scale: 2.0 / divisor as f32 }, [distances(x.take()), dy.reshape(kept)], dtype),
            );
        })
    }

    #[track_caller]
    fn deviation(self, ReducedAxes { kept, result, terms }: ReducedAxes, correction: usize) -> Self {
        self.expect_float("std");
        let (entry, dtype, stored) = (TapeEntry::new([&self]), self.dtype(), self.view.dtype);
        // The mean of equal values may round to another. Counted from the first of them, they are all exactly 0.
        let distances = move |x: Tensor| {
            let first = x.clone().with_layout(Layout { shape: if terms > 0 { kept } else { x.shape() }, ..x.layout() });
            let shifted = || map(MapOp::Sub, [x.clone(), first.clone()], DType::F32);
            let mean = shifted().reduce_to(kept, sum_over(terms), DType::F32);
            map(MapOp::Sub, [shifted(), mean], DType::F32)
        };
        let (x, divisor) = (entry.save_for(0, &self), terms.saturating_sub(correction));
        let squares = Sum { squares: true, ..sum_over(divisor) };
        let root = map(MapOp::Sqrt, [as_caller(|| distances(self)).reduce_to(kept, squares, DType::F32)], DType::F32);
        let saved = x.zip(entry.save_for(0, &root));
        let deviation = root.cast(stored).standing_for(dtype).reshape(result);
        let Some((x, root)) = saved else { return deviation };
        entry.record(deviation, move |dy, slots| {
            let root = root.take();
            let share = map(MapOp::Div, [dy.reshape(kept), &root * divisor as f32], DType::F32);
            let share = root.eq(0).if_else(0.0, share);
            slots.add(0, map(MapOp::Mul { scale: 1.0 }, [distances(x.take()), share], dtype));
        })
    }

    /// Undoes a broadcast from `shape`, off the tape.
    #[track_caller]
    pub(crate) fn sum_to(self, shape: Shape, dtype: DType) -> Self {
        let added = self.shape().len() - shape.len();
        let kept = Shape::from_iter(std::iter::repeat_n(1, added).chain(shape.iter().copied()));
        self.reduce_to(kept, sum_over(1), dtype).reshape(shape)
    }

    /// Like `sum_to`, on the tape.
    #[track_caller]
    pub(crate) fn unbroadcast(self, shape: Shape) -> Self {
        let (own, added) = (self.shape(), self.shape().len() - shape.len());
        let axes = Shape::from_iter(
            (0..own.len()).filter(|&axis| own[axis] != axis.checked_sub(added).map_or(1, |at| shape[at])),
        );
        if axes.is_empty() { self } else { self.sum(axes) }.reshape(shape)
    }

    /// Runs a kernel of `[outer, reduced, inner]` along the axes that `kept` shrinks to 1, off the tape. It copies
    /// first unless those are neighbours in memory.
    #[track_caller]
    pub(super) fn reduce_to(self, kept: Shape, kernel: impl Kernel, dtype: DType) -> Self {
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

        let x = self.unrounded().flat_as(Layout::in_order(shape, &order), parts);
        Call::new(x.device(), kernel).input(&x).output_with_layout(Layout::in_order(kept, &order), dtype).run()
    }

    /// Adds the sum of its squares to an `f32` scalar, off the tape.
    #[track_caller]
    pub(crate) fn add_squares_to(&self, total: Option<Self>) -> Self {
        let x = self.clone().detach().flat_as(self.layout().packed(), [1, self.count(), 1]);
        let sum = Call::new(x.device(), Sum { divisor: 1, squares: true, accumulate: total.is_some() }).input(&x);
        sum.update_or_output(total, Layout::contiguous(Shape::default()), DType::F32).run()
    }

    /// Its memory in a dense layout, seen as three row-major axes.
    #[track_caller]
    pub(super) fn flat_as(self, layout: Layout, parts: [usize; 3]) -> Self {
        let dense = self.to_layout(layout);
        let offset = dense.layout().offset;
        dense.with_layout(Layout { offset, ..Layout::contiguous(parts.into()) })
    }
}
