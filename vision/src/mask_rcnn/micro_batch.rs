//! Training on a batch in parts, for a budget below what the whole needs.

use ebbtide_autograd::{Generator, Gradients, Tensor};
use ebbtide_device::Result;
use ebbtide_vision_data::Target;

use super::{Framing, Losses, MaskRcnn};
use crate::Batch;

impl MaskRcnn {
    /// The losses on a batch, off the tape, and the gradients of their sum. It runs forward and backward on at most
    /// `micro_batch` images at a time, so the activations' memory follows that number.
    ///
    /// Every part is padded to the whole batch's size. The four box and class losses keep the whole batch's
    /// normalisers, as long as each image fills its quota of samples, which all but tiny ones do. The mask loss cannot:
    /// the batch's count of mask RoIs is not known until the last part has run. It is the mean of the parts' own
    /// means, weighted by their numbers of images with objects.
    ///
    /// It does not scale the loss. In `f16`, use [`losses`](Self::losses) with a [`LossScale`](ebbtide_nn::LossScale).
    #[track_caller]
    pub fn gradients(
        &self,
        batch: &Batch,
        micro_batch: usize,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        let (losses, last, earlier) = self.until_last_backward(batch, micro_batch, [1.0; 2], generator)?;
        Ok((losses, last.backward_onto(earlier)?))
    }

    /// All of `gradients` but the last backward pass, with the losses times `weight`. It gives them, the last part's
    /// total, and the other parts' gradients. Those two are also times `loss_scale`.
    #[doc(hidden)]
    #[track_caller]
    pub fn until_last_backward(
        &self,
        batch: &Batch,
        micro_batch: usize,
        [weight, loss_scale]: [f32; 2],
        generator: &mut Generator,
    ) -> Result<(Losses, Tensor, Gradients)> {
        assert!(micro_batch > 0, "a micro-batch has at least one image");
        self.check(batch)?;
        let padded = Framing::new(&batch.images, self.options.resize).padded;
        let with_objects = |targets: &[Target]| targets.iter().filter(|target| !target.boxes.is_empty()).count();
        let (mut sum, mut last, mut gradients) = (None::<Losses>, None::<Tensor>, Gradients::default());
        for (images, targets) in batch.images.chunks(micro_batch).zip(batch.targets.chunks(micro_batch)) {
            if let Some(total) = last.take() {
                gradients = total.backward_onto(gradients)?;
            }
            let mut framing = Framing::new(images, self.options.resize);
            framing.padded = padded;
            let share = images.len() as f32 / batch.images.len() as f32;
            let mask_share = with_objects(targets) as f32 / with_objects(&batch.targets).max(1) as f32;
            let seeds = [generator.next_u64(), generator.next_u64()];
            let part = self.losses_of_part(images, targets, &framing, seeds, None, share)?;
            let part = part.scaled(share * weight, mask_share * weight);
            last = Some(part.total() * loss_scale);
            sum = Some(sum.into_iter().fold(part.detached(), Losses::plus));
        }
        let (sum, last) = sum.zip(last).expect("a batch has an image");
        Ok((sum, last, gradients))
    }
}

impl Losses {
    fn scaled(self, share: f32, mask_share: f32) -> Self {
        Self {
            objectness: self.objectness * share,
            rpn_box: self.rpn_box * share,
            class: self.class * share,
            roi_box: self.roi_box * share,
            mask: self.mask * mask_share,
            mask_rois: self.mask_rois,
        }
    }

    fn detached(self) -> Self {
        let [objectness, rpn_box, class, roi_box, mask] =
            [self.objectness, self.rpn_box, self.class, self.roi_box, self.mask].map(Tensor::detach);
        Self { objectness, rpn_box, class, roi_box, mask, mask_rois: self.mask_rois }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            objectness: self.objectness + other.objectness,
            rpn_box: self.rpn_box + other.rpn_box,
            class: self.class + other.class,
            roi_box: self.roi_box + other.roi_box,
            mask: self.mask + other.mask,
            mask_rois: self.mask_rois + other.mask_rois,
        }
    }
}
