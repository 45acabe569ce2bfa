//! Ops that take a map to a given size.

use ebbtide_device::{
    DType, Layout, Shape,
    kernels::{
        AdaptiveMaxPool, AdaptiveMaxPoolBackward, Filter, Resize, ResizeBackward, UpsampleNearest,
        UpsampleNearestBackward,
    },
};

use super::sides::{Sides, map_shape};
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The means of `[N, C, H, W]` over a grid of bins of this height and width. Along each axis, bin `i` runs from
    /// `floor(i * old / new)` up to `ceil((i + 1) * old / new)`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(self, size: impl Into<Sides<2>>) -> Self {
        self.adaptive_avg_pool(size.into())
    }

    /// [`adaptive_avg_pool2d`](Self::adaptive_avg_pool2d) for `[N, C, L]`.
    #[track_caller]
    pub fn adaptive_avg_pool1d(self, size: impl Into<Sides<1>>) -> Self {
        self.adaptive_avg_pool(size.into())
    }

    /// [`adaptive_avg_pool2d`](Self::adaptive_avg_pool2d) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn adaptive_avg_pool3d(self, size: impl Into<Sides<3>>) -> Self {
        self.adaptive_avg_pool(size.into())
    }

    /// The largest value in each bin of [`adaptive_avg_pool2d`](Self::adaptive_avg_pool2d). Saves four bytes for each
    /// output.
    #[track_caller]
    pub fn adaptive_max_pool2d(self, size: impl Into<Sides<2>>) -> Self {
        self.adaptive_max_pool(size.into())
    }

    /// [`adaptive_max_pool2d`](Self::adaptive_max_pool2d) for `[N, C, L]`.
    #[track_caller]
    pub fn adaptive_max_pool1d(self, size: impl Into<Sides<1>>) -> Self {
        self.adaptive_max_pool(size.into())
    }

    /// [`adaptive_max_pool2d`](Self::adaptive_max_pool2d) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn adaptive_max_pool3d(self, size: impl Into<Sides<3>>) -> Self {
        self.adaptive_max_pool(size.into())
    }

    /// Resizes `[N, C, H, W]` to a height and a width. Position `i` reads `floor(i * old / new)`.
    #[track_caller]
    pub fn upsample_nearest(self, size: impl Into<Sides<2>>) -> Self {
        self.resize_nearest(size.into())
    }

    /// [`upsample_nearest`](Self::upsample_nearest) for `[N, C, L]`.
    #[track_caller]
    pub fn upsample_nearest1d(self, size: impl Into<Sides<1>>) -> Self {
        self.resize_nearest(size.into())
    }

    /// [`upsample_nearest`](Self::upsample_nearest) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn upsample_nearest3d(self, size: impl Into<Sides<3>>) -> Self {
        self.resize_nearest(size.into())
    }

    /// Resizes `[N, C, H, W]` to a height and a width, larger or smaller, by blending the four nearest pixels. With
    /// `align_corners` the centres of the corner pixels stay in place, and without it their outer edges do.
    #[doc(alias = "interpolate")]
    #[track_caller]
    pub fn upsample_bilinear(self, size: impl Into<Sides<2>>, align_corners: bool) -> Self {
        self.resize_linear(size.into(), align_corners)
    }

    /// [`upsample_bilinear`](Self::upsample_bilinear) for `[N, C, L]`.
    #[track_caller]
    pub fn upsample_linear(self, size: impl Into<Sides<1>>, align_corners: bool) -> Self {
        self.resize_linear(size.into(), align_corners)
    }

    /// [`upsample_bilinear`](Self::upsample_bilinear) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn upsample_trilinear(self, size: impl Into<Sides<3>>, align_corners: bool) -> Self {
        self.resize_linear(size.into(), align_corners)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn adaptive_avg_pool<const N: usize>(self, size: Sides<N>) -> Self {
        let op = ["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"][N - 1];
        let shape = self.resized_shape(op, size);
        // A reduction shares one long sum among many threads.
        if size.0 == [1; N] { self.mean_keep_axes(Shape::from_iter(2..2 + N)) } else { self.blend(Filter::Mean, shape) }
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn adaptive_max_pool<const N: usize>(self, size: Sides<N>) -> Self {
        let op = ["adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"][N - 1];
        let (shape, pixels) = (self.resized_shape(op, size), self.shape()[2..].iter().product::<usize>());
        assert!(pixels <= i32::MAX as usize, "{op}: one channel of {self:?} has 2³¹ elements or more");
        self.bin_maxima(shape)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn resize_nearest<const N: usize>(self, size: Sides<N>) -> Self {
        let shape = self.resized_shape(["upsample_nearest1d", "upsample_nearest", "upsample_nearest3d"][N - 1], size);
        self.pick_nearest(shape)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn resize_linear<const N: usize>(self, size: Sides<N>, align_corners: bool) -> Self {
        let shape = self.resized_shape(["upsample_linear", "upsample_bilinear", "upsample_trilinear"][N - 1], size);
        self.blend(Filter::Linear { align_corners }, shape)
    }

    #[track_caller]
    fn resized_shape<const N: usize>(&self, op: &str, Sides(new): Sides<N>) -> Shape {
        let (n, c, old) = self.expect_map::<N>(op);
        let is_valid = !old.contains(&0) && !new.contains(&0);
        assert!(is_valid, "{op}: cannot resize {self:?} to {}", new.map(|side| side.to_string()).join("×"));
        map_shape(n, c, &new)
    }

    #[track_caller]
    fn bin_maxima(self, shape: Shape) -> Self {
        let (x_shape, dtype) = (self.shape(), self.dtype());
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

    #[track_caller]
    fn pick_nearest(self, shape: Shape) -> Self {
        let (x_shape, dtype) = (self.shape(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), UpsampleNearest).input(&x).output_channels_last(shape, dtype).run();
        let op = move |x: Self| x.pick_nearest(shape);
        entry.record_linear(y, op, move |dy, slots| {
            let partial = slots.take(0);
            let call = Call::new(dy.device(), UpsampleNearestBackward { accumulate: partial.is_some() });
            let call = call.input(&dy.channels_last());
            slots.add(0, call.update_or_output(partial, Layout::channels_last(x_shape), dtype).run());
        })
    }

    #[track_caller]
    fn blend(self, filter: Filter, shape: Shape) -> Self {
        let (x_shape, dtype) = (self.shape(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), Resize(filter)).input(&x).output_channels_last(shape, dtype).run();
        let op = move |x: Self| x.blend(filter, shape);
        entry.record_linear(y, op, move |dy, slots| {
            let call = Call::new(dy.device(), ResizeBackward(filter)).input(&dy.channels_last());
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }
}
