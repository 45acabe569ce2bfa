//! Running a batch whole or in parts, as `--budget` and `--micro-batch` say.

use ebbtide::{
    Error, Result, plan,
    prelude::*,
    vision::{Batch, Image, Losses, MaskRcnn},
};

use super::recipe::Recipe;
use crate::memory::{MemoryArgs, MicroBatch};

pub struct Splitter {
    images: usize,
    is_automatic: bool,
    recipe: Recipe,
    device: Device,
}

impl Splitter {
    /// Sets the budget. With `auto`, batches run whole until one does not fit.
    pub fn new(memory: MemoryArgs, recipe: &Recipe, device: &Device) -> Result<Self> {
        let images = memory.apply(device, recipe.batch, |_| Ok(recipe.batch))?;
        let is_automatic = matches!(memory.micro_batch, Some(MicroBatch::Auto));
        Ok(Self { images, is_automatic, recipe: recipe.clone(), device: device.clone() })
    }

    /// The images at a time, if that is not the whole batch.
    pub fn micro_batch(&self) -> Option<usize> {
        (self.images < self.recipe.batch).then_some(self.images)
    }

    pub fn gradients(
        &mut self,
        model: &MaskRcnn,
        batch: &Batch,
        generator: &mut Generator,
    ) -> Result<(Losses, Gradients)> {
        loop {
            match model.gradients(batch, self.images, generator) {
                Err(Error::OutOfMemory(_)) if self.is_automatic && self.images > 1 => {
                    self.images = self.plan(model, batch)?.min(self.images - 1);
                    eprintln!("the batch does not fit, so from now on it runs {} images at a time", self.images);
                }
                result => return result,
            }
        }
    }

    /// Rehearses this batch on a dry device, with the most mask RoIs that it can have.
    fn plan(&self, model: &MaskRcnn, batch: &Batch) -> Result<usize> {
        plan::micro_batch(self.device.memory_limit(), batch.images.len(), |device, images| {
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
