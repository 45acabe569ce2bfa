//! Classifies RoIs and refines their boxes. RoIs are independent, so it runs in chunks of bounded size.

use std::{ops::Range, slice};

use ebbtide_autograd::Tensor;
use ebbtide_device::DType;
use ebbtide_nn::{Epilogue, Init, Linear, Module};

use super::{
    MaskRcnnOptions, OverflowWatch, Pyramid, Variant,
    pyramid::{Features, Rois},
    samples::join,
};
use crate::{
    casts::Casts,
    conv_unit::{ConvUnit, convolve_all},
    init::WeightInit,
    ops::{
        boxes::{Proposals, RoiSamples, roi_losses},
        weights::{Weight, Weights, weight_and_bias},
    },
};

pub(super) const POOLED: usize = 7;
/// Enough rows to fill a large GPU, and at 256 channels 110 MiB of pooled features in bf16.
const CHUNK: usize = 4608;
/// Each convolution saves a map as large as the features. This many RoIs have the pixels of a chunk of the mask head.
const CONVOLVED_CHUNK: usize = 2048;

#[derive(Module)]
pub(super) struct BoxHead {
    #[module(name = "roi_heads.box_head")]
    hidden: Hidden,
    #[module(name = "roi_heads.box_predictor.cls_score")]
    cls_score: Linear,
    #[module(name = "roi_heads.box_predictor.bbox_pred")]
    bbox_pred: Linear,
}

/// The layers before the predictors.
#[derive(Module)]
enum Hidden {
    Linear {
        fc6: Linear,
        fc7: Linear,
    },
    /// In torchvision's sequence, place 4 flattens.
    Convolved {
        #[module(flatten)]
        convs: Vec<ConvUnit>,
        #[module(name = "5")]
        fc: Linear,
    },
}

impl Hidden {
    /// The convolutions, the linear layer that reads their map, and the one after it.
    fn layers(&self) -> (&[ConvUnit], &Linear, Option<&Linear>) {
        match self {
            Self::Linear { fc6, fc7 } => (&[], fc6, Some(fc7)),
            Self::Convolved { convs, fc } => (convs, fc, None),
        }
    }
}

/// What the chunks of one forward pass share.
struct ChunkedForward<'a> {
    head: &'a BoxHead,
    weights: Weights,
    casts: Vec<Tensor>,
    /// Whether the layers after the first linear one must run as layers, since one has an adapter.
    is_adapted: bool,
}

impl BoxHead {
    pub fn new(channels: usize, classes: usize, variant: Variant, init: &mut Init) -> Self {
        let (inputs, width) = (channels * POOLED * POOLED, 4 * channels);
        let hidden = match variant {
            Variant::V1 => {
                Hidden::Linear { fc6: Linear::new(inputs, width, init), fc7: Linear::new(width, width, init) }
            }
            Variant::V2 => {
                let conv = |_| ConvUnit::new([channels, channels, 3], WeightInit::FanOut, variant.shift(), init);
                Hidden::Convolved { convs: (0..4).map(conv).collect(), fc: Linear::new(inputs, width, init) }
            }
        };
        Self { hidden, cls_score: Linear::new(width, classes, init), bbox_pred: Linear::new(width, 4 * classes, init) }
    }

    /// The features of boxes `[N, P, 4]`, in chunks. Those that are pooled at once for linear layers are one.
    pub fn features(&self, pyramid: &Pyramid, boxes: &Tensor, at_once: bool) -> Vec<(Range<usize>, Features)> {
        let [images, per_image, _] = boxes.dims();
        let (count, boxes) = (images * per_image, boxes.clone().reshape([images * per_image, 4]));
        let chunk = match self.hidden {
            Hidden::Convolved { .. } => CONVOLVED_CHUNK,
            Hidden::Linear { .. } if at_once => count,
            Hidden::Linear { .. } => CHUNK,
        };
        let features = |rows: Range<usize>| {
            let images = rows.clone().map(|row| (row / per_image) as i32).collect();
            let rois = Rois { boxes: boxes.clone().narrow(0, rows.start, rows.len()), images, size: POOLED };
            (rows, pyramid.features(rois, at_once))
        };
        (0..count).step_by(chunk).map(|start| features(start..count.min(start + chunk))).collect()
    }

    /// The class loss and the box loss, summed over the RoIs and divided by `divisor`.
    pub fn losses(
        &self,
        chunks: Vec<(Range<usize>, Features)>,
        rois: &RoiSamples,
        divisor: f32,
        options: &MaskRcnnOptions,
        casts: Option<&Casts>,
    ) -> [Tensor; 2] {
        let forward = self.chunked(options.dtype, casts);
        let (labels, targets) =
            (rois.labels.clone().flatten(0), rois.targets.clone().reshape([rois.labels.count(), 4]));
        let chunk_losses = |rows: Range<usize>, features| {
            let [labels, targets] = [&labels, &targets].map(|all| all.clone().narrow(0, rows.start, rows.len()));
            roi_losses(forward.predict(features), &labels, &targets, options.classes_with_background, divisor)
        };
        let sums = chunks.into_iter().map(|(rows, features)| options.region(|| chunk_losses(rows, features)));
        sums.reduce(|[a, b], [c, d]| [a + c, b + d]).expect("a batch has an image")
    }

    /// For proposals `[N, P, 4]`: class probabilities `f32 [N, P, K]` and deltas `[N, P, 4K]`.
    pub fn classify(&self, pyramid: &Pyramid, proposals: &Proposals, overflow: &mut OverflowWatch) -> [Tensor; 2] {
        let ([images, per_image, _], classes) = (proposals.boxes.dims(), self.cls_score.weight.tensor().shape()[0]);
        let (forward, chunks) =
            (self.chunked(pyramid.0[0].dtype(), None), self.features(pyramid, &proposals.boxes, false));
        let outputs = join(chunks.into_iter().map(|(_, features)| forward.predict(features)).collect());
        overflow.watch(slice::from_ref(&outputs));
        let probabilities = outputs.clone().narrow(1, 4 * classes, classes).cast(DType::F32).softmax(1);
        [probabilities, outputs.narrow(1, 0, 4 * classes)].map(|rows| {
            let [_, width] = rows.dims();
            rows.reshape([images, per_image, width])
        })
    }

    fn chunked(&self, dtype: DType, casts: Option<&Casts>) -> ChunkedForward<'_> {
        let ((convs, first, second), predictors) = (self.hidden.layers(), [&self.bbox_pred, &self.cls_score]);
        let is_adapted = second.iter().chain(&predictors).any(|layer| layer.parameters().len() > 2);
        let tensors = |layer: &Linear| weight_and_bias(&layer.weight, &layer.bias);
        let ([matrix, bias], [deltas, logits]) = (tensors(first), predictors.map(tensors));
        let mut list = Vec::from_iter(convs.iter().flat_map(ConvUnit::weights));
        // As filters, its columns come to lie as channels-last features do, which spares transposing those.
        let [width, inputs] = matrix.dims();
        list.extend([matrix.reshape([width, inputs / (POOLED * POOLED), POOLED, POOLED]), bias].map(Weight::from));
        if !is_adapted {
            // Both predictors as one product, padded since tensor cores want a multiple of 8.
            let outputs = (5 * logits[1].count()).next_multiple_of(8);
            list.extend(second.into_iter().flat_map(tensors).map(Weight::from));
            list.extend(
                deltas.into_iter().zip(logits).map(|(deltas, logits)| Weight::stacked(vec![deltas, logits], outputs)),
            );
        }
        let weights = Weights::new(list, dtype);
        ChunkedForward { head: self, casts: Casts::of(casts, &first.weight, &weights), weights, is_adapted }
    }
}

impl ChunkedForward<'_> {
    /// For each RoI: four deltas for each class, the classes' logits, and any padding.
    fn predict(&self, features: Features) -> Tensor {
        let mut weights = self.weights.attach(self.casts.clone()).into_iter();
        let (convs, _, second) = self.head.hidden.layers();
        let maps = convolve_all(features.take(), &Vec::from_iter(weights.by_ref().take(2 * convs.len())));
        let mut next = || weights.next().expect("each layer has a weight and a bias");
        let as_rows = |maps: Tensor| maps.permute([0, 2, 3, 1]).flatten(1);
        let hidden = as_rows(maps).linear_relu(as_rows(next()), Some(next()));
        if self.is_adapted {
            let BoxHead { cls_score, bbox_pred, .. } = self.head;
            let hidden = second.iter().fold(hidden, |x, layer| layer.forward_with(x, Epilogue::new().relu()));
            return Tensor::cat([bbox_pred.forward(hidden.clone()), cls_score.forward(hidden)], 1);
        }
        let hidden = if second.is_some() { hidden.linear_relu(next(), Some(next())) } else { hidden };
        hidden.linear(next(), Some(next()))
    }
}
