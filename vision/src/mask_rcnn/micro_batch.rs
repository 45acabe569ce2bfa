//! Training on a batch in parts, for a budget below what the whole needs.

use ebbtide_autograd::{Generator, Gradients, Tensor};
use ebbtide_device::Result;

use super::{Losses, MaskRcnn, SampledBatch, Share};
use crate::Batch;

impl MaskRcnn {
    /// The losses on a batch, off the tape, and the gradients of their sum. It runs forward and backward on at most
    /// `micro_batch` images at a time, so the activations' memory follows that number.
    ///
    /// The padding, the samples and the losses' normalisers are the whole batch's, so the result is that of
    /// [`losses`](Self::losses) within rounding. For that, all parts but one run forward twice: first to be sampled.
    ///
    /// It does not scale the loss. In `f16`, use [`losses`](Self::losses) with a [`LossScale`](ebbtide_nn::LossScale).
    #[track_caller]
    pub fn gradients(
        &self,
        batch: &Batch,
        micro_batch: usize,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        let sampled = self.sample(batch, Share::WHOLE, micro_batch, generator)?;
        let counts = sampled.counts();
        let (losses, last, earlier) = sampled.until_last_backward(counts, 1.0)?;
        Ok((losses, last.backward_onto(earlier)?))
    }

    /// The start of `gradients`. Ranks stop here to add up their counts of samples.
    #[doc(hidden)]
    #[track_caller]
    pub fn sample<'a>(
        &'a self,
        batch: &'a Batch,
        share: Share,
        micro_batch: usize,
        generator: &mut Generator,
    ) -> Result<SampledBatch<'a>> {
        assert!(micro_batch > 0, "a micro-batch has at least one image");
        self.sample_with(batch, share, micro_batch, [generator.next_u64(), generator.next_u64()], None)
    }
}

impl SampledBatch<'_> {
    /// The rest of `gradients` but the last backward pass. It gives the losses, the total of the part that is left, and
    /// the other parts' gradients. Those two are times `loss_scale`.
    pub fn until_last_backward(mut self, counts: [usize; 3], loss_scale: f32) -> Result<(Losses, Tensor, Gradients)> {
        let (mut sum, mut gradients) = (None::<Losses>, Gradients::default());
        loop {
            let part = self.next_losses(counts);
            let total = part.total() * loss_scale;
            let so_far = sum.into_iter().fold(part.detached(), Losses::plus);
            if self.parts.is_empty() {
                return Ok((so_far, total, gradients));
            }
            (sum, gradients) = (Some(so_far), total.backward_onto(gradients)?);
        }
    }
}

impl Losses {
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
