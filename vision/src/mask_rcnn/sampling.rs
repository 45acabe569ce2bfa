//! The first half of a training step: every image's proposals and samples, before any loss.
//!
//! The losses are means over the batch's samples, and only the network can say how many those are. So all micro-batches
//! run forward once to be sampled. The last does so on the tape, and need not run again.

use std::ops::Range;

use ebbtide_autograd::{Tensor, no_grad};
use ebbtide_device::{Error, Result, scope};

use super::{
    Framing, GivenSamples, MaskRcnn, OverflowWatch, Pyramid, rpn,
    samples::{Drawn, Samples, join},
};
use crate::{
    Batch,
    casts::Casts,
    ops::{
        boxes::{Draw, sample_anchors, sample_rois},
        features::PackedMasks,
    },
};

const PROPOSALS: usize = 2000;
const ANCHORS_PER_IMAGE: usize = 256;
/// The kernels that propose and sample give an image one block, so they take as long for one image as for many. So
/// micro-batches wait for each other, up to this many images or bytes of the RPN's outputs.
const MAX_IMAGES_TOGETHER: usize = 40;
const MAX_BYTES_TOGETHER: usize = 64 << 20;

/// Which images of a batch a rank has. They are dealt out in turn, as a loader's `shard` does it.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// From 0.
    pub rank: usize,
    /// How many share the batch.
    pub ranks: usize,
}

impl Share {
    pub(super) const WHOLE: Self = Self { rank: 0, ranks: 1 };
}

/// A batch whose anchors and RoIs are chosen.
pub struct SampledBatch<'a> {
    pub(super) model: &'a MaskRcnn,
    pub(super) batch: &'a Batch,
    pub(super) framing: Framing,
    pub(super) ranks: usize,
    /// The images of each micro-batch.
    pub(super) parts: Vec<Range<usize>>,
    /// `None` for a single part, which uses each weight once.
    pub(super) casts: Option<Casts>,
    pub(super) drawn: Drawn,
    pub(super) samples: Samples,
    /// Those of the last part.
    pub(super) ready: Option<(Pyramid, PackedMasks)>,
}

impl MaskRcnn {
    /// It waits for the device once.
    pub(super) fn sample_with<'a>(
        &'a self,
        batch: &'a Batch,
        Share { rank, ranks }: Share,
        micro_batch: usize,
        seeds: [u64; 2],
        given: Option<&GivenSamples>,
    ) -> Result<SampledBatch<'a>> {
        self.check(batch)?;
        let (framing, count) = (self.framing(&batch.images), batch.images.len());
        // A short part comes first, so that the one which runs only once is a full one.
        let ends = (1..=count).rev().step_by(micro_batch);
        let mut parts: Vec<_> = ends.map(|end| end.saturating_sub(micro_batch)..end).collect();
        parts.reverse();
        let (casts, mut last) = ((parts.len() > 1).then(Casts::default), None);

        let mut predict = |part: &Range<usize>| {
            let forward = || self.pyramid(&batch.images[part.clone()], &framing.of(part), casts.as_ref());
            let heads =
                |pyramid: &Pyramid| scope("proposals", || self.rpn.heads(pyramid, &mut OverflowWatch::default()));
            if part.end == count { heads(last.insert(forward())) } else { heads(&no_grad(forward)) }
        };
        let draw = |parts: &[Range<usize>]| {
            let (heads, images) =
                (parts.iter().map(&mut predict).collect(), parts[0].start..parts[parts.len() - 1].end);
            let draws = seeds.map(|seed| Draw { seed, first: rank + images.start * ranks, step: ranks });
            scope("proposals", || self.draw(batch, &framing, images, join_levels(heads), draws, given))
        };
        let together = MAX_IMAGES_TOGETHER.min(MAX_BYTES_TOGETHER / rpn::head_bytes(&framing, self.options.dtype));
        let drawn = Drawn::join(parts.rchunks((together / micro_batch).max(1)).rev().map(draw).collect());

        // The host packs these while the device is still busy.
        let part = &parts[parts.len() - 1];
        let masks = scope("proposals", || framing.of(part).masks(&batch.targets[part.clone()], &self.device));
        let (samples, ready) = (Samples::read(&drawn, &self.options)?, last.map(|pyramid| (pyramid, masks)));
        Ok(SampledBatch { model: self, batch, framing, ranks, parts, casts, drawn, samples, ready })
    }

    /// The samples of some of a batch's images, from the RPN's outputs for them.
    fn draw(
        &self,
        batch: &Batch,
        framing: &Framing,
        images: Range<usize>,
        heads: Vec<Tensor>,
        [for_anchors, for_rois]: [Draw; 2],
        given: Option<&GivenSamples>,
    ) -> Drawn {
        let (Self { options, device, .. }, framing) = (self, framing.of(&images));
        let (objects, anchors) = (framing.objects(&batch.targets[images], device), rpn::anchors(&heads, &framing));
        let proposals = match given {
            Some(given) => given.proposals(options.rois_per_image, device),
            None => rpn::propose(heads, &anchors, &framing.sizes(device), PROPOSALS),
        };
        let indices = given.map(|given| given.anchor_indices(ANCHORS_PER_IMAGE, device));
        let (rois, max_positive) = (options.rois_per_image, options.max_mask_rois_per_image());
        Drawn {
            anchors: sample_anchors(
                &anchors,
                &objects,
                ANCHORS_PER_IMAGE,
                ANCHORS_PER_IMAGE / 2,
                for_anchors,
                indices.as_ref(),
            ),
            rois: sample_rois(&proposals, &objects, rois, max_positive, for_rois, given.is_some()),
        }
    }

    fn check(&self, Batch { images, targets }: &Batch) -> Result<()> {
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

/// A list of levels for each part → the levels of all parts.
fn join_levels(mut parts: Vec<Vec<Tensor>>) -> Vec<Tensor> {
    (0..parts[0].len()).map(|_| join(parts.iter_mut().map(|levels| levels.remove(0)).collect())).collect()
}
