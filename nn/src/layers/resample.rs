//! Layers that change a map's size, and have no parameters.

use ebbtide_autograd::{PoolOptions, Sides, Tensor};

use crate::Module;

/// Max pooling of `[N, C, L]`.
pub type MaxPool1d = MaxPoolNd<1>;
/// Max pooling of `[N, C, H, W]`.
pub type MaxPool2d = MaxPoolNd<2>;
/// Max pooling of `[N, C, D, H, W]`.
pub type MaxPool3d = MaxPoolNd<3>;

/// The largest value in each window. By default the stride is the window's size, and there is no padding.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct MaxPoolNd<const N: usize>(#[module(skip)] PoolOptions<N>);

impl<const N: usize> MaxPoolNd<N> {
    /// A window of this size.
    pub fn new(size: impl Into<Sides<N>>) -> Self {
        Self(PoolOptions::new(size))
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self(self.0.stride(stride))
    }

    /// Padding on each side, at most half of the window.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self(self.0.padding(padding))
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Sides<N>>) -> Self {
        Self(self.0.dilation(dilation))
    }

    /// Whether to keep a last window that reaches past the padding. See [`PoolOptions::ceil_mode`].
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self(self.0.ceil_mode(ceil_mode))
    }

    /// Keeps the batch and the channels. Saves a byte for each output, or four if a window has over 256 positions.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.max_pool(self.0)
    }
}

/// Average pooling of `[N, C, L]`.
pub type AvgPool1d = AvgPoolNd<1>;
/// Average pooling of `[N, C, H, W]`.
pub type AvgPool2d = AvgPoolNd<2>;
/// Average pooling of `[N, C, D, H, W]`.
pub type AvgPool3d = AvgPoolNd<3>;

/// The mean of each window. By default the stride is the window's size, and there is no padding.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AvgPoolNd<const N: usize>(#[module(skip)] PoolOptions<N>);

impl<const N: usize> AvgPoolNd<N> {
    /// A window of this size.
    pub fn new(size: impl Into<Sides<N>>) -> Self {
        Self(PoolOptions::new(size))
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self(self.0.stride(stride))
    }

    /// Zeros on each side, at most half of the window. By default they count in the mean.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self(self.0.padding(padding))
    }

    /// Whether to keep a last window that reaches past the padding. See [`PoolOptions::ceil_mode`].
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self(self.0.ceil_mode(ceil_mode))
    }

    /// Whether the padding counts in the mean.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self(self.0.count_include_pad(count_include_pad))
    }

    /// Keeps the batch and the channels. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.avg_pool(self.0)
    }
}

/// Adaptive average pooling of `[N, C, L]`.
pub type AdaptiveAvgPool1d = AdaptiveAvgPoolNd<1>;
/// Adaptive average pooling of `[N, C, H, W]`.
pub type AdaptiveAvgPool2d = AdaptiveAvgPoolNd<2>;
/// Adaptive average pooling of `[N, C, D, H, W]`.
pub type AdaptiveAvgPool3d = AdaptiveAvgPoolNd<3>;

/// The mean of each bin of a grid that is laid over a map of any size.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AdaptiveAvgPoolNd<const N: usize>(#[module(skip)] Sides<N>);

impl<const N: usize> AdaptiveAvgPoolNd<N> {
    /// A grid of this size.
    pub fn new(size: impl Into<Sides<N>>) -> Self {
        Self(size.into())
    }

    /// Keeps the batch and the channels. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.adaptive_avg_pool(self.0)
    }
}

/// Adaptive max pooling of `[N, C, L]`.
pub type AdaptiveMaxPool1d = AdaptiveMaxPoolNd<1>;
/// Adaptive max pooling of `[N, C, H, W]`.
pub type AdaptiveMaxPool2d = AdaptiveMaxPoolNd<2>;
/// Adaptive max pooling of `[N, C, D, H, W]`.
pub type AdaptiveMaxPool3d = AdaptiveMaxPoolNd<3>;

/// The largest value in each bin of a grid that is laid over a map of any size.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AdaptiveMaxPoolNd<const N: usize>(#[module(skip)] Sides<N>);

impl<const N: usize> AdaptiveMaxPoolNd<N> {
    /// A grid of this size.
    pub fn new(size: impl Into<Sides<N>>) -> Self {
        Self(size.into())
    }

    /// Keeps the batch and the channels. Saves four bytes for each output.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.adaptive_max_pool(self.0)
    }
}

/// Enlarges `[N, C, L]`.
pub type Upsample1d = UpsampleNd<1>;
/// Enlarges `[N, C, H, W]`.
pub type Upsample = UpsampleNd<2>;
/// Enlarges `[N, C, D, H, W]`.
pub type Upsample3d = UpsampleNd<3>;

/// Enlarges a map of `N` sides, by default by repeating each position.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct UpsampleNd<const N: usize> {
    #[module(skip)]
    factor: Sides<N>,
    /// Set if it blends.
    #[module(skip)]
    align_corners: Option<bool>,
}

impl<const N: usize> UpsampleNd<N> {
    /// Multiplies each side by `factor`. For a given size, use [`Tensor::upsample_nearest`] and its like.
    pub fn new(factor: impl Into<Sides<N>>) -> Self {
        Self { factor: factor.into(), align_corners: None }
    }

    /// Keeps the batch and the channels. Saves nothing.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let (shape, name) = (x.shape(), ["Upsample1d", "Upsample", "Upsample3d"][N - 1]);
        assert!(shape.len() == N + 2, "{name} needs {}, got {x:?}", Sides::<N>::MAP);
        let size = Sides::<N>(std::array::from_fn(|side| shape[2 + side].saturating_mul(self.factor.0[side])));
        match self.align_corners {
            Some(align_corners) => x.resize_linear(size, align_corners),
            None => x.resize_nearest(size),
        }
    }
}

impl Upsample1d {
    /// Blends neighbouring positions instead, as [`Tensor::upsample_linear`] does.
    pub fn linear(self, align_corners: bool) -> Self {
        Self { align_corners: Some(align_corners), ..self }
    }
}

impl Upsample {
    /// Blends neighbouring positions instead, as [`Tensor::upsample_bilinear`] does.
    pub fn bilinear(self, align_corners: bool) -> Self {
        Self { align_corners: Some(align_corners), ..self }
    }
}

impl Upsample3d {
    /// Blends neighbouring positions instead, as [`Tensor::upsample_trilinear`] does.
    pub fn trilinear(self, align_corners: bool) -> Self {
        Self { align_corners: Some(align_corners), ..self }
    }
}
