//! Norms whose statistics belong to one sample, so that training and evaluation are alike.

use ebbtide_autograd::{Param, Tensor};

use crate::{Init, Module};

pub(super) const DEFAULT_EPS: f32 = 1e-5;

#[track_caller]
pub(super) fn checked_eps(layer: &str, eps: f32) -> f32 {
    assert!(eps >= 0.0, "{layer} needs an eps of at least 0, got {eps}");
    eps
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct LayerNorm {
    /// `[width]`, 1 at first.
    pub weight: Param,
    /// `[width]`, 0 at first.
    pub bias: Option<Param>,
    #[module(skip)]
    eps: f32,
}

impl LayerNorm {
    /// With a bias, and an `eps` of 1e-5.
    pub fn new(width: usize, init: &mut Init) -> Self {
        let [weight, bias] = [1.0, 0.0].map(|value| Param::new(init.constant([width], value)));
        Self { weight, bias: Some(bias), eps: DEFAULT_EPS }
    }

    /// What is added to the variance.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: checked_eps("LayerNorm", eps), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[…, width]` to the same shape. Saves the input.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.layer_norm(self.weight.tensor(), self.bias.as_ref().map(Param::tensor), self.eps)
    }
}

/// `x / sqrt(mean(x²) + eps) * weight` along the last axis.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct RmsNorm {
    /// `[width]`, 1 at first.
    pub weight: Param,
    #[module(skip)]
    eps: f32,
}

impl RmsNorm {
    /// With an `eps` of 1e-5, in every dtype. PyTorch's default depends on the dtype.
    pub fn new(width: usize, init: &mut Init) -> Self {
        Self { weight: Param::new(init.constant([width], 1.0)), eps: DEFAULT_EPS }
    }

    /// What is added to the mean square.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: checked_eps("RmsNorm", eps), ..self }
    }

    /// `[…, width]` to the same shape. Saves the input.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.rms_norm(self.weight.tensor(), self.eps)
    }
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, with statistics for each sample and each group of channels.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct GroupNorm {
    /// `[channels]`, 1 at first.
    pub weight: Param,
    /// `[channels]`, 0 at first.
    pub bias: Param,
    #[module(skip)]
    groups: usize,
    #[module(skip)]
    eps: f32,
}

impl GroupNorm {
    /// For `channels` in `groups` equal runs, with an `eps` of 1e-5.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, init: &mut Init) -> Self {
        assert!(
            groups > 0 && channels.is_multiple_of(groups),
            "GroupNorm: {channels} channels make no {groups} groups"
        );
        let [weight, bias] = [1.0, 0.0].map(|value| Param::new(init.constant([channels], value)));
        Self { weight, bias, groups, eps: DEFAULT_EPS }
    }

    /// What is added to the variance.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: checked_eps("GroupNorm", eps), ..self }
    }

    /// `[N, channels, …]` to the same shape. Saves the input.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.group_norm(self.groups, self.weight.tensor(), Some(self.bias.tensor()), self.eps)
    }
}
