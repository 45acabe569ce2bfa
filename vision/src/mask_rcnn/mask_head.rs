//! Draws a mask in each RoI. Only the channel of the RoI's own class is ever read, so only that one is computed.

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::DType;
use ebbtide_nn::{Conv2d, ConvTranspose2d, Epilogue, Init, Module};

use super::{
    MaskRcnnOptions, Pyramid,
    samples::{PositiveRoi, pick},
    upload,
};
use crate::{
    init::WeightInit,
    ops::features::{PackedMasks, mask_targets},
};

const POOLED: usize = 14;
pub(super) const MASK_SIDE: usize = 2 * POOLED;
/// The most RoIs at once, so that a crowded batch does not set the checkpointed peak.
pub(super) const CHUNK: usize = 512;
/// Chunks are padded to a multiple of this, so that few sizes need a convolution plan.
const BUCKET: usize = 32;

#[derive(Module)]
pub(super) struct MaskHead {
    #[module(name = "roi_heads.mask_head")]
    convs: [[Conv2d; 1]; 4],
    #[module(name = "roi_heads.mask_predictor.conv5_mask")]
    enlarge: ConvTranspose2d,
    #[module(name = "roi_heads.mask_predictor.mask_fcn_logits")]
    logits: Conv2d,
}

impl MaskHead {
    pub fn new(channels: usize, classes: usize, init: &mut Init) -> Self {
        let convs = [(); 4].map(|()| [WeightInit::FanOut.conv(channels, channels, 3, init)]);
        let mut enlarge = ConvTranspose2d::new(channels, channels, 2, init).stride(2);
        enlarge.weight = WeightInit::FanOut.weight([channels, channels, 2, 2], init);
        let mut logits = Conv2d::new(channels, classes, 1, init);
        logits.weight = WeightInit::FanOut.weight([classes, channels, 1, 1], init);
        Self { convs, enlarge, logits }
    }

    /// The loss, summed over the pixels of `rois`, whose rows index `boxes [R, 4]`. Each image has `slots` masks.
    pub fn loss_sum(
        &self,
        pyramid: &Pyramid,
        boxes: &Tensor,
        rois: &[PositiveRoi],
        (masks, slots): (&PackedMasks, usize),
        options: &MaskRcnnOptions,
    ) -> Tensor {
        let chunk_loss = |rois: &[PositiveRoi]| {
            let objects: Vec<_> = rois.iter().map(|roi| (roi.image * slots + roi.object) as i32).collect();
            let own_boxes = pick(boxes.clone(), rois.iter().map(|roi| roi.row));
            let targets = mask_targets(masks, &own_boxes, &upload(&objects, boxes.device()), MASK_SIDE);
            options.region(|| self.predict(pyramid, boxes, rois).bce_with_logits_each(targets).sum_all())
        };
        // Without any RoI the head still runs, so that its weights get a zero gradient and decay as they should.
        rois.chunks(CHUNK).map(chunk_loss).reduce(|a, b| a + b).unwrap_or_else(|| chunk_loss(&[]))
    }

    /// Logits `f32 [rois, 28, 28]`, for one chunk.
    pub fn predict(&self, pyramid: &Pyramid, boxes: &Tensor, rois: &[PositiveRoi]) -> Tensor {
        let (padded, device) = (rois.len().max(1).next_multiple_of(BUCKET), boxes.device());
        let column = |of: fn(&PositiveRoi) -> usize| {
            rois.iter().map(|roi| of(roi) as i32).chain(std::iter::repeat(-1)).take(padded).collect::<Vec<_>>()
        };
        let boxes = boxes.clone().select_rows(upload(&column(|roi| roi.row), device));
        let pooled = pyramid.pool(&boxes, &column(|roi| roi.image), POOLED);
        let hidden = self.convs.iter().fold(pooled, |x, [conv]| conv.forward_with(x, Epilogue::new().relu()));

        // The transposed convolution's 2×2 windows do not overlap, so it is a linear layer that gives four pixels for
        // each, with its ReLU in the same kernel. Only the one-channel logits are then put in order.
        let ([_, channels, _, _], labels) = (hidden.dims(), upload(&column(|roi| roi.label), device));
        let bias_of = |bias: &Option<Param>| bias.as_ref().expect("it was made with a bias").tensor();
        let weight = self.enlarge.weight.tensor().permute([2, 3, 1, 0]).reshape([4 * channels, channels]);
        let bias = bias_of(&self.enlarge.bias).broadcast_to([4, channels]).flatten(0);
        let pixels = hidden.permute([0, 2, 3, 1]).linear_relu(weight, Some(bias));
        let pixels = pixels.reshape([padded, MASK_SIDE * MASK_SIDE, channels]);

        let weights = self.logits.weight.tensor().select_rows(labels.clone()).cast(pixels.dtype());
        let logits = pixels.matmul(weights.reshape([padded, channels, 1])).cast(DType::F32);
        let logits =
            logits.reshape([padded, POOLED, POOLED, 2, 2]).transpose(2, 3).reshape([padded, MASK_SIDE, MASK_SIDE]);
        (logits + bias_of(&self.logits.bias).select_rows(labels).reshape([padded, 1, 1])).narrow(0, 0, rois.len())
    }
}
