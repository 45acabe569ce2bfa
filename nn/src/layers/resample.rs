//! Layers that change a map's height and width, and have no parameters.

use ebbtide_autograd::{Pair, PoolOptions, Tensor};

use crate::Module;

/// The largest value in each window. By default the stride is the window's size, and there is no padding.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct MaxPool2d(#[module(skip)] PoolOptions);

impl MaxPool2d {
    /// A window of at most 256 positions.
    pub fn new(size: impl Into<Pair>) -> Self {
        Self(PoolOptions::new(size))
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self(self.0.stride(stride))
    }

    /// Padding on each side, at most half of the window.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self(self.0.padding(padding))
    }

    /// `[N, C, H, W]` to `[N, C, P, Q]`. Saves a byte for each output.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.max_pool2d(self.0)
    }
}

/// The mean of each window. By default the stride is the window's size, and there is no padding.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AvgPool2d(#[module(skip)] PoolOptions);

impl AvgPool2d {
    /// A window of at most 256 positions.
    pub fn new(size: impl Into<Pair>) -> Self {
        Self(PoolOptions::new(size))
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self(self.0.stride(stride))
    }

    /// Zeros on each side, at most half of the window. They count in the mean.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self(self.0.padding(padding))
    }

    /// `[N, C, H, W]` to `[N, C, P, Q]`. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.avg_pool2d(self.0)
    }
}

/// Enlarges a map by repeating each position.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct Upsample(#[module(skip)] Pair);

impl Upsample {
    /// Multiplies the height and the width by `factor`. For a given size, use `Tensor::upsample_nearest`.
    pub fn new(factor: impl Into<Pair>) -> Self {
        Self(factor.into())
    }

    /// `[N, C, H, W]` to `[N, C, H * factor, W * factor]`. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let ([_, _, height, width], Pair([down, across])) = (x.dims(), self.0);
        x.upsample_nearest([height * down, width * across])
    }
}
