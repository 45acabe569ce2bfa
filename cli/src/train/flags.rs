//! The flags that make up a recipe. Each is optional, because a resumed run's own recipe stands in for the defaults.

use clap::Args;
use ebbtide::{Error, Result};

use super::{
    augmentation::AugmentationFlags,
    defaults,
    patience::Patience,
    recipe::{Backbone, Recipe},
    sets::Sets,
    tiles::SizeFlags,
};
use crate::choices::{OptimizerChoice, Precision, batch_size, detection_count, fraction, positive, step_count, within};

/// Enough to judge the objects' sizes and directions by.
const PHOTOS_JUDGED: usize = 500;
/// Between two scores a tiled run trains on at least this many crops for each that the validation photos hold. Scoring
/// then takes less time than training.
const CROPS_FOR_A_SCORED_ONE: usize = 8;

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
    #[arg(long, value_parser = batch_size(), help = format!(
        "Images in a step, on all GPUs together [default: {}]", defaults::BATCH
    ))]
    batch: Option<usize>,
    #[arg(long, value_parser = step_count(), help = format!("Optimiser steps [default: {}]", defaults::STEPS))]
    steps: Option<usize>,
    /// Passes over the photos, instead of --steps. With tiles, a pass takes as many crops as have the photos' area
    #[arg(long, conflicts_with = "steps", value_parser = within(1, 1_000_000))]
    epochs: Option<usize>,
    #[arg(long, value_name = "STEPS|auto|off", help = format!(
        "Stop early at a score that comes this many steps after the best one [default: auto, which is {}0% of the \
         steps and at least {}]",
        defaults::PATIENCE,
        defaults::LEAST_PATIENCE
    ))]
    patience: Option<Patience>,
    #[arg(long, value_name = "DECAY|off", value_parser = fraction, help = format!(
        "Score and save a moving average of the weights, which keeps up to this share at each step [default: {}]",
        defaults::EMA
    ))]
    ema: Option<f32>,
    /// The optimiser [default: adamw]
    #[arg(long)]
    optimizer: Option<OptimizerChoice>,
    /// The learning rate, before warm-up and decay [default: 0.0004 for adamw, 0.00125 for each image of a step for sgd]
    #[arg(long, value_parser = positive)]
    lr: Option<f32>,
    /// Decides the new weights, the order of the photos, the augmentation and the sampling [default: 0]
    #[arg(long)]
    seed: Option<u64>,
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
    /// Fine-tune this Mask R-CNN: a model of ebbtide's, a state dict of torchvision's, or `coco` for torchvision's
    /// published model, which is downloaded once
    #[arg(long, value_name = "FILE|coco", conflicts_with_all = ["backbone", "backbone_weights", "channels"])]
    weights: Option<String>,
    /// Save every N steps, and at the end [default: a tenth of the steps, at most 1000]
    #[arg(long, value_name = "N", value_parser = step_count())]
    save_every: Option<usize>,
    /// Save and score every N steps, and at the end [default: a tenth of the steps, or more for many tiles]
    #[arg(long, value_name = "N", value_parser = step_count())]
    eval_every: Option<usize>,
    /// The most detections in a photo or a tile [default: 100, or twice the most objects in one if that is over 100]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
    #[command(flatten)]
    size: SizeFlags,
    #[command(flatten)]
    augmentation: AugmentationFlags,
}

impl RecipeFlags {
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or_default()
    }

    /// The flags that were given, over an earlier recipe or the defaults.
    pub fn over(&self, earlier: Option<&Recipe>, sets: &Sets) -> Result<Recipe> {
        let base = earlier.map_or_else(|| self.defaults(sets), |earlier| Ok(earlier.clone()))?;
        let tiling = self.size.over(base.tiling(), &sets.train.some_with_objects(PHOTOS_JUDGED))?;
        tiling.map_or(Ok(()), |tiling| tiling.check()).map_err(Error::invalid)?;
        let batch = self.batch.unwrap_or(base.batch);
        let epoch = sets.train.samples(tiling);
        let steps = self.steps.or(self.epochs.map(|epochs| epochs.saturating_mul(epoch).div_ceil(batch.max(1))));
        let mut recipe = Recipe {
            dtype: self.dtype.or(base.dtype),
            checkpoint: self.checkpoint || base.checkpoint,
            batch,
            size: self.size.size.unwrap_or(base.size),
            tile: tiling.map(|tiling| tiling.side),
            scale: tiling.map(|tiling| tiling.scale),
            tile_overlap: tiling.map(|tiling| tiling.overlap),
            steps: steps.unwrap_or(base.steps),
            patience: self.patience.unwrap_or(base.patience),
            ema: self.ema.unwrap_or(base.ema),
            optimizer: self.optimizer.unwrap_or(base.optimizer),
            lr: self.lr.unwrap_or(base.lr),
            seed: self.seed.unwrap_or(base.seed),
            augmentation: self.augmentation.over(base.augmentation),
            group_by_aspect: self.group_by_aspect || base.group_by_aspect,
            backbone: self.backbone.or(base.backbone),
            backbone_weights: self.backbone_weights.clone().or(base.backbone_weights),
            channels: self.channels.or(base.channels),
            weights: self.weights.clone().or(base.weights),
            save_every: self.save_every.or(base.save_every),
            eval_every: self.eval_every.or(base.eval_every),
            max_detections: self.max_detections.or(base.max_detections),
        };
        if earlier.is_none() && tiling.is_some() && recipe.eval_every.is_none() {
            let interval = (CROPS_FOR_A_SCORED_ONE * sets.valid.samples(tiling)).div_ceil(batch);
            recipe.eval_every = (interval > recipe.eval_interval()).then_some(interval);
        }
        Ok(recipe)
    }

    fn defaults(&self, sets: &Sets) -> Result<Recipe> {
        let batch = self.batch.unwrap_or(defaults::BATCH);
        let optimizer = self.optimizer.unwrap_or(OptimizerChoice::Adamw);
        let judged = sets.train.some_with_objects(PHOTOS_JUDGED);
        let tiling = self.size.choose(&judged)?;
        // A whole model's file decides its architecture.
        let backbone = self.weights.is_none().then(|| self.backbone.unwrap_or(Backbone::Resnet50));
        Ok(Recipe {
            dtype: None,
            checkpoint: false,
            batch,
            size: defaults::SIZE,
            tile: tiling.map(|tiling| tiling.side),
            scale: tiling.map(|tiling| tiling.scale),
            tile_overlap: tiling.map(|tiling| tiling.overlap),
            steps: defaults::STEPS,
            patience: Patience::Auto,
            ema: defaults::EMA,
            optimizer,
            lr: optimizer.usual_lr(batch),
            seed: self.seed(),
            augmentation: self.augmentation.defaults(&judged, tiling.is_some())?,
            group_by_aspect: false,
            backbone,
            backbone_weights: backbone.and_then(Backbone::imagenet_weights).map(String::from),
            channels: backbone.map(|_| 256),
            weights: None,
            save_every: None,
            eval_every: None,
            max_detections: None,
        })
    }
}
