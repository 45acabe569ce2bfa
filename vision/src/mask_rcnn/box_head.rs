//! Classifies RoIs and refines their boxes. RoIs are independent, so it runs in chunks of bounded size.

use std::ops::Range;

use ebbtide_autograd::Tensor;
use ebbtide_device::DType;
use ebbtide_nn::{Epilogue, Init, Linear, Module};

use super::{
    MaskRcnnOptions, OverflowWatch, Pyramid, box_loss_sum,
    samples::{PositiveRoi, pick, within},
};
use crate::{
    casts::Casts,
    ops::boxes::{Proposals, RoiSamples},
};

const POOLED: usize = 7;
/// Enough rows to fill a large GPU, and at 256 channels 110 MiB of pooled features in bf16.
const CHUNK: usize = 4608;

#[derive(Module)]
pub(super) struct BoxHead {
    #[module(name = "roi_heads.box_head.fc6")]
    fc6: Linear,
    #[module(name = "roi_heads.box_head.fc7")]
    fc7: Linear,
    #[module(name = "roi_heads.box_predictor.cls_score")]
    cls_score: Linear,
    #[module(name = "roi_heads.box_predictor.bbox_pred")]
    bbox_pred: Linear,
}

/// What the chunks of one forward pass share.
struct ChunkedForward<'a> {
    head: &'a BoxHead,
    pyramid: &'a Pyramid,
    boxes: Tensor,
    per_image: usize,
    /// fc6's weight with its columns in the order of channels-last features, which spares transposing those.
    fc6_weight: Tensor,
}

impl BoxHead {
    pub fn new(channels: usize, classes: usize, init: &mut Init) -> Self {
        let width = 4 * channels;
        Self {
            fc6: Linear::new(channels * POOLED * POOLED, width, init),
            fc7: Linear::new(width, width, init),
            cls_score: Linear::new(width, classes, init),
            bbox_pred: Linear::new(width, 4 * classes, init),
        }
    }

    /// The class loss and the box loss, summed over the RoIs.
    pub fn loss_sums(
        &self,
        pyramid: &Pyramid,
        rois: &RoiSamples,
        positives: &[PositiveRoi],
        options: &MaskRcnnOptions,
        casts: Option<&Casts>,
    ) -> [Tensor; 2] {
        let (forward, classes) = (self.chunked(pyramid, &rois.boxes, casts), options.classes_with_background);
        let (labels, targets) = (rois.labels.clone().flatten(0), rois.targets.clone().reshape(forward.boxes.shape()));
        let chunk_losses = |rows: Range<usize>| {
            let [logits, deltas] = forward.predict(rows.clone());
            let class_loss = logits.cross_entropy_each(labels.clone().narrow(0, rows.start, rows.len())).sum_all();
            let positives = within(positives, &rows, |roi| roi.row);
            let of_true_class = positives.iter().map(|roi| (roi.row - rows.start) * classes + roi.label);
            let deltas = pick(deltas.reshape([rows.len() * classes, 4]), of_true_class);
            [class_loss, box_loss_sum(deltas, pick(targets.clone(), positives.iter().map(|roi| roi.row)))]
        };
        let sums = forward.chunks().map(|rows| options.region(|| chunk_losses(rows)));
        sums.reduce(|[a, b], [c, d]| [a + c, b + d]).expect("a batch has an image")
    }

    /// For proposals `[N, P, 4]`: class probabilities `f32 [N, P, K]` and deltas `[N, P, 4K]`.
    pub fn classify(&self, pyramid: &Pyramid, proposals: &Proposals, overflow: &mut OverflowWatch) -> [Tensor; 2] {
        let ([images, per_image, _], forward) = (proposals.boxes.dims(), self.chunked(pyramid, &proposals.boxes, None));
        let (logits, deltas): (Vec<_>, Vec<_>) = forward.chunks().map(|rows| forward.predict(rows).into()).unzip();
        logits.iter().chain(&deltas).for_each(|outputs| overflow.watch(outputs));
        [Tensor::cat(logits, 0).cast(DType::F32).softmax(1), Tensor::cat(deltas, 0)].map(|rows| {
            let [_, width] = rows.dims();
            rows.reshape([images, per_image, width])
        })
    }

    fn chunked<'a>(&'a self, pyramid: &'a Pyramid, boxes: &Tensor, casts: Option<&Casts>) -> ChunkedForward<'a> {
        let ([images, per_image, _], weight) = (boxes.dims(), self.fc6.weight.tensor());
        let [width, inputs] = weight.dims();
        let shape = [width, inputs / (POOLED * POOLED), POOLED, POOLED];
        let unscaled = || (Tensor::ones([width], DType::F32, boxes.device()), None);
        let filters = match casts {
            Some(casts) => casts.get(&self.fc6.weight, shape, pyramid.0[0].dtype(), unscaled).0,
            None => weight.reshape(shape),
        };
        let fc6_weight = filters.permute([0, 2, 3, 1]).flatten(1);
        ChunkedForward {
            head: self,
            pyramid,
            boxes: boxes.clone().reshape([images * per_image, 4]),
            per_image,
            fc6_weight,
        }
    }
}

impl ChunkedForward<'_> {
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.boxes.shape()[0];
        (0..rows).step_by(CHUNK).map(move |start| start..rows.min(start + CHUNK))
    }

    /// Logits `[R, K]` and deltas `[R, 4K]`.
    fn predict(&self, rows: Range<usize>) -> [Tensor; 2] {
        let BoxHead { fc6, fc7, cls_score, bbox_pred } = self.head;
        let images: Vec<_> = rows.clone().map(|row| (row / self.per_image) as i32).collect();
        let pooled = self.pyramid.pool(&self.boxes.clone().narrow(0, rows.start, rows.len()), &images, POOLED);
        let features = pooled.permute([0, 2, 3, 1]).flatten(1);
        let hidden = features.linear_relu(self.fc6_weight.clone(), fc6.bias.as_ref().map(|bias| bias.tensor()));
        let hidden = fc7.forward_with(hidden, Epilogue::new().relu());
        [cls_score.forward(hidden.clone()), bbox_pred.forward(hidden)]
    }
}
