//! How a run trains, and the model, optimiser and batches that follow from it.

use std::path::Path;

use clap::ValueEnum;
use ebbtide::{
    Result,
    prelude::*,
    vision::{
        self, Depth, IMAGENET_RESNET50, MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn,
        data::{Dataset, LoaderOptions, MAX_DETECTIONS, Resize, Tiling, detections_for},
    },
};
use serde::{Deserialize, Serialize};

use super::{augmentation::Augmentation, average::Average, patience::Patience, set::Set, sets::Sets};
use crate::{
    choices::{OptimizerChoice, Precision},
    output::note,
};

const SAVES_IN_A_RUN: usize = 10;
const MAX_STEPS_UNSAVED: usize = 1000;

const NEEDS_MOBILENET_WEIGHTS: &str = "--backbone mobilenet-v3 needs --backbone-weights. For ImageNet's, download \
    https://download.pytorch.org/models/mobilenet_v3_large-5c1a4163.pth and give its path. To train from scratch, give `none`";

/// Each field has its flag's name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    /// `None` follows the device.
    pub dtype: Option<Precision>,
    pub checkpoint: bool,
    pub batch: usize,
    /// Of whole photos.
    pub size: usize,
    /// This and the next two are all there, or none.
    pub tile: Option<usize>,
    pub scale: Option<f32>,
    pub tile_overlap: Option<usize>,
    pub steps: usize,
    #[serde(default)]
    pub patience: Patience,
    /// With 0 the average is the last weights, and none is kept.
    #[serde(default)]
    pub ema: f32,
    pub optimizer: OptimizerChoice,
    pub lr: f32,
    pub seed: u64,
    #[serde(flatten)]
    pub augmentation: Augmentation,
    pub group_by_aspect: bool,
    pub backbone: Option<Backbone>,
    pub backbone_weights: Option<String>,
    pub channels: Option<usize>,
    pub weights: Option<String>,
    /// `None` follows the steps, here and below.
    pub save_every: Option<usize>,
    pub eval_every: Option<usize>,
    /// `None` follows the data.
    pub max_detections: Option<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Backbone {
    Resnet18,
    Resnet34,
    Resnet50,
    #[serde(rename = "mobilenet-v3")]
    MobilenetV3,
}

impl Backbone {
    fn network(self) -> vision::Backbone {
        match self {
            Self::Resnet18 => Depth::ResNet18.into(),
            Self::Resnet34 => Depth::ResNet34.into(),
            Self::Resnet50 => Depth::ResNet50.into(),
            Self::MobilenetV3 => vision::Backbone::MobileNetV3,
        }
    }

    pub fn imagenet_weights(self) -> Option<&'static str> {
        match self {
            Self::Resnet18 => Some("timm/resnet18.a1_in1k"),
            Self::Resnet34 => Some("timm/resnet34.a1_in1k"),
            Self::Resnet50 => Some(IMAGENET_RESNET50),
            Self::MobilenetV3 => None,
        }
    }
}

impl Recipe {
    /// A recipe can come from a file, past the flags' own checks.
    pub fn check(&self) -> Result<(), String> {
        const MAX_STEPS: usize = 100_000_000;
        let channels = self.channels.unwrap_or(8);
        for (flag, value, least, most) in [
            ("batch", self.batch, 1, 1024),
            ("size", self.size, 32, 8192),
            ("steps", self.steps, 1, MAX_STEPS),
            ("channels", channels, 8, 1024),
            ("save-every", self.save_interval(), 1, MAX_STEPS),
            ("eval-every", self.eval_interval(), 1, MAX_STEPS),
            ("max-detections", self.max_detections.unwrap_or(1), 1, MAX_DETECTIONS),
        ] {
            if !(least..=most).contains(&value) {
                return Err(format!("--{flag} is from {least} to {most}, not {value}"));
            }
        }
        if matches!(self.backbone, Some(Backbone::MobilenetV3)) && self.backbone_weights.is_none() {
            return Err(NEEDS_MOBILENET_WEIGHTS.into());
        }
        if !channels.is_multiple_of(8) {
            return Err(format!("--channels is a multiple of 8, not {channels}"));
        }
        if !(self.lr.is_finite() && self.lr > 0.0) {
            return Err(format!("--lr is a positive number, not {}", self.lr));
        }
        if !(0.0..1.0).contains(&self.ema) {
            return Err(format!("--ema is at least 0 and below 1, not {}", self.ema));
        }
        Ok(())
    }

    pub fn tiling(&self) -> Option<Tiling> {
        Some(Tiling { scale: self.scale?, side: self.tile?, overlap: self.tile_overlap? })
    }

    /// What the model resizes its images to. Crops have that size already.
    pub fn image_size(&self) -> usize {
        self.tile.unwrap_or(self.size)
    }

    pub fn save_interval(&self) -> usize {
        self.save_every.unwrap_or(self.steps.div_ceil(SAVES_IN_A_RUN).min(MAX_STEPS_UNSAVED))
    }

    pub fn eval_interval(&self) -> usize {
        self.eval_every.unwrap_or(self.steps.div_ceil(SAVES_IN_A_RUN))
    }

    /// The cap for the photos of these sets, or for their tiles.
    pub fn detections(&self, sets: &[&Set]) -> Result<usize> {
        let fullest = || sets.iter().try_fold(0, |most, set| Ok(set.max_objects(self.tiling())?.max(most)));
        self.max_detections.map_or_else(|| fullest().map(detections_for), Ok)
    }

    /// The model at step 0.
    pub fn first_model(&self, sets: &Sets, init: &mut Init) -> Result<MaskRcnn> {
        let Some(weights) = &self.weights else {
            let mut model = self.random_model(sets, init)?;
            self.pretrained_backbone().map(|name| model.load_backbone(name)).transpose()?;
            return Ok(model);
        };
        let opened = self.open_model(Path::new(weights), sets, init)?;
        if !opened.skipped.is_empty() {
            note!("{weights} has other classes, so these start anew: {}", opened.skipped.join(", "));
        }
        Ok(opened.model)
    }

    /// A model of the right shapes to load a saved state into. The run's last model, if it is still there, spares it
    /// the file that the run began from.
    pub fn model_to_resume(&self, last: &Path, sets: &Sets, init: &mut Init) -> Result<MaskRcnn> {
        let Some(weights) = &self.weights else { return self.random_model(sets, init) };
        Ok(self.open_model(if last.exists() { last } else { Path::new(weights) }, sets, init)?.model)
    }

    pub fn optimizer(&self) -> Box<dyn Optimizer> {
        self.optimizer.build(self.lr)
    }

    /// Only rank 0 scores and saves, so only it keeps one.
    pub fn average(&self, model: &MaskRcnn, rank: usize) -> Result<Option<Average>> {
        (self.ema > 0.0 && rank == 0).then(|| Average::new(model, self.ema)).transpose()
    }

    pub fn schedule(&self) -> Schedule {
        Schedule::cosine(self.lr, self.steps).warm_up(self.steps.div_ceil(10))
    }

    pub fn loader_options(&self) -> LoaderOptions {
        self.augmentation.add_to(self.plain_batches(self.batch).seed(self.seed).group_by_aspect(self.group_by_aspect))
    }

    /// Photos or crops of the size that the run trains at, without augmentation.
    pub fn plain_batches(&self, batch: usize) -> LoaderOptions {
        let options = LoaderOptions::new(batch).flip(false);
        match self.tiling() {
            Some(tiling) => options.crops(tiling),
            None => options.shrink_to(Resize::new(self.size)),
        }
    }

    fn pretrained_backbone(&self) -> Option<&str> {
        self.backbone_weights.as_deref().filter(|&name| name != "none")
    }

    fn open_model(&self, path: &Path, sets: &Sets, init: &mut Init) -> Result<OpenedMaskRcnn> {
        let adjust = self.adjustment(sets, init.device())?;
        MaskRcnn::open_to_fine_tune(path, sets.train.classes(), init, adjust)
    }

    fn random_model(&self, sets: &Sets, init: &mut Init) -> Result<MaskRcnn> {
        let options = self.adjustment(sets, init.device())?(MaskRcnnOptions::new(sets.train.classes().len()));
        let options = self.backbone.map_or(options, |backbone| options.backbone(backbone.network()));
        let options = self.channels.map_or(options, |channels| options.channels(channels));
        Ok(MaskRcnn::new(if self.pretrained_backbone().is_some() { options } else { options.frozen_parts(0) }, init))
    }

    /// All of this follows the run and its data, whatever a model's file says.
    fn adjustment<'a>(
        &'a self,
        sets: &Sets,
        device: &Device,
    ) -> Result<impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions + use<'a>> {
        let (contrast, cap) = (sets.train.contrast(), self.detections(&[&sets.train, &sets.valid])?);
        let dtype = self.precision_on(device).into();
        Ok(move |options: MaskRcnnOptions| {
            let options = options.contrast(contrast).most_detections(cap).tiling(self.tiling());
            options.size(self.image_size()).dtype(dtype).checkpointed(self.checkpoint)
        })
    }

    pub fn precision_on(&self, device: &Device) -> Precision {
        self.dtype.unwrap_or(Precision::usual_on(device))
    }
}
