//! Norms whose statistics belong to one sample: layer, RMS and group norm. Weights and statistics are `f32`.

use super::REDUCTION_WORKSPACE;

/// `x [R, C]`, `weight [C]`, then `bias [C]` if present → `x̂ * weight + bias`, and `statistics [R, 2]`.
///
/// A row's statistics are its mean and `gain = 1 / sqrt(mean((x - mean)²) + eps)`, and `x̂ = (x - mean) * gain`.
#[derive(Clone, Copy, Debug)]
pub struct RowNorm {
    /// Without it, the mean counts as 0.
    pub centred: bool,
    pub eps: f32,
}

/// `dy [R, C]`, `x`, `statistics`, `weight` → `dx = gain * (g - mean(g) - x̂ * mean(g * x̂))`, where `g = dy * weight`.
#[derive(Clone, Copy, Debug)]
pub struct RowNormInputGrad {
    /// Without it, `mean(g)` counts as 0.
    pub centred: bool,
    pub accumulate: bool,
}

/// `dy [R, C]`, `x`, `statistics` → `dweight = Σ dy * x̂`, `dbias = Σ dy`, added in a fixed order.
#[derive(Clone, Copy, Debug)]
pub struct RowNormParamGrads;

/// The map `x`, `centres [N, C]`, then the map `a` if present → `Σ a * (x - centre)` and `Σ a` over the pixels of each
/// image, both `[N, C]` and added in a fixed order. An absent `a` is `x - centre`.
#[derive(Clone, Copy, Debug)]
pub struct GroupNormSums;

super::built_in!(RowNorm, "a layer or RMS norm");
super::built_in!(RowNormInputGrad, "a layer or RMS norm's input gradient");
super::built_in!(RowNormParamGrads, "a layer or RMS norm's parameter gradients", workspace = REDUCTION_WORKSPACE);
super::built_in!(GroupNormSums, "group norm's sums", workspace = REDUCTION_WORKSPACE);
