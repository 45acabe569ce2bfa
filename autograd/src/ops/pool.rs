use ebbtide_device::{
    Shape,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Window},
};

use super::PoolOptions;
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The largest value in each window of `[N, C, H, W]`. Saves a byte for each output, or four if a window has more
    /// than 256 positions.
    #[track_caller]
    pub fn max_pool2d(self, options: PoolOptions) -> Self {
        self.max_pool(options)
    }

    /// [`max_pool2d`](Self::max_pool2d) for `[N, C, L]`.
    #[track_caller]
    pub fn max_pool1d(self, options: PoolOptions<1>) -> Self {
        self.max_pool(options)
    }

    /// [`max_pool2d`](Self::max_pool2d) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn max_pool3d(self, options: PoolOptions<3>) -> Self {
        self.max_pool(options)
    }

    /// The mean of each window of `[N, C, H, W]`.
    #[track_caller]
    pub fn avg_pool2d(self, options: PoolOptions) -> Self {
        self.avg_pool(options)
    }

    /// [`avg_pool2d`](Self::avg_pool2d) for `[N, C, L]`.
    #[track_caller]
    pub fn avg_pool1d(self, options: PoolOptions<1>) -> Self {
        self.avg_pool(options)
    }

    /// [`avg_pool2d`](Self::avg_pool2d) for `[N, C, D, H, W]`.
    #[track_caller]
    pub fn avg_pool3d(self, options: PoolOptions<3>) -> Self {
        self.avg_pool(options)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn max_pool<const N: usize>(self, options: PoolOptions<N>) -> Self {
        let shape = options.output_shape(["max_pool1d", "max_pool2d", "max_pool3d"][N - 1], &self);
        self.window_maxima(options.window(), shape)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn avg_pool<const N: usize>(self, options: PoolOptions<N>) -> Self {
        let (op, window) = (["avg_pool1d", "avg_pool2d", "avg_pool3d"][N - 1], options.window());
        assert!(window.dilation == [1; 3], "{op}: only max pooling has a dilation: {options:?}");
        let shape = options.output_shape(op, &self);
        self.window_means(window, shape)
    }

    #[track_caller]
    fn window_maxima(self, window: Window, shape: Shape) -> Self {
        let (x_shape, dtype) = (self.shape(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let call = Call::new(x.device(), MaxPool(window)).input(&x).output_channels_last(shape, dtype);
        if !entry.wants_any() {
            return call.run();
        }
        let [y, winners] = call.output_channels_last(shape, window.winner_dtype()).run_array();
        let winners = winners.save();
        entry.record(y, move |dy, slots| {
            let call = Call::new(dy.device(), MaxPoolBackward(window)).inputs([&dy.channels_last(), &winners.take()]);
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }

    #[track_caller]
    fn window_means(self, window: Window, shape: Shape) -> Self {
        let (x_shape, dtype) = (self.shape(), self.dtype());
        let (entry, x) = (TapeEntry::new([&self]), self.detach().channels_last());
        let y = Call::new(x.device(), AvgPool(window)).input(&x).output_channels_last(shape, dtype).run();
        let op = move |x: Self| x.window_means(window, shape);
        entry.record_linear(y, op, move |dy, slots| {
            let call = Call::new(dy.device(), AvgPoolBackward(window)).input(&dy.channels_last());
            slots.add(0, call.output_channels_last(x_shape, dtype).run());
        })
    }
}
