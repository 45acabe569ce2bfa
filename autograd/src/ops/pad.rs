use ebbtide_device::{
    Layout,
    kernels::{Map, MapOp},
};

use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// Surrounds it with `value`. `widths` has one `(before, after)` for each axis, in the order of the shape:
    /// `[(0, 0), (0, 0), (1, 1), (2, 2)]` adds a row above and below an NCHW map, and two columns on each side.
    /// The result keeps the order of the axes in memory. Saves nothing.
    #[track_caller]
    pub fn pad(self, widths: impl IntoIterator<Item = (usize, usize)>, value: f64) -> Self {
        let (inner, widths) = (self.shape(), Vec::from_iter(widths));
        assert!(widths.len() == inner.len(), "pad needs one (before, after) for each axis of {self:?}, got {widths:?}");
        let mut shape = inner;
        for (size, &(before, after)) in shape.iter_mut().zip(&widths) {
            *size = size.saturating_add(before).saturating_add(after);
        }
        if shape == inner {
            return self.unchanged();
        }
        let middle = move |whole: Layout| {
            (0..inner.len()).fold(whole, |part, axis| part.slice(axis, widths[axis].0, inner[axis], 1))
        };
        let entry = TapeEntry::new([&self]);
        let layout = Layout::in_order(shape, &self.layout().packed().order());
        let border = Self::filled(layout, value, self.dtype(), self.device());
        let copy = Call::new(self.device(), Map { op: MapOp::Copy, in_place: None }).input(&self);
        entry.record(copy.update_part(border, &middle).run(), move |dy, slots| {
            let layout = middle(dy.layout());
            slots.add(0, dy.with_layout(layout));
        })
    }
}
