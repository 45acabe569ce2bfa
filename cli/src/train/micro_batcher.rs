//! Running a batch whole or in parts, as `--budget` and `--micro-batch` say.

use std::num::NonZero;

use ebbtide::{
    Error, Result,
    parallel::World,
    plan,
    prelude::*,
    vision::{Batch, Image, Losses, MaskRcnn},
};
use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use crate::{
    memory::{MemoryArgs, MicroBatch},
    output::tell,
};

pub struct MicroBatcher<'a> {
    images: usize,
    /// This rank's part of a batch.
    share: usize,
    is_automatic: bool,
    recipe: Recipe,
    world: &'a World,
}

/// What `auto` has settled on. The parts decide the sampling, so a resume with the same room must not choose anew.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AutoMicroBatch {
    images: NonZero<usize>,
    /// The device's, in bytes.
    memory_limit: usize,
}

impl AutoMicroBatch {
    /// Without a budget, a card's limit moves with the kernels that are loaded, and with what else runs on it.
    fn were_chosen_for(&self, limit: Bytes, budget: Option<Bytes>) -> bool {
        const DRIFT: usize = 512 << 20;
        self.memory_limit.abs_diff(limit.0) <= if budget.is_some() { 0 } else { DRIFT }
    }
}

impl<'a> MicroBatcher<'a> {
    /// Sets the budget. With `auto`, batches run whole until one does not fit.
    pub fn new(memory: MemoryArgs, recipe: &Recipe, world: &'a World) -> Result<Self> {
        let share = (recipe.batch - world.rank()).div_ceil(world.size());
        let images = memory.apply(world.device(), share, |_| Ok(share))?;
        let is_automatic = matches!(memory.micro_batch, Some(MicroBatch::Auto));
        Ok(Self { images, share, is_automatic, recipe: recipe.clone(), world })
    }

    /// `None` on several ranks, where each has its own.
    pub fn parts(&self) -> Option<AutoMicroBatch> {
        let images = self.micro_batch().filter(|_| self.is_automatic && self.world.size() == 1)?;
        Some(AutoMicroBatch { images: NonZero::new(images)?, memory_limit: self.world.device().memory_limit().0 })
    }

    pub fn resume(&mut self, saved: Option<AutoMicroBatch>) {
        let (limit, budget) = (self.world.device().memory_limit(), self.world.device().memory_stats().budget);
        if let Some(parts) = saved.filter(|parts| self.is_automatic && parts.were_chosen_for(limit, budget)) {
            self.images = parts.images.get().min(self.share);
        }
    }

    /// The images at a time, if that is not this rank's whole share.
    pub fn micro_batch(&self) -> Option<usize> {
        (self.images < self.share).then_some(self.images)
    }

    /// This rank's losses, and the gradients of all times `loss_scale`. The losses are weighted so that their mean
    /// over the ranks counts each image alike, though the shares may differ by one.
    pub fn gradients(
        &mut self,
        model: &MaskRcnn,
        batch: &Batch,
        loss_scale: f32,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        let (world, weight) = (self.world, (self.share * self.world.size()) as f32 / self.recipe.batch as f32);
        loop {
            let forward = world.agree(model.until_last_backward(batch, self.images, [weight, loss_scale], generator));
            let passed =
                forward.and_then(|(losses, last, earlier)| Ok((losses, world.backward_onto(model, last, earlier)?)));
            // All ranks try again, unless one that failed has no smaller parts to offer.
            world.agree(match passed {
                Ok(passed) => return Ok(passed),
                Err(Error::OutOfMemory(_)) if self.is_automatic && self.images > 1 => self.split_finer(model, batch),
                Err(Error::RankFailed { .. }) => Ok(()),
                Err(error) => Err(error),
            })?;
        }
    }

    fn split_finer(&mut self, model: &MaskRcnn, batch: &Batch) -> Result<()> {
        self.images = self.plan(model, batch)?.min(self.images - 1);
        let place = if self.world.size() > 1 { format!(" on rank {}", self.world.rank()) } else { String::new() };
        tell!("the batch does not fit{place}, so from now on it runs {} images at a time", self.images);
        Ok(())
    }

    /// Runs this batch on a dry device, with the most mask RoIs that it can have.
    fn plan(&self, model: &MaskRcnn, batch: &Batch) -> Result<usize> {
        plan::micro_batch(self.world.device().memory_limit(), batch.images.len(), |device, images| {
            let blank = |image: &Image| Image::new("", Tensor::zeros(image.pixels().shape(), DType::U8, device));
            let twin = || Batch::new(batch.images.iter().map(blank).collect(), batch.targets.clone());
            let (mut model, mut optimizer) =
                (MaskRcnn::new(model.options(), &mut Init::new(device, 0)), self.recipe.optimizer());
            // The next batch is uploaded before this one is done with.
            let (batch, _next) = (twin(), twin());
            (0..2).try_for_each(|_| {
                let (_, gradients) = model.gradients(&batch, images, &mut Generator::new(0))?;
                optimizer.step(&mut model, gradients)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_outlast_a_cards_drift_and_not_another_card_or_budget() {
        let (parts, mib) =
            (AutoMicroBatch { images: NonZero::<usize>::MIN, memory_limit: 3712 << 20 }, |mib: usize| Bytes(mib << 20));
        assert!(parts.were_chosen_for(mib(3776), None) && parts.were_chosen_for(mib(3712), Some(mib(3712))));
        assert!(!parts.were_chosen_for(mib(7800), None) && !parts.were_chosen_for(mib(3776), Some(mib(3776))));
    }
}
