//! The region proposal network.
//!
//! Only 256 anchors an image reach its loss. So its head runs twice: over the whole pyramid and off the tape, to
//! propose, and with gradients on just the sampled anchors' 3×3 patches. The losses and gradients are the dense ones.

use ebbtide_autograd::{ConvOptions, Tensor, no_grad};
use ebbtide_device::DType;
use ebbtide_nn::{Conv2d, Epilogue, Init, Module};

use super::{
    Framing, OverflowWatch, Pyramid, box_loss_sum,
    samples::{SampledAnchor, pick},
    upload,
};
use crate::{
    init::WeightInit,
    ops::{
        boxes::{self, AnchorSamples, Proposals, RATIOS},
        features::anchor_patches,
    },
};

const ANCHOR_SIZES: [f32; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];
const NMS_IOU: f32 = 0.7;
/// A logit and four deltas for each ratio, and one more, since tensor cores want a multiple of 8.
const OUTPUTS: usize = 16;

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
            let (weight, bias) = self.predictor();
            let [weight, bias] = [weight, bias].map(|tensor| tensor.cast(pyramid.0[0].dtype()));
            let head = |level: &Tensor| {
                let hidden = self.conv.forward_with(level.clone(), Epilogue::new().relu());
                hidden.conv2d(weight.clone(), Some(bias.clone()), ConvOptions::new())
            };
            pyramid.0.iter().map(head).inspect(|head| overflow.watch(head)).collect()
        })
    }

    /// The objectness loss and the box loss, summed over the anchors.
    pub fn loss_sums(&self, pyramid: &Pyramid, sampled: &AnchorSamples, anchors: &[SampledAnchor]) -> [Tensor; 2] {
        let (rows, device) = (sampled.indices.count(), sampled.indices.device());
        let as_matrix = |weight: Tensor| weight.permute([0, 2, 3, 1]).flatten(1);
        let (weight, bias) = self.predictor();
        let outputs = anchor_patches(&pyramid.0, &sampled.indices)
            .linear_relu(as_matrix(self.conv.weight.tensor()), self.conv.bias.as_ref().map(|bias| bias.tensor()))
            .linear(as_matrix(weight), Some(bias))
            .cast(DType::F32);
        let place = |anchor: &SampledAnchor| anchor.row * RATIOS + anchor.ratio;

        let logits = pick(outputs.clone().narrow(1, 0, RATIOS).flatten(0), anchors.iter().map(place));
        let truths: Vec<_> = anchors.iter().map(|anchor| f32::from(anchor.is_object)).collect();
        let objectness = logits.bce_with_logits_each(upload(&truths, device)).sum_all();

        let objects = || anchors.iter().filter(|anchor| anchor.is_object);
        let deltas = pick(outputs.narrow(1, RATIOS, 4 * RATIOS).reshape([rows * RATIOS, 4]), objects().map(place));
        let targets = pick(sampled.targets.clone().reshape([rows, 4]), objects().map(|anchor| anchor.row));
        [objectness, box_loss_sum(deltas, targets)]
    }

    /// Both 1×1 convolutions as one weight and bias, so that the hidden map is read once.
    fn predictor(&self) -> (Tensor, Tensor) {
        let join = |[logits, deltas]: [Tensor; 2]| {
            let mut spare = logits.shape();
            spare[0] = OUTPUTS - 5 * RATIOS;
            let spare = Tensor::zeros(spare, logits.dtype(), logits.device());
            Tensor::cat([logits, deltas, spare], 0)
        };
        let convs = [&self.cls_logits, &self.bbox_pred];
        let bias = |conv: &Conv2d| conv.bias.as_ref().expect("it was made with a bias").tensor();
        (join(convs.map(|conv| conv.weight.tensor())), join(convs.map(bias)))
    }
}
