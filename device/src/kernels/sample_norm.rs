//! Norms whose statistics belong to one sample: layer, RMS and group norm. Weights and statistics are `f32`.

use super::REDUCTION_WORKSPACE;
use crate::Kernel;

/// `x [R, C]`, `weight [C]`, then `bias [C]` if present → `x̂ * weight + bias`, and `statistics [R, 2]`.
///
/// A row's statistics are its mean and `gain = 1 / sqrt(mean((x - mean)²) + eps)`, and `x̂ = (x - mean) * gain`.
#[derive(Clone, Copy, Debug)]
pub struct RowNorm {
    /// Without it, the mean counts as 0.
    pub centred: bool,
    pub eps: f32,
}

/// `dy [R, C]`, `x`, `statistics`, `weight` → `dx = gain * (g - mean(g) - x̂ * mean(g * x̂))`, where `g = dy * weight`,
/// and then outputs of [`RowNormParamGrads`].
#[derive(Clone, Copy, Debug)]
pub struct RowNormBackward {
    /// Without it, `mean(g)` counts as 0.
    pub centred: bool,
    /// For `dx` alone.
    pub accumulate: bool,
    /// How many of `dweight` and `dbias` follow `dx`.
    pub parameters: usize,
}

/// `dy [R, C]`, `x`, `statistics` → `dweight = Σ dy * x̂`, then `dbias = Σ dy` if present, added in a fixed order.
#[derive(Clone, Copy, Debug)]
pub struct RowNormParamGrads;

/// The map `x`, `weight [C]`, then `bias [C]` if present → `statistics [N, groups, 2]`, which are as a row's, and the
/// `scale` and `shift [N, C]` with which the norm is `x * scale + shift`.
#[derive(Clone, Copy, Debug)]
pub struct GroupNormFactors {
    pub eps: f32,
}

/// The maps `dy` and `x`, `statistics`, `weight` → `scale`, `slope` and `level`, with which `dx` is
/// `dy * scale + x * slope + level`, and then each image's `dweight` and `dbias`. All are `[N, C]`.
#[derive(Clone, Copy, Debug)]
pub struct GroupNormGradFactors;

impl Kernel for RowNormBackward {
    fn name(&self) -> &'static str {
        "a layer or RMS norm's gradient"
    }

    fn workspace_bytes(&self) -> usize {
        if self.parameters == 0 { 0 } else { REDUCTION_WORKSPACE }
    }
}

super::built_in!(RowNorm, "a layer or RMS norm");
super::built_in!(RowNormParamGrads, "a layer or RMS norm's parameter gradients", workspace = REDUCTION_WORKSPACE);
super::built_in!(GroupNormFactors, "group norm's statistics", workspace = REDUCTION_WORKSPACE);
super::built_in!(GroupNormGradFactors, "group norm's sums of gradients", workspace = REDUCTION_WORKSPACE);
