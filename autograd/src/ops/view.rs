//! Views share their source's buffer, and keep all of it alive.

use ebbtide_device::{
    Axes, Axis, Layout, Shape,
    kernels::{Map, MapOp},
};

use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The same elements, in the same row-major order, under another shape.
    ///
    /// It copies only if strides cannot express that. Row-major data never needs a copy. A channels-last map needs one
    /// to merge C with H or W.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        let (old, shape) = (self.shape(), shape.into());
        assert!(shape.count() == old.count(), "reshape: {self:?} does not fill the shape {shape:?}");
        if shape == old {
            return self.unchanged();
        }
        let entry = TapeEntry::new([&self]);
        let (source, layout) = match self.layout().reshape(shape) {
            Some(layout) => (self, layout),
            None => (self.detach().contiguous(), Layout::contiguous(shape)),
        };
        entry.record_view(source.with_layout(layout), move |dy, slots| slots.add(0, dy.reshape(old)))
    }

    /// Merges the axes from `first` on into one. It copies when [`reshape`](Self::reshape) does.
    #[track_caller]
    pub fn flatten(self, first: impl Axis) -> Self {
        let (first, shape) = (self.axis("flatten", first), self.shape());
        self.reshape(Shape::from_iter(shape[..first].iter().copied().chain([shape[first..].iter().product()])))
    }

    /// A view whose axis `i` is this tensor's axis `axes[i]`.
    #[track_caller]
    pub fn permute(self, axes: impl Axes) -> Self {
        let axes = self.axes("permute", axes);
        assert!(axes.len() == self.shape().len(), "permute: {axes:?} is not an order of the axes of {self:?}");
        if axes.is_sorted() {
            return self.unchanged();
        }
        let (entry, layout) = (TapeEntry::new([&self]), self.layout().permute(&axes));
        entry.record_view(self.with_layout(layout), move |dy, slots| slots.add(0, dy.permute(axes.inverse_order())))
    }

    /// A view with two axes swapped.
    #[track_caller]
    pub fn transpose(self, a: impl Axis, b: impl Axis) -> Self {
        let mut axes = Shape::from_iter(0..self.shape().len());
        axes.swap(self.axis("transpose", a), self.axis("transpose", b));
        self.permute(axes)
    }

    /// A view that repeats the values along new leading axes and along axes of size 1.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape() {
            return self.unchanged();
        }
        let Some(layout) = self.layout().broadcast_to(shape) else {
            panic!("{self:?} does not broadcast to {shape:?}")
        };
        TapeEntry::new([&self]).record_view(self.with_layout(layout), |dy, slots| slots.add(0, dy))
    }

    /// A view of `len` positions along `axis`, from `start`.
    #[track_caller]
    pub fn narrow(self, axis: impl Axis, start: usize, len: usize) -> Self {
        let axis = self.axis("narrow", axis);
        let size = self.shape()[axis];
        assert!(start <= size && len <= size - start, "narrow: {len} from {start} pass axis {axis} of {self:?}");
        self.positions(axis, start, len, 1)
    }

    /// A view of every `step`th position along `axis`, from the first.
    #[track_caller]
    pub fn step_by(self, axis: impl Axis, step: usize) -> Self {
        let axis = self.axis("step_by", axis);
        let size = self.shape()[axis];
        assert!(step > 0, "step_by needs a step of at least 1");
        self.positions(axis, 0, size.div_ceil(step), step.min(size.max(1)))
    }

    #[track_caller]
    fn positions(self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        if len == self.shape()[axis] {
            return self.unchanged();
        }
        let part = move |whole: Layout| whole.slice(axis, start, len, step);
        let (entry, whole) = (TapeEntry::new([&self]), self.layout());
        let op = move |x: Self| x.positions(axis, start, len, step);
        entry.record_linear_view(self.with_layout(part(whole)), op, move |dy, slots| {
            let dy = dy.unrounded();
            let total = slots.take_at_least(0, dy.dtype());
            let total = total.unwrap_or_else(|| Tensor::filled(whole.packed(), 0.0, dy.dtype(), dy.device()));
            let add = Call::new(dy.device(), Map { op: MapOp::Add, in_place: Some(0) });
            slots.add(0, add.input(&dy).update_part(total, part).run());
        })
    }
}
