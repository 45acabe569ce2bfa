//! Training on a batch in parts, for a budget below what the whole needs.

use ebbtide_autograd::{Generator, Gradients, Tensor};
use ebbtide_data::Target;
use ebbtide_device::Result;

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
    #[track_caller]
    pub fn gradients(
        &self,
        batch: &Batch,
        micro_batch: usize,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        assert!(micro_batch > 0, "a micro-batch has at least one image");
        self.check(batch)?;
        let padded = Framing::new(&batch.images, self.options.resize).padded;
        let with_objects = |targets: &[Target]| targets.iter().filter(|target| !target.boxes.is_empty()).count();
        let (mut sum, mut gradients) = (None::<Losses>, Gradients::default());
        for (images, targets) in batch.images.chunks(micro_batch).zip(batch.targets.chunks(micro_batch)) {
            let mut framing = Framing::new(images, self.options.resize);
            framing.padded = padded;
            let share = images.len() as f32 / batch.images.len() as f32;
            let mask_share = with_objects(targets) as f32 / with_objects(&batch.targets).max(1) as f32;
            let seeds = [generator.next_u64(), generator.next_u64()];
            let part = self.losses_of_part(images, targets, &framing, seeds, None, share)?;
            let part = part.map(|index, loss| loss * if index == Losses::MASK { mask_share } else { share });
            gradients = part.total().backward_onto(gradients)?;

            let mut part = part.map(|_, loss| loss.detach());
            if let Some(sum) = sum {
                let earlier: Vec<Tensor> = sum.named().map(|(_, loss)| loss.clone()).collect();
                part = part.map(|index, loss| loss + earlier[index].clone());
                part.mask_rois += sum.mask_rois;
            }
            sum = Some(part);
        }
        Ok((sum.expect("a batch has an image"), gradients))
    }
}

impl Losses {
    const MASK: usize = 4;

    /// Changes each loss, with its place in `named`.
    fn map(self, change: impl Fn(usize, Tensor) -> Tensor) -> Self {
        Self {
            objectness: change(0, self.objectness),
            rpn_box: change(1, self.rpn_box),
            class: change(2, self.class),
            roi_box: change(3, self.roi_box),
            mask: change(Self::MASK, self.mask),
            mask_rois: self.mask_rois,
        }
    }
}
