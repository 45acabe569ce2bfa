use ebbtide_device::{
    DType, Layout,
    kernels::{Map, MapOp},
};

use super::as_caller;
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// Surrounds it with `value`. `widths` has one `(before, after)` for each axis, in the order of the shape:
    /// `[(0, 0), (0, 0), (1, 1), (2, 2)]` adds a row above and below an NCHW map, and two columns on each side.
    /// The result keeps the order of the axes in memory. Saves nothing.
    #[track_caller]
    pub fn pad(self, widths: impl IntoIterator<Item = (usize, usize)>, value: f64) -> Self {
        let (inner, widths) = (self.shape(), self.expect_widths("pad", widths));
        let mut shape = inner;
        for (size, &(before, after)) in shape.iter_mut().zip(&widths) {
            *size = size.saturating_add(before).saturating_add(after);
        }
        if shape == inner {
            return self.unchanged();
        }
        let around = widths.clone();
        let middle = move |whole: Layout| {
            (0..inner.len()).fold(whole, |part, axis| part.slice(axis, widths[axis].0, inner[axis], 1))
        };
        let entry = TapeEntry::new([&self]);
        let layout = Layout::in_order(shape, &self.layout().packed().order());
        let border = Self::filled(layout, value, self.dtype(), self.device());
        let copy = Call::new(self.device(), Map { op: MapOp::Copy, in_place: None }).input(&self);
        entry.record_linear(
            copy.update_part(border, &middle).run(),
            |x| x.pad(around, 0.0),
            move |dy, slots| {
                let layout = middle(dy.layout());
                slots.add(0, dy.with_layout(layout));
            },
        )
    }

    /// Like [`pad`](Self::pad), with each axis mirrored about its first and last positions: `a b c` becomes
    /// `c b a b c b a`. A width must be less than its axis. It copies once for each axis that grows, and saves only
    /// indices.
    #[doc(alias = "ReflectionPad2d")]
    #[track_caller]
    pub fn pad_reflect(self, widths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let widths = self.expect_widths("pad_reflect", widths);
        let fits = widths.iter().zip(self.shape().iter()).all(|(&(a, b), &size)| a.max(b) < size.max(1));
        assert!(fits, "pad_reflect: each of {widths:?} must be less than its axis of {self:?}");
        self.pad_with(&widths, |x, axis, width, is_after| {
            let (start, order) = (if is_after { x.shape()[axis] - 1 - width } else { 1 }, x.layout().packed().order());
            let count = i32::try_from(width).expect("pad_reflect takes widths below 2³¹");
            let falling = count - 1 - Self::arange(0..count, DType::I32, x.device());
            let border = x.narrow(axis, start, width).index_select(axis, falling);
            // `cat` lays its result out as its first part.
            let layout = Layout::in_order(border.shape(), &order);
            border.to_layout(layout)
        })
    }

    /// Like [`pad`](Self::pad), with each axis's first and last positions repeated: `a b c` becomes `a a a b c c c`.
    /// It copies once for each axis that grows. Saves nothing.
    #[doc(alias = "ReplicationPad2d")]
    #[track_caller]
    pub fn pad_replicate(self, widths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let widths = self.expect_widths("pad_replicate", widths);
        let fits = widths.iter().zip(self.shape().iter()).all(|(&width, &size)| width == (0, 0) || size > 0);
        assert!(fits, "pad_replicate: {widths:?} pads an empty axis of {self:?}");
        self.pad_with(&widths, |x, axis, width, is_after| {
            let (mut shape, order) = (x.shape(), x.layout().packed().order());
            let edge = x.narrow(axis, if is_after { shape[axis] - 1 } else { 0 }, 1);
            shape[axis] = width;
            edge.broadcast_to(shape).to_layout(Layout::in_order(shape, &order))
        })
    }

    #[track_caller]
    fn expect_widths(&self, op: &str, widths: impl IntoIterator<Item = (usize, usize)>) -> Vec<(usize, usize)> {
        let widths = Vec::from_iter(widths);
        let fits = widths.len() == self.shape().len();
        assert!(fits, "{op} needs one (before, after) for each axis of {self:?}, got {widths:?}");
        widths
    }

    /// Grows one axis after another. `border(x, axis, width, is_after)` makes what goes at an end of it.
    #[track_caller]
    fn pad_with(self, widths: &[(usize, usize)], border: impl Fn(Self, usize, usize, bool) -> Self) -> Self {
        let growing = widths.iter().enumerate().filter(|&(_, &width)| width != (0, 0));
        as_caller(|| {
            growing.fold(self.unchanged(), |x, (axis, &(before, after))| {
                let end = |width: usize, is_after| (width > 0).then(|| border(x.clone(), axis, width, is_after));
                Self::cat([end(before, false), Some(x.clone()), end(after, true)].into_iter().flatten(), axis)
            })
        })
    }
}
