//! The inference pass.

use std::{iter, ops::ControlFlow, slice};

use ebbtide_autograd::{Tensor, no_grad};
use ebbtide_device::{DType, DeviceKind, Result};
use ebbtide_vision_data::{Dataset, Detection, Photo, Scorer, Scores};

use super::{
    MaskRcnn, OverflowWatch,
    mask_head::{CHUNK, MASK_SIDE},
    rpn,
    samples::PositiveRoi,
};
use crate::{Image, ops::boxes};

const MIN_PROPOSALS: usize = 1000;
pub(super) const NMS_IOU: f32 = 0.5;

/// Each object that is found needs a proposal of its own, and most objects take several.
pub(super) fn proposals_for(detections: usize) -> usize {
    (2 * detections).clamp(MIN_PROPOSALS, boxes::MAX_KEPT)
}

impl MaskRcnn {
    /// Each image's objects, the best first, in the image's own pixels. It records nothing on the tape.
    ///
    /// A model with a [tiling](Self::tiling) copies each image to the host, at 8 bits, to cut it into tiles.
    /// [`detect_photo`](Self::detect_photo) spares the device the whole photo.
    ///
    /// It is an error if a head's outputs are not finite, as after an overflow in `f16`.
    ///
    /// The dry device finds nothing, but takes the memory that the most detections would.
    pub fn detect(&self, images: &[Image]) -> Result<Vec<Vec<Detection>>> {
        if self.tiling().is_none() && !images.is_empty() {
            return self.detect_in_batch(images, self.options.most_detections);
        }
        images.iter().map(|image| self.detect_photo(&image.to_photo()?)).collect()
    }

    /// COCO's average precision on a data set. It detects in one photo at a time, so no photo's result depends on its
    /// neighbours' sizes, and calls `after_each` as it goes. With a tiling, all that the tiles give counts.
    pub fn score(&self, dataset: &dyn Dataset, mut after_each: impl FnMut()) -> Result<Scores> {
        let scores = self.score_with(dataset, |_, _, _| {
            after_each();
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(scores.expect("nothing stops it"))
    }

    /// Like [`score`](Self::score), but `after_each` gets each photo's index, pixels and detections. `None` if it breaks.
    #[doc(hidden)]
    pub fn score_with(
        &self,
        dataset: &dyn Dataset,
        mut after_each: impl FnMut(usize, Photo, Vec<Detection>) -> Result<ControlFlow<()>>,
    ) -> Result<Option<Scores>> {
        // The model has applied its cap already, to the photo or to each tile.
        let mut scorer = Scorer::new(dataset).most_detections(usize::MAX);
        for index in 0..dataset.len() {
            let photo = dataset.get(index)?.photo;
            let found = self.detect_photo(&photo)?;
            scorer.add(index, &found)?;
            if after_each(index, photo, found)?.is_break() {
                return Ok(None);
            }
        }
        Ok(Some(scorer.finish()))
    }

    /// Up to `most` objects in each of the photos, or of one photo's tiles.
    pub(super) fn detect_in_batch(&self, images: &[Image], most: usize) -> Result<Vec<Vec<Detection>>> {
        no_grad(|| self.detect_some(images, most))
    }

    fn detect_some(&self, images: &[Image], most: usize) -> Result<Vec<Vec<Detection>>> {
        let framing = self.framing(images);
        let (pyramid, sizes) = (self.pyramid(images, &framing, None), framing.sizes(&self.device));
        let mut overflow = OverflowWatch::new(self.options.dtype);
        let min_score = self.options.min_score;
        let heads = self.rpn.heads(&pyramid, &mut overflow);
        let proposals = rpn::propose(heads, &rpn::anchors(&pyramid.0, &framing), &sizes, proposals_for(most));
        let [probabilities, deltas] = self.box_head.classify(&pyramid, &proposals, &mut overflow);
        let found = boxes::detect(&proposals, &probabilities, &deltas, &sizes, min_score, NMS_IOU, most);
        // The host has time to spare until the read, and the device none after it.
        let (slots, weights) = (found.labels.count(), self.mask_head.prepare(pyramid.0[0].dtype()));
        let fields = [found.counts, found.labels, found.scores, found.boxes];
        let fields = Tensor::cat(fields.map(|field| field.cast(DType::F32).flatten(0)), 0);
        if self.device.kind() == DeviceKind::Dry {
            let rois = vec![PositiveRoi { row: 0, image: 0, object: 0, label: 0 }; slots.min(CHUNK)];
            let _for_later_chunks = (slots > CHUNK).then(|| pyramid.clone());
            let masks = self.mask_head.predict(pyramid, &[[0.0; 4]], &rois, &weights);
            overflow.watch(slice::from_ref(&masks));
            return fields.check().and(masks.sigmoid().check()).map(|()| vec![Vec::new(); images.len()]);
        }

        let fields = fields.to_vec::<f32>()?;
        let (counts, rest) = fields.split_at(images.len());
        let (labels, scores, boxes) = (&rest[..slots], &rest[slots..2 * slots], rest[2 * slots..].as_chunks().0);
        let rows = (0..slots).filter(|row| row % most < counts[row / most] as usize);
        let roi = |row| PositiveRoi { row, image: row / most, object: 0, label: labels[row] as usize };
        let rois = Vec::from_iter(rows.map(roi));

        let mut detections = vec![Vec::new(); images.len()];
        // The last chunk takes the pyramid itself, which so goes before that chunk's head runs.
        for (rois, pyramid) in rois.chunks(CHUNK).zip(iter::repeat_n(pyramid, rois.len().div_ceil(CHUNK))) {
            let logits = self.mask_head.predict(pyramid, boxes, rois, &weights);
            overflow.watch(slice::from_ref(&logits));
            let masks = logits.sigmoid().to_vec::<f32>()?;
            for (&PositiveRoi { row, image, label, .. }, mask) in rois.iter().zip(masks.chunks(MASK_SIDE * MASK_SIDE)) {
                let bbox = framing.to_original(image, boxes[row]);
                detections[image].push(Detection::new(
                    bbox,
                    label as u32,
                    scores[row],
                    mask.to_vec(),
                    images[image].size(),
                ));
            }
        }
        let photos = if self.tiling().is_some() { &images[..1] } else { images };
        overflow.check(photos).map(|()| detections)
    }
}
