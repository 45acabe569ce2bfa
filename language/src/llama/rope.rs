//! The rotary embedding (Su et al. 2021), which turns pairs of a head's features by angles that grow with the position.

use std::{f32::consts::TAU, ops::Range};

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device};

/// Llama 3.1's way to a longer context: the slow rotations get slower, and the fast ones stay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeScaling {
    /// How much slower the slow ones get.
    pub factor: f32,
    /// A rotation is slow if it makes fewer turns than this within the original context.
    pub low_frequency_factor: f32,
    /// It is fast if it makes more than this. Those between are blended.
    pub high_frequency_factor: f32,
    /// The context that the model was first trained on.
    pub original_context: usize,
}

impl RopeScaling {
    fn apply(self, frequency: f32) -> f32 {
        let turns = self.original_context as f32 * frequency / TAU;
        let fast = (turns - self.low_frequency_factor) / (self.high_frequency_factor - self.low_frequency_factor);
        let fast = fast.clamp(0.0, 1.0);
        fast * frequency + (1.0 - fast) * frequency / self.factor
    }
}

/// The angle from one position to the next, for each pair of features.
pub(super) fn frequencies(head_size: usize, theta: f32, scaling: Option<RopeScaling>) -> Vec<f32> {
    let plain = (0..head_size).step_by(2).map(|feature| theta.powf(feature as f32 / head_size as f32).recip());
    plain.map(|frequency| scaling.map_or(frequency, |scaling| scaling.apply(frequency))).collect()
}

/// For some positions, as `[S, 1, head_size]`. As in `transformers`, a feature pairs with the one half a head away.
pub(super) struct Rotation {
    cos: Tensor,
    /// Negated in its first half, which spares each use a pass.
    sin: Tensor,
}

impl Rotation {
    #[track_caller]
    pub fn new(frequencies: &[f32], positions: Range<usize>, dtype: DType, device: &Device) -> Self {
        let (shape, mut cos, mut sin) = ([positions.len(), 1, 2 * frequencies.len()], Vec::new(), Vec::new());
        for position in positions {
            let angles = frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
            let (sines, cosines): (Vec<_>, Vec<_>) = angles.unzip();
            cos.extend(cosines.repeat(2));
            sin.extend(sines.iter().map(|sine| -sine).chain(sines.iter().copied()));
        }
        let [cos, sin] = [cos, sin].map(|values| Tensor::from_slice(&values, shape, device).cast(dtype));
        Self { cos, sin }
    }

    /// `[B, S, heads, head_size]` to the same shape. Saves nothing of `x`.
    pub fn apply(&self, x: Tensor) -> Tensor {
        let swapped = Tensor::cat(x.clone().chunk(3, 2).into_iter().rev(), 3);
        x * self.cos.clone() + swapped * self.sin.clone()
    }
}
