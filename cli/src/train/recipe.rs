//! How a run trains, and the model, optimiser and batches that follow from it.

use std::path::Path;

use clap::ValueEnum;
use ebbtide::{
    Result,
    prelude::*,
    vision::{
        self, Depth, IMAGENET_RESNET50, MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn,
        data::{Dataset, LoaderOptions, MAX_DETECTIONS, Resize, detections_for},
    },
};
use serde::{Deserialize, Serialize};

use super::sets::Sets;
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
    pub size: usize,
    pub steps: usize,
    pub optimizer: OptimizerChoice,
    pub lr: f32,
    pub seed: u64,
    pub scale_jitter: Option<[f32; 2]>,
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
            ("max-detections", self.detections(0), 1, MAX_DETECTIONS),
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
        Ok(())
    }

    pub fn save_interval(&self) -> usize {
        self.save_every.unwrap_or(self.steps.div_ceil(SAVES_IN_A_RUN).min(MAX_STEPS_UNSAVED))
    }

    pub fn eval_interval(&self) -> usize {
        self.eval_every.unwrap_or(self.steps.div_ceil(SAVES_IN_A_RUN))
    }

    /// The cap for photos with up to this many objects.
    pub fn detections(&self, objects: usize) -> usize {
        self.max_detections.unwrap_or(detections_for(objects))
    }

    /// The model at step 0.
    pub fn first_model(&self, sets: &Sets, init: &mut Init) -> Result<MaskRcnn> {
        let Some(weights) = &self.weights else {
            let mut model = self.random_model(sets, init);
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
        let Some(weights) = &self.weights else { return Ok(self.random_model(sets, init)) };
        Ok(self.open_model(if last.exists() { last } else { Path::new(weights) }, sets, init)?.model)
    }

    pub fn optimizer(&self) -> Box<dyn Optimizer> {
        self.optimizer.build(self.lr)
    }

    pub fn schedule(&self) -> Schedule {
        Schedule::cosine(self.lr, self.steps).warm_up(self.steps.div_ceil(10))
    }

    pub fn loader_options(&self) -> LoaderOptions {
        let options = LoaderOptions::new(self.batch).seed(self.seed).shrink_to(Resize::new(self.size));
        let options = options.group_by_aspect(self.group_by_aspect);
        match self.scale_jitter {
            Some([least, most]) => options.scale_jitter(least, most),
            None => options,
        }
    }

    fn pretrained_backbone(&self) -> Option<&str> {
        self.backbone_weights.as_deref().filter(|&name| name != "none")
    }

    fn open_model(&self, path: &Path, sets: &Sets, init: &mut Init) -> Result<OpenedMaskRcnn> {
        let device = init.device().clone();
        MaskRcnn::open_to_fine_tune(path, sets.train.classes(), init, |options| self.adjust(options, sets, &device))
    }

    fn random_model(&self, sets: &Sets, init: &mut Init) -> MaskRcnn {
        let options = self.adjust(MaskRcnnOptions::new(sets.train.classes().len()), sets, init.device());
        let options = self.backbone.map_or(options, |backbone| options.backbone(backbone.network()));
        let options = self.channels.map_or(options, |channels| options.channels(channels));
        MaskRcnn::new(if self.pretrained_backbone().is_some() { options } else { options.frozen_parts(0) }, init)
    }

    fn adjust(&self, options: MaskRcnnOptions, sets: &Sets, device: &Device) -> MaskRcnnOptions {
        let options = options.contrast(sets.train.contrast()).most_detections(self.detections(sets.max_objects()));
        options.size(self.size).dtype(self.precision_on(device).into()).checkpointed(self.checkpoint)
    }

    pub fn precision_on(&self, device: &Device) -> Precision {
        self.dtype.unwrap_or(Precision::usual_on(device))
    }
}
