//! The flags that make up a recipe. Each is optional, because a resumed run's own recipe stands in for the defaults.

use clap::Args;

use super::recipe::{Backbone, Recipe};
use crate::choices::{OptimizerChoice, Precision, batch_size, detection_count, image_size, step_count, within};

#[derive(Args)]
#[command(next_help_heading = "Recipe")]
pub struct RecipeFlags {
    /// The precision of the activations [default: bf16 on a GPU, or f16 without it; f32 on the CPU or
    /// without tensor cores]
    #[arg(long)]
    dtype: Option<Precision>,
    /// Recompute activations in backward, to save memory
    #[arg(long)]
    checkpoint: bool,
    /// Images in a step, on all GPUs together [default: 36]
    #[arg(long, value_parser = batch_size())]
    batch: Option<usize>,
    /// Resize each photo's shorter side to this, or its longer side to 5/3 of it [default: 800]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
    /// Optimiser steps [default: 300]
    #[arg(long, value_parser = step_count())]
    steps: Option<usize>,
    /// Passes over the photos, instead of --steps
    #[arg(long, conflicts_with = "steps", value_parser = within(1, 1_000_000))]
    epochs: Option<usize>,
    /// The optimiser [default: adamw]
    #[arg(long)]
    optimizer: Option<OptimizerChoice>,
    /// The learning rate, before warm-up and decay [default: 0.0004 for adamw, 0.00125 for each image of a step for sgd]
    #[arg(long, value_parser = positive)]
    lr: Option<f32>,
    /// Decides the new weights, the order of the photos, the flips, the jitter and the sampling [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// Zoom each photo by a random factor in this range, such as 0.5,1.5, and pad or crop it to its size
    #[arg(long, value_name = "LEAST,MOST", value_parser = range)]
    scale_jitter: Option<[f32; 2]>,
    /// Put photos of like proportions in one batch, which saves time when some are upright and some are not
    #[arg(long)]
    group_by_aspect: bool,
    /// The backbone [default: resnet50]
    #[arg(long)]
    backbone: Option<Backbone>,
    /// ImageNet weights: a Hugging Face name, or a file. With `none` all of it trains from scratch [default:
    /// timm/resnet50.a1_in1k, or its like for another ResNet; mobilenet-v3 needs torchvision's file]
    #[arg(long, value_name = "NAME|FILE|none")]
    backbone_weights: Option<String>,
    /// The width of the pyramid and the heads, a multiple of 8. Fewer are faster [default: 256]
    #[arg(long)]
    channels: Option<usize>,
    /// Fine-tune this Mask R-CNN: a model of ebbtide's, or a state dict of torchvision's
    #[arg(long, value_name = "FILE", conflicts_with_all = ["backbone", "backbone_weights", "channels"])]
    weights: Option<String>,
    /// Save every N steps, and at the end [default: a tenth of the steps, at most 1000]
    #[arg(long, value_name = "N", value_parser = step_count())]
    save_every: Option<usize>,
    /// Save and score every N steps, and at the end [default: a tenth of the steps]
    #[arg(long, value_name = "N", value_parser = step_count())]
    eval_every: Option<usize>,
    /// The most detections in a photo [default: 100, or twice the most objects in a photo if one has over 100]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
}

impl RecipeFlags {
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or_default()
    }

    /// The flags that were given, over an earlier recipe or the defaults.
    pub fn over(&self, earlier: Option<&Recipe>, photos: usize) -> Recipe {
        let base = earlier.cloned().unwrap_or_else(|| self.defaults());
        let batch = self.batch.unwrap_or(base.batch);
        let steps = self.steps.or(self.epochs.map(|epochs| (epochs * photos).div_ceil(batch.max(1))));
        Recipe {
            dtype: self.dtype.or(base.dtype),
            checkpoint: self.checkpoint || base.checkpoint,
            batch,
            size: self.size.unwrap_or(base.size),
            steps: steps.unwrap_or(base.steps),
            optimizer: self.optimizer.unwrap_or(base.optimizer),
            lr: self.lr.unwrap_or(base.lr),
            seed: self.seed.unwrap_or(base.seed),
            scale_jitter: self.scale_jitter.or(base.scale_jitter),
            group_by_aspect: self.group_by_aspect || base.group_by_aspect,
            backbone: self.backbone.or(base.backbone),
            backbone_weights: self.backbone_weights.clone().or(base.backbone_weights),
            channels: self.channels.or(base.channels),
            weights: self.weights.clone().or(base.weights),
            save_every: self.save_every.or(base.save_every),
            eval_every: self.eval_every.or(base.eval_every),
            max_detections: self.max_detections.or(base.max_detections),
        }
    }

    fn defaults(&self) -> Recipe {
        let (batch, optimizer) = (self.batch.unwrap_or(36), self.optimizer.unwrap_or(OptimizerChoice::Adamw));
        // A whole model's file decides its architecture.
        let backbone = self.weights.is_none().then(|| self.backbone.unwrap_or(Backbone::Resnet50));
        Recipe {
            dtype: None,
            checkpoint: false,
            batch,
            size: 800,
            steps: 300,
            optimizer,
            lr: optimizer.usual_lr(batch),
            seed: self.seed(),
            scale_jitter: None,
            group_by_aspect: false,
            backbone,
            backbone_weights: backbone.and_then(Backbone::imagenet_weights).map(String::from),
            channels: backbone.map(|_| 256),
            weights: None,
            save_every: None,
            eval_every: None,
            max_detections: None,
        }
    }
}

fn positive(text: &str) -> Result<f32, &'static str> {
    text.trim().parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0).ok_or("not a positive number")
}

fn range(text: &str) -> Result<[f32; 2], &'static str> {
    let (least, most) = text.split_once(',').ok_or("give two numbers, such as 0.5,1.5")?;
    Ok([positive(least)?, positive(most)?])
}
