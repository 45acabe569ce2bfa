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
    /// A window of this height and width.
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

/// The mean of each bin of a grid that is laid over a map of any size.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AdaptiveAvgPool2d(#[module(skip)] Pair);

impl AdaptiveAvgPool2d {
    /// The height `P` and the width `Q` of the grid.
    pub fn new(size: impl Into<Pair>) -> Self {
        Self(size.into())
    }

    /// `[N, C, H, W]` to `[N, C, P, Q]`. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.adaptive_avg_pool2d(self.0)
    }
}

/// The largest value in each bin of a grid that is laid over a map of any size.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AdaptiveMaxPool2d(#[module(skip)] Pair);

impl AdaptiveMaxPool2d {
    /// The height `P` and the width `Q` of the grid.
    pub fn new(size: impl Into<Pair>) -> Self {
        Self(size.into())
    }

    /// `[N, C, H, W]` to `[N, C, P, Q]`. Saves four bytes for each output.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.adaptive_max_pool2d(self.0)
    }
}

/// Enlarges a map, by default by repeating each position.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct Upsample {
    #[module(skip)]
    factor: Pair,
    /// Set if it is bilinear.
    #[module(skip)]
    align_corners: Option<bool>,
}

impl Upsample {
    /// Multiplies the height and the width by `factor`. For a given size, use `Tensor::upsample_nearest` or
    /// `Tensor::upsample_bilinear`.
    pub fn new(factor: impl Into<Pair>) -> Self {
        Self { factor: factor.into(), align_corners: None }
    }

    /// Blends neighbouring positions instead, as [`Tensor::upsample_bilinear`] does.
    pub fn bilinear(self, align_corners: bool) -> Self {
        Self { align_corners: Some(align_corners), ..self }
    }

    /// `[N, C, H, W]` to `[N, C, H * factor, W * factor]`. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        assert!(x.shape().len() == 4, "Upsample needs [N, C, H, W], got {x:?}");
        let ([_, _, height, width], Pair([down, across])) = (x.dims(), self.factor);
        let size = [height * down, width * across];
        match self.align_corners {
            Some(align_corners) => x.upsample_bilinear(size, align_corners),
            None => x.upsample_nearest(size),
        }
    }
}
