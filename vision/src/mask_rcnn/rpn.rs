//! The region proposal network.
//!
//! Only 256 anchors an image reach its loss. So its head runs twice: over the whole pyramid and off the tape, to
//! propose, and with gradients on just the patches that the sampled anchors see: 3×3 through one convolution, and 5×5
//! through two. The losses and gradients are the dense ones.

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor, no_grad};
use ebbtide_device::DType;
use ebbtide_nn::{Conv2d, Init, Module};

use super::{Framing, OverflowWatch, Pyramid, Variant, samples::join};
use crate::{
    conv_unit::{ConvUnit, Shift, convolve_all},
    init::WeightInit,
    ops::{
        boxes::{self, AnchorSamples, Proposals, RATIOS, anchor_losses},
        features::anchor_patches,
        weights::{Weight, Weights, weight_and_bias},
    },
};

pub(super) const ANCHOR_SIZES: [f32; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];
pub(super) const NMS_IOU: f32 = 0.7;
/// A logit and four deltas for each ratio, and one more, since tensor cores want a multiple of 8.
const OUTPUTS: usize = 16;
/// A level's hidden maps are each as large as the level, and come near a step's peak. So they are made in parts, which
/// together have about this size.
const HIDDEN_BYTES: usize = 256 << 20;

#[derive(Module)]
pub(super) struct Rpn {
    #[module(name = "conv")]
    convs: Vec<ConvUnit>,
    cls_logits: Conv2d,
    bbox_pred: Conv2d,
}

/// What the head reads at the sampled anchors.
pub(super) struct Patches {
    pixels: Tensor,
    /// For two convolutions, `[anchors, 9]`: 1 where the second reads within the map, and 0 where it reads padding.
    inside: Option<Tensor>,
}

/// `[A, 4]` for maps of the levels' sizes, the same for every image.
pub(super) fn anchors(levels: &[Tensor], framing: &Framing) -> Tensor {
    let grids: Vec<_> = levels.iter().map(|level| [level.shape()[2], level.shape()[3]]).collect();
    boxes::anchors(&grids, &ANCHOR_SIZES, framing.padded, levels[0].device())
}

/// About the size of one image's [`Rpn::heads`]. The finest level has a stride of 4, and the others add a third to it.
pub(super) fn head_bytes(framing: &Framing, dtype: DType) -> usize {
    framing.padded.iter().product::<usize>() / 12 * OUTPUTS * dtype.size()
}

/// The best `keep` boxes of each image, whose sizes are `[N, 2]`.
pub(super) fn propose(heads: Vec<Tensor>, anchors: &Tensor, sizes: &Tensor, keep: usize) -> Proposals {
    boxes::propose(&heads, anchors, sizes, keep, NMS_IOU)
}

impl Rpn {
    pub fn new(channels: usize, variant: Variant, init: &mut Init) -> Self {
        let (start, depth) = (WeightInit::Normal(0.01), if variant == Variant::V1 { 1 } else { 2 });
        let convs = (0..depth).map(|_| ConvUnit::new([channels, channels, 3], start, Shift::Bias, init)).collect();
        let [cls_logits, bbox_pred] = [RATIOS, 4 * RATIOS].map(|outputs| start.conv(channels, outputs, 1, init));
        Self { convs, cls_logits, bbox_pred }
    }

    /// Every anchor's logit and deltas, as a map for each level, off the tape.
    pub fn heads(&self, pyramid: &Pyramid, overflow: &mut OverflowWatch) -> Vec<Tensor> {
        no_grad(|| {
            let weights = self.weights(pyramid.0[0].dtype());
            let (convs, [predictor, predictor_bias]) = weights.split_last_chunk().expect("the predictor comes last");
            let predict = |maps: Tensor| {
                convolve_all(maps, convs).conv2d(predictor.clone(), Some(predictor_bias.clone()), ConvOptions::new())
            };
            let head = |level: &Tensor| {
                let (images, hidden_bytes) =
                    (level.shape()[0], self.convs.len() * level.count() * level.dtype().size());
                let at_once = images.div_ceil(hidden_bytes.div_ceil(HIDDEN_BYTES));
                let part = |first: usize| predict(level.clone().narrow(0, first, at_once.min(images - first)));
                join((0..images).step_by(at_once).map(part).collect())
            };
            let heads: Vec<_> = pyramid.0.iter().map(head).collect();
            overflow.watch(&heads);
            heads
        })
    }

    /// For anchors `i32 [N, S]`.
    pub fn patches(&self, pyramid: &Pyramid, anchors: &Tensor) -> Patches {
        let ones = |level: &Tensor| {
            let [images, _, height, width] = level.dims();
            Tensor::ones([images, 1, height, width], level.dtype(), level.device())
        };
        let inside = || anchor_patches(&Vec::from_iter(pyramid.0.iter().map(ones)), anchors, 3);
        let depth = self.convs.len();
        Patches { inside: (depth > 1).then(inside), pixels: anchor_patches(&pyramid.0, anchors, 2 * depth + 1) }
    }

    /// The objectness loss and the box loss of the sampled anchors' patches, summed and divided by `divisor`.
    pub fn losses(&self, Patches { pixels, inside }: Patches, sampled: &AnchorSamples, divisor: f32) -> [Tensor; 2] {
        let mut weights = self.weights(pixels.dtype()).into_iter();
        let mut next = || weights.next().expect("each layer has a weight and a bias");
        let as_matrix = |weight: Tensor| weight.permute([0, 2, 3, 1]).flatten(1);
        let patches = match inside {
            Some(inside) => {
                let ([count, _], weight) = (inside.dims(), next());
                let maps = pixels.reshape([count, 5, 5, weight.shape()[1]]).permute([0, 3, 1, 2]);
                let epilogue = ConvEpilogue { bias: Some(next()), relu: true, ..Default::default() };
                let hidden = maps.conv2d_fused(weight, ConvOptions::new(), epilogue).permute([0, 2, 3, 1]);
                (hidden * inside.reshape([count, 3, 3, 1])).flatten(1)
            }
            None => pixels,
        };
        let outputs = patches.linear_relu(as_matrix(next()), Some(next())).linear(as_matrix(next()), Some(next()));
        let [labels, indices] = [&sampled.labels, &sampled.indices].map(|field| field.clone().flatten(0));
        anchor_losses(outputs, &labels, &sampled.targets.clone().reshape([labels.count(), 4]), &indices, divisor)
    }

    /// Each 3×3 convolution's weight and bias. Then those of both 1×1 convolutions as one, which reads the hidden map once.
    fn weights(&self, dtype: DType) -> Vec<Tensor> {
        let [logits, deltas] =
            [&self.cls_logits, &self.bbox_pred].map(|conv| weight_and_bias(&conv.weight, &conv.bias));
        let predictor =
            logits.into_iter().zip(deltas).map(|(logits, deltas)| Weight::stacked(vec![logits, deltas], OUTPUTS));
        Weights::new(self.convs.iter().flat_map(ConvUnit::weights).chain(predictor), dtype).prepare()
    }
}
