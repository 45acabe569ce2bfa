//! The standard step, which `bench` measures and `plan` predicts.

use clap::Args;
use ebbtide::{
    Error, Result, plan,
    prelude::*,
    scope,
    vision::{Batch, Losses, MaskRcnn, MaskRcnnOptions},
};
use serde::Serialize;

use crate::choices::{Precision, batch_size, image_size, within};

/// COCO's, without the background.
pub const CLASSES: usize = 90;
const MOST_MASK_ROIS_AN_IMAGE: usize = 128;

#[derive(Args, Clone, Copy, Serialize)]
pub struct Workload {
    /// Images in the batch
    #[arg(long, default_value_t = 36, value_parser = batch_size())]
    pub batch: usize,
    /// The side of each image, in pixels
    #[arg(long, default_value_t = 800, value_parser = image_size())]
    pub size: usize,
    /// Objects in each image
    #[arg(long, default_value_t = 10, value_parser = within(0, 2000))]
    pub objects: usize,
    /// The precision of the activations
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// For predictions alone: the batch's mask RoIs [default: the most possible, 128 an image]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_rois: Option<usize>,
}

/// A model with random weights, a random batch that is already on the device, and SGD with momentum.
pub struct Trainer {
    model: MaskRcnn,
    batch: Batch,
    optimizer: Sgd,
    generator: Generator,
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        let most = MOST_MASK_ROIS_AN_IMAGE * self.batch;
        match self.mask_rois {
            Some(count) if count > most => {
                Err(Error::invalid(format!("--mask-rois {count} is over the {most} that this batch can have")))
            }
            _ => Ok(()),
        }
    }

    /// The same with another number of images, and as many mask RoIs in each.
    pub fn with_batch(self, batch: usize) -> Self {
        Self { batch, mask_rois: self.mask_rois.map(|count| (count * batch).div_ceil(self.batch)), ..self }
    }

    pub fn options(&self) -> MaskRcnnOptions {
        let options = MaskRcnnOptions::new(CLASSES).size(self.size).dtype(self.dtype.into());
        options.dry_mask_rois(self.assumed_mask_rois())
    }

    /// On the dry device. A trained model reaches the most possible with even one object an image.
    pub fn assumed_mask_rois(&self) -> usize {
        self.mask_rois.unwrap_or(MOST_MASK_ROIS_AN_IMAGE * self.batch * self.objects.min(1))
    }

    pub fn trainer(&self, checkpointed: bool, device: &Device) -> Trainer {
        let mut init = Init::new(device, 0);
        let model = MaskRcnn::new(self.options().checkpointed(checkpointed), &mut init);
        let mut generator = init.generator().fork();
        // Masks are drawn on the host, and weigh next to nothing on the device.
        let objects = if device.kind() == DeviceKind::Dry { self.objects.min(1) } else { self.objects };
        let batch = scope("batch", || Batch::random(self.batch, self.size, objects, CLASSES, &mut generator, device));
        Trainer { model, batch, optimizer: Sgd::new(1e-4).momentum(0.9).weight_decay(1e-4), generator }
    }

    /// What the functions of [`plan`] take.
    pub fn rehearse(&self, checkpointed: bool, micro_batch: usize, device: &Device) -> Result<()> {
        let mut trainer = self.trainer(checkpointed, device);
        (0..2).try_for_each(|_| trainer.step(micro_batch).map(drop))
    }

    /// See [`plan::micro_batch`]. An untrained model's mask RoIs are little more than the true boxes, and if there are
    /// more, the tape evicts.
    pub fn micro_batch_within(&self, budget: Bytes, checkpointed: bool) -> Result<usize> {
        let likely = self.batch * (self.objects * 5 / 4).min(MOST_MASK_ROIS_AN_IMAGE);
        let assumed = Self { mask_rois: self.mask_rois.or(Some(likely)), ..*self };
        plan::micro_batch(budget, self.batch, |device, micro_batch| assumed.rehearse(checkpointed, micro_batch, device))
    }
}

impl Trainer {
    pub fn step(&mut self, micro_batch: usize) -> Result<Losses> {
        let (losses, gradients) = self.model.gradients(&self.batch, micro_batch, &mut self.generator)?;
        self.optimizer.step(&mut self.model, gradients)?;
        Ok(losses)
    }

    pub fn forward_only(&mut self) -> Result<()> {
        no_grad(|| self.model.losses(&self.batch, &mut self.generator)?.total().check())
    }
}
