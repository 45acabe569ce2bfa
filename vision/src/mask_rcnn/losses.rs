//! The training pass.

use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{Result, scope};

use super::{
    GivenSamples, MaskRcnn, SampledBatch, Share, box_head,
    framing::object_slots,
    mask_head::{self, MASK_SIDE, MaskChunk},
};
use crate::Batch;

/// Mask R-CNN's five losses, each an `f32` scalar on the tape.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Losses {
    /// Whether anchors hold an object.
    pub objectness: Tensor,
    /// The boxes that anchors propose.
    pub rpn_box: Tensor,
    /// The classes of RoIs.
    pub class: Tensor,
    /// The refined boxes of RoIs.
    pub roi_box: Tensor,
    /// The masks.
    pub mask: Tensor,
    /// How many RoIs the mask head trained on. Its memory and time follow this.
    pub mask_rois: usize,
}

impl Losses {
    /// Each loss with its field's name.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let Self { objectness, rpn_box, class, roi_box, mask, .. } = self;
        [("objectness", objectness), ("rpn_box", rpn_box), ("class", class), ("roi_box", roi_box), ("mask", mask)]
            .into_iter()
    }

    /// Their sum, to call `backward` on.
    pub fn total(&self) -> Tensor {
        self.named().map(|(_, loss)| loss.clone()).reduce(|a, b| a + b).expect("there are five")
    }
}

impl MaskRcnn {
    /// The losses on a batch, with anchors and RoIs sampled by `generator`. It waits for the device once.
    ///
    /// A target that does not fit its image or the classes is an error that names the image, before any kernel runs.
    pub fn losses(&self, batch: &Batch, generator: &mut Generator) -> Result<Losses> {
        self.losses_on(batch, [generator.next_u64(), generator.next_u64()], None)
    }

    #[doc(hidden)]
    pub fn losses_on_samples(&self, batch: &Batch, samples: &GivenSamples) -> Result<Losses> {
        self.losses_on(batch, [0; 2], Some(samples))
    }

    fn losses_on(&self, batch: &Batch, seeds: [u64; 2], given: Option<&GivenSamples>) -> Result<Losses> {
        let mut sampled = self.sample_with(batch, Share::WHOLE, usize::MAX, seeds, given)?;
        Ok(sampled.next_losses(sampled.counts()))
    }
}

impl SampledBatch<'_> {
    /// The anchors, the RoIs and the mask RoIs that were sampled. Those of all ranks together normalise the losses.
    pub fn counts(&self) -> [usize; 3] {
        self.samples.counts()
    }

    /// Takes the last of the parts that are left, and gives its terms of the losses.
    pub(super) fn next_losses(&mut self, counts: [usize; 3]) -> Losses {
        let (model @ MaskRcnn { options, device, .. }, part) = (self.model, self.parts.pop().expect("a part is left"));
        let (targets, casts) = (&self.batch.targets[part.clone()], self.casts.as_ref());
        let (pyramid, masks) = self.ready.take().unwrap_or_else(|| {
            let framing = self.framing.of(&part);
            let pyramid = model.pyramid(&self.batch.images[part.clone()], &framing, casts);
            (pyramid, scope("proposals", || framing.masks(targets, device)))
        });
        let (drawn, positives) = (self.drawn.of(&part), self.samples.positives_of(&part));
        // Ranks average their gradients, and do not add them.
        let [anchors, rois, mask_rois] = counts.map(|count| count.max(1) as f32 / self.ranks as f32);

        // Where the features are smaller than the pyramid, all are pooled first, and it goes before the heads grow.
        let pixels = drawn.rois.labels.count() * box_head::POOLED.pow(2) + positives.len() * mask_head::POOLED.pow(2);
        let at_once = pyramid.outweighs(pixels);
        let patches = scope("rpn", || model.rpn.patches(&pyramid, &drawn.anchors.indices));
        let boxes = drawn.rois.boxes.clone().reshape([part.len() * options.rois_per_image, 4]);
        let mask_chunks = scope("mask_head", || MaskChunk::all(&pyramid, &boxes, &positives, at_once));
        let box_chunks = scope("box_head", || model.box_head.features(&pyramid, &drawn.rois.boxes, at_once));
        drop(pyramid);

        // The box head goes first: its long kernels let the host get ahead of the device again.
        let [class, roi_box] =
            scope("box_head", || model.box_head.losses(box_chunks, &drawn.rois, rois, options, casts));
        let [objectness, rpn_box] = scope("rpn", || model.rpn.losses(patches, &drawn.anchors, anchors));
        let mask = scope("mask_head", || {
            let sum = model.mask_head.loss_sum(mask_chunks, (&masks, object_slots(targets)), options);
            sum * (mask_rois * (MASK_SIDE * MASK_SIDE) as f32).recip()
        });
        Losses { objectness, rpn_box, class, roi_box, mask, mask_rois: positives.len() }
    }
}
