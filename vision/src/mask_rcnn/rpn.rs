//! The region proposal network.
//!
//! Only 256 anchors an image reach its loss. So its head runs twice: over the whole pyramid and off the tape, to
//! propose, and with gradients on just the sampled anchors' 3×3 patches. The losses and gradients are the dense ones.

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor, no_grad};
use ebbtide_device::DType;
use ebbtide_nn::{Conv2d, Init, Module};

use super::{Framing, OverflowWatch, Pyramid, samples::join};
use crate::{
    init::WeightInit,
    ops::{
        boxes::{self, AnchorSamples, Proposals, RATIOS, anchor_losses},
        weights::{Weight, Weights, weight_and_bias},
    },
};

const ANCHOR_SIZES: [f32; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];
const NMS_IOU: f32 = 0.7;
/// A logit and four deltas for each ratio, and one more, since tensor cores want a multiple of 8.
const OUTPUTS: usize = 16;
/// A level's hidden map is as large as the level, and comes near a step's peak. So it is made in parts of about this size.
const HIDDEN_BYTES: usize = 256 << 20;

#[derive(Module)]
pub(super) struct Rpn {
    #[module(name = "conv.0.0")]
    conv: Conv2d,
    cls_logits: Conv2d,
    bbox_pred: Conv2d,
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
    pub fn new(channels: usize, init: &mut Init) -> Self {
        let mut conv = |outputs, size| WeightInit::Normal(0.01).conv(channels, outputs, size, init);
        Self { conv: conv(channels, 3), cls_logits: conv(RATIOS, 1), bbox_pred: conv(4 * RATIOS, 1) }
    }

    /// Every anchor's logit and deltas, as a map for each level, off the tape.
    pub fn heads(&self, pyramid: &Pyramid, overflow: &mut OverflowWatch) -> Vec<Tensor> {
        no_grad(|| {
            let [conv, conv_bias, predictor, predictor_bias] = self.weights(pyramid.0[0].dtype());
            let predict = |maps: Tensor| {
                let epilogue = ConvEpilogue { bias: Some(conv_bias.clone()), relu: true, ..Default::default() };
                let hidden = maps.conv2d_fused(conv.clone(), ConvOptions::new().padding(1), epilogue);
                hidden.conv2d(predictor.clone(), Some(predictor_bias.clone()), ConvOptions::new())
            };
            let head = |level: &Tensor| {
                let images = level.shape()[0];
                let at_once = images.div_ceil((level.count() * level.dtype().size()).div_ceil(HIDDEN_BYTES));
                let part = |first: usize| predict(level.clone().narrow(0, first, at_once.min(images - first)));
                join((0..images).step_by(at_once).map(part).collect())
            };
            let heads: Vec<_> = pyramid.0.iter().map(head).collect();
            overflow.watch(&heads);
            heads
        })
    }

    /// The objectness loss and the box loss of the sampled anchors' patches, summed and divided by `divisor`.
    pub fn losses(&self, patches: Tensor, sampled: &AnchorSamples, divisor: f32) -> [Tensor; 2] {
        let [conv, conv_bias, predictor, predictor_bias] = self.weights(patches.dtype());
        let as_matrix = |weight: Tensor| weight.permute([0, 2, 3, 1]).flatten(1);
        let outputs =
            patches.linear_relu(as_matrix(conv), Some(conv_bias)).linear(as_matrix(predictor), Some(predictor_bias));
        let [labels, indices] = [&sampled.labels, &sampled.indices].map(|field| field.clone().flatten(0));
        anchor_losses(outputs, &labels, &sampled.targets.clone().reshape([labels.count(), 4]), &indices, divisor)
    }

    /// The 3×3 convolution's weight and bias. Then those of both 1×1 convolutions as one, which reads the hidden map once.
    fn weights(&self, dtype: DType) -> [Tensor; 4] {
        let [conv, logits, deltas] =
            [&self.conv, &self.cls_logits, &self.bbox_pred].map(|conv| weight_and_bias(&conv.weight, &conv.bias));
        let predictor =
            logits.into_iter().zip(deltas).map(|(logits, deltas)| Weight::stacked(vec![logits, deltas], OUTPUTS));
        let weights = Weights::new(conv.map(Weight::from).into_iter().chain(predictor), dtype);
        weights.prepare().try_into().expect("two layers have four")
    }
}
