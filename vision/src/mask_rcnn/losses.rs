//! The training pass.

use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{Error, Result, scope};
use ebbtide_vision_data::Target;

use super::{Framing, GivenSamples, MaskRcnn, OverflowWatch, framing::object_slots, rpn, samples::Samples};
use crate::{
    Batch, Image,
    ops::boxes::{sample_anchors, sample_rois},
};

const PROPOSALS: usize = 2000;
const ANCHORS_PER_IMAGE: usize = 256;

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
        self.check(batch)?;
        let framing = Framing::new(&batch.images, self.options.resize);
        self.losses_of_part(&batch.images, &batch.targets, &framing, seeds, given, 1.0)
    }

    /// `share` is the part of the batch that these images are.
    pub(super) fn losses_of_part(
        &self,
        images: &[Image],
        targets: &[Target],
        framing: &Framing,
        seeds: [u64; 2],
        given: Option<&GivenSamples>,
        share: f32,
    ) -> Result<Losses> {
        let Self { options, device, .. } = self;
        let pyramid = self.pyramid(images, framing);
        let (anchors, rois, masks) = scope("proposals", || {
            let (objects, anchors) = (framing.objects(targets, device), rpn::anchors(&pyramid, framing));
            let proposals = match given {
                Some(given) => given.proposals(options.rois_per_image, device),
                None => self.rpn.propose(
                    &pyramid,
                    &anchors,
                    &framing.sizes(device),
                    PROPOSALS,
                    &mut OverflowWatch::default(),
                ),
            };
            let indices = given.map(|given| given.anchor_indices(ANCHORS_PER_IMAGE, device));
            let (rois, max_positive) = (options.rois_per_image, options.max_mask_rois_per_image());
            (
                sample_anchors(
                    &anchors,
                    &objects,
                    ANCHORS_PER_IMAGE,
                    ANCHORS_PER_IMAGE / 2,
                    seeds[0],
                    indices.as_ref(),
                ),
                sample_rois(&proposals, &objects, rois, max_positive, seeds[1], given.is_some()),
                framing.masks(targets, device),
            )
        });
        let samples = Samples::read(&anchors, &rois, options, share)?;

        // The box head goes first: its long kernels let the host get ahead of the device again.
        let [class, roi_box] = scope("box_head", || self.box_head.losses(&pyramid, &rois, &samples, options));
        let [objectness, rpn_box] = scope("rpn", || self.rpn.losses(&pyramid, &anchors, &samples.anchors));
        let boxes = rois.boxes.reshape([images.len() * options.rois_per_image, 4]);
        let masks = (&masks, object_slots(targets));
        let mask = scope("mask_head", || self.mask_head.loss(&pyramid, &boxes, &samples.positives, masks, options));
        Ok(Losses { objectness, rpn_box, class, roi_box, mask, mask_rois: samples.positives.len() })
    }

    pub(super) fn check(&self, Batch { images, targets }: &Batch) -> Result<()> {
        if images.is_empty() || images.len() != targets.len() {
            let (images, targets) = (images.len(), targets.len());
            return Err(Error::invalid(format!(
                "a batch needs at least one image, and one target for each: got {images} images and {targets} targets"
            )));
        }
        for (image, target) in images.iter().zip(targets) {
            target.check(image.name(), image.size(), self.options.classes_with_background)?;
        }
        Ok(())
    }
}
