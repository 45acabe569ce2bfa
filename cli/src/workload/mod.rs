//! The steps that `bench` measures and `plan` predicts.

mod supervised;

use clap::{Args, ValueEnum};
use ebbtide::{
    Error, Result, plan,
    prelude::*,
    scope,
    vision::{Batch, MaskRcnn, MaskRcnnOptions, Variant},
};
use serde::Serialize;

use crate::choices::{OptimizerChoice, Precision, batch_size, image_size, within};

/// COCO's, without the background.
pub const CLASSES: usize = 90;
const MAX_MASK_ROIS_AN_IMAGE: usize = 128;
/// Plans and micro-batches go down to one image, whose last maps must be over 1×1 to have a variance.
const MIN_RESNET_SIZE: usize = 33;

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Model {
    /// With frozen batch norm
    MaskRcnn,
    /// torchvision's second design, which `--weights coco` has
    MaskRcnnV2,
    /// A classifier with training batch norm, and SGD with momentum. By default 256 images of 224 px
    Resnet50,
    /// GPT-2 small, and AdamW. By default 16 texts of 1,024 tokens
    Gpt2,
}

impl Model {
    pub fn is_mask_rcnn(self) -> bool {
        matches!(self, Self::MaskRcnn | Self::MaskRcnnV2)
    }
}

#[derive(Args, Clone, Copy, Serialize)]
pub struct Workload {
    /// What to train
    #[arg(long, default_value = "mask-rcnn")]
    pub model: Model,
    /// Images or texts in the batch
    #[arg(long, default_value_t = 36, value_parser = batch_size())]
    #[arg(default_value_ifs = [("model", "resnet50", "256"), ("model", "gpt2", "16")])]
    pub batch: usize,
    /// The side of each image, in pixels, or the tokens in each text
    #[arg(long, default_value_t = 800, value_parser = image_size())]
    #[arg(default_value_ifs = [("model", "resnet50", "224"), ("model", "gpt2", "1024")])]
    pub size: usize,
    /// Objects in each image
    #[arg(long, default_value = "10", value_parser = within(0, 2000))]
    #[arg(default_value_ifs = [("model", "resnet50", None), ("model", "gpt2", None)])]
    objects: Option<usize>,
    /// The precision of the activations
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// Mask R-CNN's optimiser [default: sgd]
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    optimizer: Option<OptimizerChoice>,
    /// For predictions alone: the batch's mask RoIs [default: the most possible, 128 an image]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_rois: Option<usize>,
}

/// A model with random weights, a random batch that is already on the device, and an optimiser.
pub trait Trainer {
    fn step(&mut self, micro_batch: usize) -> Result<Step>;

    fn forward_only(&mut self) -> Result<()>;
}

pub struct Step {
    pub loss: Tensor,
    pub mask_rois: Option<usize>,
}

struct Detector {
    model: MaskRcnn,
    batch: Batch,
    optimizer: Box<dyn Optimizer>,
    generator: Generator,
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        if !self.model.is_mask_rcnn() && (self.objects.or(self.mask_rois).is_some() || self.optimizer.is_some()) {
            return Err(Error::invalid("--objects, --optimizer and --mask-rois are for --model mask-rcnn"));
        }
        if self.model == Model::Resnet50 && self.size < MIN_RESNET_SIZE {
            return Err(Error::invalid(format!(
                "--model resnet50 needs a --size of {MIN_RESNET_SIZE} or more: a smaller image leaves its last batch \
                 norms a single pixel"
            )));
        }
        let most = MAX_MASK_ROIS_AN_IMAGE * self.batch;
        match self.mask_rois {
            Some(count) if count > most => {
                Err(Error::invalid(format!("--mask-rois {count} is over the {most} that this batch can have")))
            }
            _ => Ok(()),
        }
    }

    fn objects(&self) -> usize {
        self.objects.unwrap_or(0)
    }

    /// The model, and `batch` of its inputs, in words.
    pub fn describe(&self, batch: usize) -> String {
        let (name, unit) = match self.model {
            Model::MaskRcnn => ("Mask R-CNN", "px"),
            Model::MaskRcnnV2 => ("Mask R-CNN v2", "px"),
            Model::Resnet50 => ("ResNet-50", "px"),
            Model::Gpt2 => ("GPT-2", "tokens"),
        };
        format!("{name}, batch {batch}, {} {unit}, {}", self.size, DType::from(self.dtype))
    }

    /// The same with another number of images, and as many mask RoIs in each.
    pub fn with_batch(self, batch: usize) -> Self {
        Self { batch, mask_rois: self.mask_rois.map(|count| (count * batch).div_ceil(self.batch)), ..self }
    }

    pub fn options(&self) -> MaskRcnnOptions {
        let variant = if self.model == Model::MaskRcnnV2 { Variant::V2 } else { Variant::V1 };
        let options = MaskRcnnOptions::new(CLASSES).variant(variant).size(self.size).dtype(self.dtype.into());
        options.dry_mask_rois(self.assumed_mask_rois())
    }

    /// On the dry device. A trained model reaches the most possible with even one object an image.
    pub fn assumed_mask_rois(&self) -> usize {
        self.mask_rois.unwrap_or(MAX_MASK_ROIS_AN_IMAGE * self.batch * self.objects().min(1))
    }

    pub fn trainer(&self, checkpointed: bool, device: &Device) -> Box<dyn Trainer> {
        match self.model {
            Model::MaskRcnn | Model::MaskRcnnV2 => Box::new(self.detector(checkpointed, device)),
            Model::Resnet50 => Box::new(supervised::resnet50(self, checkpointed, device)),
            Model::Gpt2 => Box::new(supervised::gpt2(self, checkpointed, device)),
        }
    }

    fn detector(&self, checkpointed: bool, device: &Device) -> Detector {
        let mut init = Init::new(device, 0);
        let model = MaskRcnn::new(self.options().checkpointed(checkpointed), &mut init);
        let mut generator = init.generator().fork();
        // Masks are drawn on the host, and weigh next to nothing on the device.
        let objects = if device.kind() == DeviceKind::Dry { self.objects().min(1) } else { self.objects() };
        let batch = scope("batch", || Batch::random(self.batch, self.size, objects, CLASSES, &mut generator, device));
        Detector { model, batch, optimizer: self.optimizer.unwrap_or(OptimizerChoice::Sgd).build(1e-4), generator }
    }

    /// What the functions of [`plan`] take.
    pub fn dry_run(&self, checkpointed: bool, micro_batch: usize, device: &Device) -> Result<()> {
        let mut trainer = self.trainer(checkpointed, device);
        (0..2).try_for_each(|_| trainer.step(micro_batch).map(drop))
    }

    /// See [`plan::micro_batch`]. An untrained model's mask RoIs are little more than the true boxes, and if there are
    /// more, the tape evicts. The dry device has as many as it assumes.
    pub fn micro_batch_within(&self, budget: Bytes, checkpointed: bool, device: &Device) -> Result<usize> {
        let likely = self.batch * (self.objects() * 5 / 4).min(MAX_MASK_ROIS_AN_IMAGE);
        let mask_rois = if device.kind() == DeviceKind::Dry { self.assumed_mask_rois() } else { likely };
        let assumed = Self { mask_rois: Some(mask_rois), ..*self };
        plan::micro_batch(budget, self.batch, |dry, micro_batch| {
            dry.set_host_limit(device.host_limit())?;
            assumed.dry_run(checkpointed, micro_batch, dry)
        })
    }
}

impl Trainer for Detector {
    fn step(&mut self, micro_batch: usize) -> Result<Step> {
        let (losses, gradients) = self.model.gradients(&self.batch, micro_batch, &mut self.generator)?;
        self.optimizer.step(&mut self.model, gradients)?;
        Ok(Step { loss: losses.total(), mask_rois: Some(losses.mask_rois) })
    }

    fn forward_only(&mut self) -> Result<()> {
        no_grad(|| self.model.losses(&self.batch, &mut self.generator)?.total().check())
    }
}
