//! Ops that take a map to a given height and width.

use ebbtide_device::{
    DType,
    kernels::{AdaptiveMaxPool, AdaptiveMaxPoolBackward, Filter, Resize, ResizeBackward},
};

use super::Pair;
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The means of `[N, C, H, W]` over a grid of bins of this height and width. Along each axis, bin `i` runs from
    /// `floor(i * old / new)` up to `ceil((i + 1) * old / new)`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(self, size: impl Into<Pair>) -> Self {
        match self.resized_shape("adaptive_avg_pool2d", size.into()) {
            // A reduction shares one long sum among many threads.
            [_, _, 1, 1] => self.mean_keep_axes([2, 3]),
            shape => self.resize(Filter::Mean, shape),
        }
    }

    /// The largest value in each bin of [`adaptive_avg_pool2d`](Self::adaptive_avg_pool2d). Saves four bytes for each
    /// output.
    #[track_caller]
    pub fn adaptive_max_pool2d(self, size: impl Into<Pair>) -> Self {
        let (shape, dtype) = (self.resized_shape("adaptive_max_pool2d", size.into()), self.dtype());
        let x_shape @ [_, _, h, w] = self.dims();
        assert!(h * w <= i32::MAX as usize, "adaptive_max_pool2d: one channel of {self:?} has 2³¹ elements or more");
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let call = Call::new(x.device(), AdaptiveMaxPool).input(&x).output_channels_last(shape, dtype);
        if !entry.wants_any() {
            return call.run();
        }
        let [y, winners] = call.output_channels_last(shape, DType::I32).run_array();
        let winners = winners.save();
        entry.record(y, move |dy, slots| {
            let call = Call::new(dy.device(), AdaptiveMaxPoolBackward).inputs([&dy.channels_last(), &winners.take()]);
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }

    /// Resizes `[N, C, H, W]` to a height and a width, larger or smaller, by blending the four nearest pixels. With
    /// `align_corners` the centres of the corner pixels stay in place, and without it their outer edges do.
    #[doc(alias = "interpolate")]
    #[track_caller]
    pub fn upsample_bilinear(self, size: impl Into<Pair>, align_corners: bool) -> Self {
        let shape = self.resized_shape("upsample_bilinear", size.into());
        self.resize(Filter::Linear { align_corners }, shape)
    }

    #[track_caller]
    pub(super) fn resized_shape(&self, op: &str, Pair([p, q]): Pair) -> [usize; 4] {
        let [n, c, h, w] = self.expect_map(op);
        assert!(![h, w, p, q].contains(&0), "{op}: cannot resize {self:?} to {p}×{q}");
        [n, c, p, q]
    }

    #[track_caller]
    fn resize(self, filter: Filter, shape: [usize; 4]) -> Self {
        let (x_shape, dtype) = (self.dims(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), Resize(filter)).input(&x).output_channels_last(shape, dtype).run();
        entry.record(y, move |dy, slots| {
            let call = Call::new(dy.device(), ResizeBackward(filter)).input(&dy.channels_last());
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }
}
