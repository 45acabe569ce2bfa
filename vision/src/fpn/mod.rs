mod finest;

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor, is_grad_enabled, no_grad};
use ebbtide_nn::{Init, Module};

use crate::{
    conv_unit::{ConvUnit, Shift},
    init::WeightInit,
    ops::weights::Weights,
};

/// A feature pyramid: each level adds the coarser ones to its own, and all come out with the same channels.
#[derive(Module)]
pub struct Fpn {
    inner_blocks: Vec<ConvUnit>,
    layer_blocks: Vec<ConvUnit>,
}

/// One level's weights, as kernels read them.
struct Level {
    lateral: Tensor,
    lateral_bias: Tensor,
    smooth: Tensor,
    smooth_bias: Tensor,
}

impl Level {
    #[track_caller]
    fn merge(&self, map: Tensor, coarser: Option<&Tensor>) -> Tensor {
        let [_, _, height, width] = map.dims();
        // The convolution upsamples a residual of half its size as it goes.
        let is_half = |coarser: &Tensor| [2, 3].map(|axis| 2 * coarser.shape()[axis]) == [height, width];
        let upsample =
            |coarser: Tensor| if is_half(&coarser) { coarser } else { coarser.upsample_nearest([height, width]) };
        let (bias, residual) = (Some(self.lateral_bias.clone()), coarser.cloned().map(upsample));
        map.conv2d_fused(
            self.lateral.clone(),
            ConvOptions::new(),
            ConvEpilogue { bias, residual, ..Default::default() },
        )
    }

    #[track_caller]
    fn smooth(&self, merged: Tensor) -> Tensor {
        merged.conv2d(self.smooth.clone(), Some(self.smooth_bias.clone()), ConvOptions::new().padding(1))
    }
}

impl Fpn {
    /// For maps with these channels, the finest first.
    pub fn new(inputs: &[usize], channels: usize, init: &mut Init) -> Self {
        Self::with(inputs, channels, Shift::Bias, init)
    }

    pub(crate) fn with(inputs: &[usize], channels: usize, shift: Shift, init: &mut Init) -> Self {
        let mut conv = |inputs, size| ConvUnit::new([inputs, channels, size], WeightInit::FanIn, shift, init);
        Self {
            inner_blocks: inputs.iter().map(|&inputs| conv(inputs, 1)).collect(),
            layer_blocks: inputs.iter().map(|_| conv(channels, 3)).collect(),
        }
    }

    /// Maps `[N, inputs[i], H, W]` → maps `[N, channels, H, W]`, the finest first.
    #[track_caller]
    pub fn forward(&self, maps: impl IntoIterator<Item = Tensor>) -> Vec<Tensor> {
        let mut maps = maps.into_iter().collect::<Vec<_>>().into_iter();
        let count = self.inner_blocks.len();
        assert!(maps.len() == count, "this FPN has {count} levels, got {:?}", maps.as_slice());
        let Some(map) = maps.next() else { return Vec::new() };
        let convs = self.inner_blocks.iter().zip(&self.layer_blocks).flat_map(|(lateral, smooth)| [lateral, smooth]);
        let weights = Weights::new(convs.flat_map(ConvUnit::weights), map.dtype()).prepare();
        let level = |[lateral, lateral_bias, smooth, smooth_bias]: [Tensor; 4]| Level {
            lateral,
            lateral_bias,
            smooth,
            smooth_bias,
        };
        let levels: Vec<_> = weights.as_chunks().0.iter().cloned().map(level).collect();
        let (first, others) = (&levels[0], &levels[1..]);

        let mut merged = Vec::new();
        for (map, level) in maps.zip(others).rev() {
            merged.push(level.merge(map, merged.last()));
        }
        // The finest level is made first, while no other output takes room beside its two large maps.
        let coarser = merged.last().cloned();
        let smooth_others =
            || Vec::from_iter(merged.into_iter().rev().zip(others).map(|(merged, level)| level.smooth(merged)));
        let (output, others) = match coarser {
            Some(coarser) if is_grad_enabled() && finest::pays(&map, &coarser, first) => {
                let (output, others) =
                    (no_grad(|| first.smooth(first.merge(map.clone(), Some(&coarser)))), smooth_others());
                // Last on the tape, so that its term of the coarser level's gradient is the first and needs no sum.
                (finest::record(output, &map, &coarser, first), others)
            }
            coarser => (first.smooth(first.merge(map, coarser.as_ref())), smooth_others()),
        };
        [output].into_iter().chain(others).collect()
    }
}
