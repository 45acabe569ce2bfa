use ebbtide_device::{
    DType, Layout,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, UpsampleNearest, UpsampleNearestBackward, Window},
};

use super::{Pair, pair::window_count};
use crate::{Call, TapeEntry, Tensor};

/// A byte names the winner within a window.
const MAX_FOR_MAXIMUM: usize = 256;
/// A GPU counts a window's positions in an `i32`.
const MAX_FOR_MEAN: usize = 1 << 30;

/// A pooling window. By default its stride is its size, and there is no padding.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PoolOptions(Window);

impl PoolOptions {
    /// A window of this height and width. Max pooling takes at most 256 positions.
    pub fn new(size: impl Into<Pair>) -> Self {
        let Pair(size) = size.into();
        Self(Window { size, stride: size, padding: [0; 2] })
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self(Window { stride: stride.into().0, ..self.0 })
    }

    /// Padding on each side, at most half of the window.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self(Window { padding: padding.into().0, ..self.0 })
    }

    #[track_caller]
    fn output_shape(self, op: &str, x: &Tensor, most: usize) -> [usize; 4] {
        let ([n, c, h, w], Window { size, stride, padding }) = (x.expect_map(op), self.0);
        let is_valid = size[0].saturating_mul(size[1]) <= most && (0..2).all(|axis| padding[axis] <= size[axis] / 2);
        assert!(
            is_valid,
            "{op}: a window has at most {most} positions, and padding of at most half its size: {:?}",
            self.0
        );
        match window_count([h, w], size, stride, padding).filter(|_| h > 0 && w > 0) {
            Some([p, q]) => [n, c, p, q],
            None => panic!("{op}: {:?} does not fit {x:?}", self.0),
        }
    }
}

impl Tensor {
    /// The largest value in each window of `[N, C, H, W]`. Saves a byte for each output.
    #[track_caller]
    pub fn max_pool2d(self, options: PoolOptions) -> Self {
        let (shape, x_shape, dtype) =
            (options.output_shape("max_pool2d", &self, MAX_FOR_MAXIMUM), self.dims(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let call = Call::new(x.device(), MaxPool(options.0)).input(&x).output_channels_last(shape, dtype);
        if !entry.wants_any() {
            return call.run();
        }
        let [y, winners] = call.output_channels_last(shape, DType::U8).run_array();
        let winners = winners.save();
        entry.record(y, move |dy, slots| {
            let call =
                Call::new(dy.device(), MaxPoolBackward(options.0)).inputs([&dy.channels_last(), &winners.take()]);
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }

    /// The mean of each window of `[N, C, H, W]`, where padding counts as zeros.
    #[track_caller]
    pub fn avg_pool2d(self, options: PoolOptions) -> Self {
        let (shape, x_shape, dtype) =
            (options.output_shape("avg_pool2d", &self, MAX_FOR_MEAN), self.dims(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), AvgPool(options.0)).input(&x).output_channels_last(shape, dtype).run();
        entry.record(y, move |dy, slots| {
            let call = Call::new(dy.device(), AvgPoolBackward(options.0)).input(&dy.channels_last());
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }

    /// Resizes `[N, C, H, W]` to a height and a width. Position `i` reads `floor(i * old / new)`.
    #[track_caller]
    pub fn upsample_nearest(self, size: impl Into<Pair>) -> Self {
        let (shape, x_shape, dtype) =
            (self.resized_shape("upsample_nearest", size.into()), self.dims::<4>(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), UpsampleNearest).input(&x).output_channels_last(shape, dtype).run();
        entry.record(y, move |dy, slots| {
            let partial = slots.take(0);
            let call = Call::new(dy.device(), UpsampleNearestBackward { accumulate: partial.is_some() });
            let call = call.input(&dy.channels_last());
            slots.add(0, call.update_or_output(partial, Layout::channels_last(x_shape.into()), dtype).run());
        })
    }
}
