//! Running a batch whole or in parts, as `--budget` and `--micro-batch` say.

use std::{fmt, num::NonZero};

use ebbtide::{
    Error, Result,
    parallel::World,
    plan::{self, Recompute},
    prelude::*,
    vision::{Batch, Image, Losses, MaskRcnn, Share, data::Resize},
};
use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use crate::{
    memory::{MemoryArgs, MicroBatch},
    output::{note, tell},
};

/// Mask R-CNN pads a batch's sides to a multiple of this.
const PADDING: usize = 32;

pub struct MicroBatcher<'a> {
    images: usize,
    /// This rank's part of a batch.
    share: usize,
    is_automatic: bool,
    /// The pixels of the largest padded image that `images` was chosen for.
    pixels: usize,
    /// The same, of the largest that has been found to leave room for the average.
    pixels_beside_average: usize,
    /// What the user was last told.
    told: Option<Means>,
    recipe: Recipe,
    world: &'a World,
}

/// How a batch is made to fit.
#[derive(Clone, Copy, PartialEq)]
enum Means {
    Plain,
    Recomputing,
    Parts(usize),
}

impl fmt::Display for Means {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => write!(f, "the whole batch fits"),
            Self::Recomputing => write!(f, "the batch runs whole, and recomputes the activations that do not fit"),
            Self::Parts(images) => write!(f, "the batch runs in micro-batches of {images}, with the same result"),
        }
    }
}

/// What `auto` has settled on. The parts decide the rounding, so a resume with the same room must not choose anew.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AutoMicroBatch {
    images: NonZero<usize>,
    /// The device's, in bytes.
    memory_limit: usize,
    #[serde(default)]
    pixels: usize,
}

impl AutoMicroBatch {
    /// Without a budget, a card's limit moves with the kernels that are loaded, and with what else runs on it.
    fn were_chosen_for(&self, limit: Bytes, budget: Option<Bytes>) -> bool {
        const DRIFT: usize = 512 << 20;
        self.memory_limit.abs_diff(limit.0) <= if budget.is_some() { 0 } else { DRIFT }
    }
}

impl<'a> MicroBatcher<'a> {
    /// Sets the budget. `auto` chooses once it sees a batch.
    pub fn new(memory: MemoryArgs, recipe: &Recipe, world: &'a World) -> Result<Self> {
        let share = (recipe.batch - world.rank()).div_ceil(world.size());
        let images = memory.apply(world.device(), share, |_| Ok(share))?;
        let is_automatic = matches!(memory.micro_batch, Some(MicroBatch::Auto));
        let recipe = recipe.clone();
        Ok(Self { images, share, is_automatic, pixels: 0, pixels_beside_average: 0, told: None, recipe, world })
    }

    /// `None` on several ranks, where each has its own.
    pub fn parts(&self) -> Option<AutoMicroBatch> {
        let images = NonZero::new(self.images).filter(|_| self.is_automatic && self.world.size() == 1)?;
        Some(AutoMicroBatch { images, memory_limit: self.world.device().memory_limit().0, pixels: self.pixels })
    }

    pub fn resume(&mut self, saved: Option<AutoMicroBatch>) {
        let (limit, budget) = (self.world.device().memory_limit(), self.world.device().memory_stats().budget);
        if let Some(parts) = saved.filter(|parts| self.is_automatic && parts.were_chosen_for(limit, budget)) {
            (self.images, self.pixels) = (parts.images.get().min(self.share), parts.pixels);
        }
    }

    /// The images at a time, if that is not this rank's whole share.
    pub fn micro_batch(&self) -> Option<usize> {
        (self.images < self.share).then_some(self.images)
    }

    /// False if a budget is too small for this batch beside the average, and nothing can move to the host.
    pub fn has_room_for_average(&mut self, model: &MaskRcnn, batch: &Batch) -> Result<bool> {
        let (device, pixels) = (self.world.device(), self.padded_pixels(batch));
        if pixels <= self.pixels_beside_average {
            return Ok(true);
        }
        self.pixels_beside_average = pixels;
        let Some(budget) = device.memory_stats().budget.filter(|_| device.host_limit() == Bytes(0)) else {
            return Ok(true);
        };
        let fewest = if self.is_automatic { 1 } else { self.images };
        plan::fits(budget, Recompute::AsNeeded, |device| self.dry_run(model, batch, fewest, device))
    }

    pub fn plan_without_average(&mut self) {
        self.recipe.ema = 0.0;
    }

    /// This rank's losses, whose mean over the ranks is the batch's, and the gradients of all times `loss_scale`.
    pub fn gradients(
        &mut self,
        model: &MaskRcnn,
        batch: &Batch,
        loss_scale: f32,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        self.world.agree(self.choose(model, batch))?;
        let start = generator.clone();
        loop {
            // All ranks try again with the same draws, unless one that failed has no smaller parts to offer.
            self.world.agree(match self.attempt(model, batch, loss_scale, generator) {
                Ok(passed) => return Ok(passed),
                Err(Error::OutOfMemory(_)) if self.is_automatic && self.images > 1 => self.split_finer(model, batch),
                Err(Error::RankFailed { .. }) => Ok(()),
                Err(error) => Err(error),
            })?;
            *generator = start.clone();
        }
    }

    fn attempt(
        &self,
        model: &MaskRcnn,
        batch: &Batch,
        loss_scale: f32,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        let world = self.world;
        let share = Share { rank: world.rank(), ranks: world.size() };
        let sampled = world.agree(model.sample(batch, share, self.images, generator))?;
        let counts = of_all_ranks(sampled.counts(), world)?;
        let (losses, last, earlier) = world.agree(sampled.until_last_backward(counts, loss_scale))?;
        Ok((losses, world.backward_onto(model, last, earlier)?))
    }

    /// For `auto`: plans for a batch with larger images than any before. The parts never grow again.
    fn choose(&mut self, model: &MaskRcnn, batch: &Batch) -> Result<()> {
        if !self.is_automatic {
            return Ok(());
        }
        let (pixels, limit) = (self.padded_pixels(batch), self.world.device().memory_limit());
        let whole = |device: &Device| self.dry_run(model, batch, self.share, device);
        let is_larger = pixels > self.pixels;
        if is_larger || self.told.is_none() {
            let has_room = self.images == self.share && plan::fits(limit, Recompute::Never, whole)?;
            if is_larger && !has_room {
                self.images = self.images.min(self.plan(model, batch)?);
            }
            self.pixels = self.pixels.max(pixels);
            self.tell(if has_room {
                Means::Plain
            } else {
                self.micro_batch().map_or(Means::Recomputing, Means::Parts)
            });
        }
        Ok(())
    }

    /// For a batch that took more than was planned, as when another process has come onto the card.
    fn split_finer(&mut self, model: &MaskRcnn, batch: &Batch) -> Result<()> {
        self.images = self.plan(model, batch)?.min(self.images - 1);
        self.tell(Means::Parts(self.images));
        Ok(())
    }

    /// Says each choice once. Other ranks than 0 speak only if they split their share.
    fn tell(&mut self, means: Means) {
        if self.told.replace(means) == Some(means) {
            return;
        }
        match (means, self.world.rank()) {
            (Means::Parts(_), rank @ 1..) => tell!("memory of rank {rank}: {means}"),
            _ => note!("memory: {means}"),
        }
    }

    fn padded_pixels(&self, batch: &Batch) -> usize {
        let sizes = || batch.images.iter().map(|image| Resize::new(self.recipe.image_size()).apply(image.size()));
        let longest = |axis: usize| sizes().map(|size| size[axis]).fold(1, usize::max);
        longest(0).next_multiple_of(PADDING) * longest(1).next_multiple_of(PADDING)
    }

    fn plan(&self, model: &MaskRcnn, batch: &Batch) -> Result<usize> {
        let limit = self.world.device().memory_limit();
        plan::micro_batch(limit, batch.images.len(), |device, images| self.dry_run(model, batch, images, device))
    }

    /// Two steps on this batch, with the most mask RoIs that it can have.
    fn dry_run(&self, model: &MaskRcnn, batch: &Batch, images: usize, device: &Device) -> Result<()> {
        device.set_host_limit(self.world.device().host_limit())?;
        let blank = |image: &Image| Image::new("", Tensor::zeros(image.pixels().shape(), DType::U8, device));
        let batch = Batch::new(batch.images.iter().map(blank).collect(), batch.targets.clone());
        let (mut model, mut optimizer) =
            (MaskRcnn::new(model.options(), &mut Init::new(device, 0)), self.recipe.optimizer());
        let mut average = self.recipe.average(&model, self.world.rank())?;
        (0..2).try_for_each(|step| {
            let (_, gradients) = model.gradients(&batch, images, &mut Generator::new(0))?;
            optimizer.step(&mut model, gradients)?;
            average.as_mut().map_or(Ok(()), |average| average.update(step))
        })
    }
}

fn of_all_ranks(own: [usize; 3], world: &World) -> Result<[usize; 3]> {
    if world.size() == 1 {
        return Ok(own);
    }
    let counts = Tensor::from_slice(&own.map(|count| count as i32), [3], world.device());
    let sums = world.all_reduce(counts)?;
    let sums = world.agree(sums.to_vec::<i32>())?;
    Ok([0, 1, 2].map(|at| sums[at] as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_outlast_a_cards_drift_and_not_another_card_or_budget() {
        let parts = AutoMicroBatch { images: NonZero::<usize>::MIN, memory_limit: 3712 << 20, pixels: 0 };
        let mib = |mib: usize| Bytes(mib << 20);
        assert!(parts.were_chosen_for(mib(3776), None) && parts.were_chosen_for(mib(3712), Some(mib(3712))));
        assert!(!parts.were_chosen_for(mib(7800), None) && !parts.were_chosen_for(mib(3776), Some(mib(3776))));
    }
}
