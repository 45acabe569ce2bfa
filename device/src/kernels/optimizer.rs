//! A step's arrays are `f32`, dense, and in one and the same order of axes, so they are read as flat. Its second input is
//! either result of [`FindNotFinite`], and unless that is 0 it changes nothing.
//!
//! Every back end gives the same bits, but for those of a NaN: each operation is rounded to nearest on its own, in the
//! order that is written here, and denormals are kept.

/// Any number of dense arrays of any floats → one `i32`: the position, counted from 1, of the last that holds a NaN or
/// an infinity, or 0 if none does.
///
/// An `f32` output is a *witness*: NaN if any does, or else 0. So it can stand for those arrays in a later call.
#[derive(Clone, Copy, Debug)]
pub struct FindNotFinite;

/// `gradient` → updates `weight` and, unless `momentum` is 0, `velocity`:
/// `g = gradient + weight_decay * weight; velocity = momentum * velocity + g; weight -= lr * velocity`.
#[derive(Clone, Copy, Debug)]
pub struct SgdStep {
    pub lr: f32,
    pub momentum: f32,
    pub weight_decay: f32,
}

/// `gradient` → updates `weight`, `m` and `v`, where `g` is the gradient limited to [`Self::MAX_GRADIENT`]:
/// `m += (1 - β₁) * (g - m); v += (1 - β₂) * (g² - v);`
/// `weight = weight * (1 - lr * weight_decay) - lr * (m / c₁) / (sqrt(v / c₂) + eps)`.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    pub lr: f32,
    /// `1 - β₁` and `1 - β₂`, which `f32` holds more exactly than the betas.
    pub rates: [f32; 2],
    /// `c₁` and `c₂`, that is `1 - βᵗ`.
    pub corrections: [f32; 2],
    pub eps: f32,
    pub weight_decay: f32,
}

impl AdamWStep {
    /// The square of a larger one would overflow, and its infinity would turn the next step into NaN.
    pub const MAX_GRADIENT: f32 = 1.8e19;
}

super::built_in!(FindNotFinite, "a check of the gradients");
super::built_in!(SgdStep, "an SGD step");
super::built_in!(AdamWStep, "an AdamW step");
