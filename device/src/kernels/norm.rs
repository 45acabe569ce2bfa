//! Batch norm, in parts. Arrays of shape `[C]` are `f32`.

use super::REDUCTION_WORKSPACE;

/// The map `x` → each channel's `mean` and biased `variance`. It stays accurate where the mean dwarfs the spread.
#[derive(Clone, Copy, Debug)]
pub struct ChannelMoments;

/// The running mean and variance, then a batch's → the running ones, each moved `momentum` of the way to the batch's,
/// whose variance is first multiplied by `correction`. If any of the batch's is not finite, none moves.
#[derive(Clone, Copy, Debug)]
pub struct RunningMoments {
    pub momentum: f32,
    pub correction: f32,
}

/// `weight`, `bias`, `mean`, `variance` → `scale = weight / sqrt(variance + eps)`, `shift = bias - mean * scale`.
#[derive(Clone, Copy, Debug)]
pub struct FoldNorm {
    pub eps: f32,
}

/// The map `x`, `weight`, `bias`, `mean`, `variance`, then the map `residual` if present →
/// the map `relu?(x̂ * weight + bias + residual)`, where `x̂ = (x - mean) / sqrt(variance + eps)`.
#[derive(Clone, Copy, Debug)]
pub struct Normalize {
    pub eps: f32,
    pub relu: bool,
}

/// The maps `dy` and `x`, `weight`, `bias`, `mean`, `variance` → `dweight = Σ dy * x̂`, `dbias = Σ dy`.
#[derive(Clone, Copy, Debug)]
pub struct NormParamGrads {
    pub eps: f32,
    /// Whether `dy` counts only where `x̂ * weight + bias` is above 0, as [`Normalize`] computed it.
    pub relu: bool,
}

/// The maps `dy`, `y` and `x`, `weight`, `bias`, `mean`, `variance` → the map of `dy` where `y` is above 0 and of zeros
/// elsewhere, and then the outputs of [`NormParamGrads`] for that map.
#[derive(Clone, Copy, Debug)]
pub struct ReluAndNormParamGrads {
    pub eps: f32,
    /// Which of `dy` and `y` is the first output's present contents. It is left out of the inputs.
    pub in_place: Option<usize>,
}

/// The inputs of [`NormParamGrads`], then its outputs →
/// the map `dx = weight / sqrt(variance + eps) * (dy - (dbias + x̂ * dweight) / (N * H * W))`.
#[derive(Clone, Copy, Debug)]
pub struct NormInputGrad {
    pub eps: f32,
    pub relu: bool,
    /// Which of `dy` and `x` is the output's present contents. It is left out of the inputs.
    pub in_place: Option<usize>,
}

super::built_in!(ChannelMoments, "batch norm's statistics", workspace = REDUCTION_WORKSPACE);
super::built_in!(RunningMoments, "batch norm's running statistics");
super::built_in!(FoldNorm, "batch norm's scale and shift");
super::built_in!(Normalize, "batch norm");
super::built_in!(NormParamGrads, "batch norm's parameter gradients", workspace = REDUCTION_WORKSPACE);
super::built_in!(ReluAndNormParamGrads, "a ReLU's and batch norm's gradients", workspace = REDUCTION_WORKSPACE);
super::built_in!(NormInputGrad, "batch norm's input gradient");
