//! Draws a mask in each RoI. Only the channel of the RoI's own class is ever read, so only that one is computed.

use std::iter;

use ebbtide_autograd::Tensor;
use ebbtide_device::DType;
use ebbtide_nn::{Conv2d, ConvTranspose2d, Init, Module};

use super::{
    MaskRcnnOptions, Pyramid,
    pyramid::{Features, Rois},
    samples::PositiveRoi,
    upload,
};
use crate::{
    conv_unit::{ConvUnit, Shift, convolve_all},
    init::WeightInit,
    ops::{
        features::{PackedMasks, mask_logits, mask_targets},
        weights::{Weight, Weights, weight_and_bias},
    },
};

pub(super) const POOLED: usize = 14;
pub(super) const MASK_SIDE: usize = 2 * POOLED;
/// The most RoIs at once, so that a crowded batch does not set the checkpointed peak.
pub(super) const CHUNK: usize = 512;
/// A chunk is padded to a multiple of a *bucket*, so that few sizes need convolution plans. The more RoIs there are in all,
/// the more their count varies from step to step, and the less the padding matters. So the bucket grows with them.
const MIN_BUCKET: usize = 32;
const MAX_BUCKET: usize = 128;
/// A bucket past the least is at most this share of all the RoIs.
const PADDING_DIVISOR: usize = 16;

#[derive(Module)]
pub(super) struct MaskHead {
    #[module(name = "roi_heads.mask_head")]
    convs: [ConvUnit; 4],
    #[module(name = "roi_heads.mask_predictor.conv5_mask")]
    enlarge: ConvTranspose2d,
    #[module(name = "roi_heads.mask_predictor.mask_fcn_logits")]
    logits: Conv2d,
}

/// At most [`CHUNK`] RoIs, padded to a bucket.
pub(super) struct MaskChunk<'a> {
    rois: &'a [PositiveRoi],
    boxes: Tensor,
    features: Features,
}

impl<'a> MaskChunk<'a> {
    /// `boxes` has a row for each RoI, and then the padding.
    fn new(pyramid: &Pyramid, boxes: Tensor, rois: &'a [PositiveRoi], at_once: bool) -> Self {
        let images = column(rois, boxes.shape()[0], |roi| roi.image);
        let features = pyramid.features(Rois { boxes: boxes.clone(), images, size: POOLED }, at_once);
        Self { rois, boxes, features }
    }

    /// The RoIs' rows index `boxes [R, 4]`. Without any RoI there is still a chunk, so that the head's weights get a zero
    /// gradient and decay as they should.
    pub fn all(pyramid: &Pyramid, boxes: &Tensor, all: &'a [PositiveRoi], at_once: bool) -> Vec<Self> {
        let chunk = |rois: &'a [PositiveRoi]| {
            let rows = column(rois, padded(rois.len(), all.len()), |roi| roi.row);
            Self::new(pyramid, boxes.clone().select_rows(upload(&rows, boxes.device())), rois, at_once)
        };
        all.chunks(CHUNK).chain(all.is_empty().then_some(all)).map(chunk).collect()
    }
}

/// The size of a chunk of `count` RoIs out of `all`.
fn padded(count: usize, all: usize) -> usize {
    count.max(1).next_multiple_of(1 << (all / PADDING_DIVISOR).clamp(MIN_BUCKET, MAX_BUCKET).ilog2())
}

/// One field of each RoI, and then -1 up to this length.
fn column(rois: &[PositiveRoi], length: usize, of: fn(&PositiveRoi) -> usize) -> Vec<i32> {
    rois.iter().map(|roi| of(roi) as i32).chain(iter::repeat(-1)).take(length).collect()
}

impl MaskHead {
    pub fn new(channels: usize, classes: usize, shift: Shift, init: &mut Init) -> Self {
        let convs = [(); 4].map(|()| ConvUnit::new([channels, channels, 3], WeightInit::FanOut, shift, init));
        let mut enlarge = ConvTranspose2d::new(channels, channels, 2, init).stride(2);
        enlarge.weight = WeightInit::FanOut.weight([channels, channels, 2, 2], init);
        let mut logits = Conv2d::new(channels, classes, 1, init);
        logits.weight = WeightInit::FanOut.weight([classes, channels, 1, 1], init);
        Self { convs, enlarge, logits }
    }

    /// The loss, summed over the pixels of the chunks' RoIs. Each image has `slots` masks.
    pub fn loss_sum(
        &self,
        chunks: Vec<MaskChunk<'_>>,
        (masks, slots): (&PackedMasks, usize),
        options: &MaskRcnnOptions,
    ) -> Tensor {
        let weights = self.weights(options.dtype);
        let casts = weights.cast();
        let chunk_loss = |chunk: MaskChunk<'_>| {
            let objects: Vec<_> = chunk.rois.iter().map(|roi| (roi.image * slots + roi.object) as i32).collect();
            let boxes = chunk.boxes.clone().narrow(0, 0, objects.len());
            let targets = mask_targets(masks, &boxes, &upload(&objects, boxes.device()), MASK_SIDE);
            options
                .region(|| self.forward(chunk, &weights.attach(casts.clone())).bce_with_logits_each(targets).sum_all())
        };
        chunks.into_iter().map(chunk_loss).reduce(|a, b| a + b).expect("there is a chunk")
    }

    /// What [`predict`](Self::predict) needs of the weights.
    pub fn prepare(&self, dtype: DType) -> Vec<Tensor> {
        self.weights(dtype).prepare()
    }

    /// Logits `f32 [rois, 28, 28]`, for at most [`CHUNK`] RoIs, whose rows index `boxes`.
    pub fn predict(&self, pyramid: Pyramid, boxes: &[[f32; 4]], rois: &[PositiveRoi], weights: &[Tensor]) -> Tensor {
        let mut own = Vec::from_iter(rois.iter().map(|roi| boxes[roi.row]));
        own.resize(padded(rois.len(), rois.len()), [0.0; 4]);
        let boxes = Tensor::from_slice(own.as_flattened(), [own.len(), 4], pyramid.0[0].device());
        let chunk = MaskChunk::new(&pyramid, boxes, rois, true);
        drop(pyramid);
        self.forward(chunk, weights)
    }

    /// The weight and the bias of each layer that has a ReLU.
    fn weights(&self, dtype: DType) -> Weights {
        // The transposed convolution's 2×2 windows do not overlap, so it is a 1×1 convolution that gives four pixels for
        // each. Only the one-channel logits are then put in order.
        let [weight, bias] = weight_and_bias(&self.enlarge.weight, &self.enlarge.bias);
        let channels = bias.count();
        let weight = weight.permute([2, 3, 1, 0]).reshape([4 * channels, channels, 1, 1]);
        let enlarge = [weight, bias.broadcast_to([4, channels]).flatten(0)].map(Weight::from);
        Weights::new(self.convs.iter().flat_map(ConvUnit::weights).chain(enlarge), dtype)
    }

    fn forward(&self, MaskChunk { rois, features, .. }: MaskChunk<'_>, weights: &[Tensor]) -> Tensor {
        let map = convolve_all(features.take(), weights);
        let [weight, bias] = weight_and_bias(&self.logits.weight, &self.logits.bias);
        let labels = upload(&column(rois, map.shape()[0], |roi| roi.label), map.device());
        mask_logits(map, weight, bias, &labels).narrow(0, 0, rois.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_crowded_batch_has_few_sizes_of_chunk_and_little_padding() {
        let last_chunk = |all: usize| (all - 1) % CHUNK + 1;
        let sizes = BTreeSet::from_iter((3000..5000).map(|all| padded(last_chunk(all), all)));
        assert_eq!(Vec::from_iter(sizes), [128, 256, 384, 512]);
        for all in 1..5000 {
            let padding = padded(last_chunk(all), all) - last_chunk(all);
            assert!(padding < MIN_BUCKET.max(all / PADDING_DIVISOR), "{all} RoIs are padded by {padding}");
        }
    }
}
