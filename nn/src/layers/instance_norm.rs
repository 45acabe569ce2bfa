use ebbtide_autograd::{Param, Sides, Tensor};

use super::sample_norm::{DEFAULT_EPS, checked_eps};
use crate::{Init, Module};

/// Instance norm of `[N, C, L]`.
pub type InstanceNorm1d = InstanceNormNd<1>;
/// Instance norm of `[N, C, H, W]`.
pub type InstanceNorm2d = InstanceNormNd<2>;
/// Instance norm of `[N, C, D, H, W]`.
pub type InstanceNorm3d = InstanceNormNd<3>;

/// `(x - mean) / sqrt(variance + eps)`, with statistics for each channel of each map of `N` sides. It keeps no running
/// statistics, so training and evaluation are alike.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct InstanceNormNd<const N: usize> {
    /// `[channels]`, 1 at first, if it is [`affine`](Self::affine).
    pub weight: Option<Param>,
    /// `[channels]`, 0 at first, if it is affine.
    pub bias: Option<Param>,
    #[module(skip)]
    channels: usize,
    #[module(skip)]
    eps: f32,
}

impl<const N: usize> InstanceNormNd<N> {
    /// A norm without parameters, with an `eps` of 1e-5.
    pub fn new(channels: usize) -> Self {
        Self { weight: None, bias: None, channels, eps: DEFAULT_EPS }
    }

    /// Multiplies the result by a weight, and adds a bias.
    #[track_caller]
    pub fn affine(self, init: &mut Init) -> Self {
        let (weight, bias) = (init.constant([self.channels], 1.0), init.constant([self.channels], 0.0));
        Self { weight: Some(Param::new(weight)), bias: Some(Param::new(bias)), ..self }
    }

    /// What is added to the variance.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: checked_eps(&format!("InstanceNorm{N}d"), eps), ..self }
    }

    /// `[batch, channels, …]` to the same shape. Saves the input.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let fits = x.shape().len() == N + 2 && x.shape()[1] == self.channels;
        assert!(fits, "InstanceNorm{N}d needs {} with {} channels, got {x:?}", Sides::<N>::MAP, self.channels);
        x.instance_norm(self.weight.as_ref().map(Param::tensor), self.bias.as_ref().map(Param::tensor), self.eps)
    }
}
