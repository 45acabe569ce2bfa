//! A step's arrays are dense and in one and the same order of axes, so they are read as flat. They are `f32` unless it
//! says otherwise.
//!
//! Every back end gives the same bits, but for those of a NaN: each operation is rounded to nearest on its own, in the
//! order that is written here, and denormals are kept.

use super::Chain;
use crate::Kernel;

/// Any number of dense arrays of any floats → one `i32`: the position, counted from 1, of the last that holds a NaN or
/// an infinity, or 0 if none does.
///
/// An `f32` output is a *witness*: NaN if any does, or else 0. So it can stand for those arrays in a later call.
#[derive(Clone, Copy, Debug)]
pub struct FindNotFinite;

/// A gradient for each step, and last either result of [`FindNotFinite`] → updates the arrays of each step in turn. Unless
/// that result is 0, it changes nothing. There is at least one step, and all are of one kind.
#[derive(Clone, Debug)]
pub struct UpdateWeights(pub Vec<WeightStep>);

/// A [`Chain`] that updates lasting arrays of any dtype where they lie, and may do so on the host's cores. Its bits are
/// the same everywhere only if its ops are all rounded exactly, as `exp` is not.
#[derive(Clone, Debug)]
pub struct UpdateByChain {
    pub name: &'static str,
    pub chain: Chain,
}

/// What happens to one weight.
#[derive(Clone, Copy, Debug)]
pub enum WeightStep {
    Sgd(SgdStep),
    AdamW(AdamWStep),
    CompactAdamW(CompactAdamWStep),
}

impl WeightStep {
    /// How many arrays it updates.
    pub fn arrays(&self) -> usize {
        match self {
            Self::Sgd(step) => 1 + usize::from(step.momentum != 0.0),
            Self::AdamW(_) => 3,
            Self::CompactAdamW(_) => 4,
        }
    }
}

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

/// An [`AdamWStep`] on moments of one byte each: `gradient` → updates `weight`, `m`, `v` and `largest`. The first two are
/// each `f32` or `bf16`, `m` and `v` are `u8 [N]`, and `largest` is `bf16 [blocks, 2]`.
///
/// A magnitude's *level* is its `f32` bits without the last few, so the levels are the same for all blocks and steps.
/// `largest` has the highest `|m|` and `v` of each block, and a byte counts the levels down from there.
///
/// | moment | dropped bits | byte | below its range |
/// |---|---|---|---|
/// | `m` | 20 | A sign, and up to 126 levels: a factor of 2¹⁶ | 127, which stands for 0 |
/// | `v` | 19 | Up to 255 levels: likewise | 255, so that the steps are too short and never too long |
///
/// The step uses the new moments before they are rounded. They, and a `bf16` weight, are then rounded stochastically, since
/// most changes are under half a level: the top bits of a 32-bit *noise* are added to the bits that are dropped.
/// For element `j` of a block, array `k` of `weight`, `m` and `v` has the noise
/// `(random_bits(seed, block).rotate_left(21 * k) >> 32) + j * NOISE_STRIDE`.
#[derive(Clone, Copy, Debug)]
pub struct CompactAdamWStep {
    pub step: AdamWStep,
    pub seed: u64,
}

impl CompactAdamWStep {
    /// The elements of a block. The last may have fewer.
    pub const BLOCK: usize = 64;
    /// 2³² over the golden ratio, which spreads a block's noises evenly.
    pub const NOISE_STRIDE: u32 = 0x9e37_79b9;
}

super::built_in!(FindNotFinite, "a check of the gradients");

impl Kernel for UpdateByChain {
    fn name(&self) -> &'static str {
        self.name
    }
}

impl Kernel for UpdateWeights {
    fn name(&self) -> &'static str {
        match self.0[0] {
            WeightStep::Sgd(_) => "an SGD step",
            WeightStep::AdamW(_) => "an AdamW step",
            WeightStep::CompactAdamW(_) => "a compact AdamW step",
        }
    }
}
