use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use clap::Args;
use ebbtide::{
    Error, Result,
    prelude::*,
    vision::{
        Batch, IMAGENET_RESNET50, Losses, MaskRcnn, MaskRcnnOptions,
        data::{CocoDataset, Dataset, Loader, LoaderOptions, Resize},
    },
};
use serde::Serialize;

use crate::{
    choices::{DeviceChoice, Precision, batch_size, image_size, step_count},
    figures::{gib, print_json, rounded},
    progress::Progress,
    run_folder::RunFolder,
};

const WEIGHT_DECAY: f32 = 0.05;
const PROBLEMS_SHOWN: usize = 10;

/// Trains Mask R-CNN on COCO-format data, and scores it
///
/// The recipe is AdamW with a weight decay of 0.05, a warm-up over the first tenth of the steps times a cosine, and
/// horizontal flips. It writes RUN/model.safetensors.
#[derive(Args)]
pub struct Train {
    /// A folder that holds train/ and valid/, each with its photos and _annotations.coco.json
    data: PathBuf,
    /// The folder for the results
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The precision of the activations [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    dtype: Option<Precision>,
    /// Recompute activations in backward, to save memory
    #[arg(long)]
    checkpoint: bool,
    /// Images in a step
    #[arg(long, default_value_t = 36, value_parser = batch_size())]
    batch: usize,
    /// Resize each photo's shorter side to this, or its longer side to 5/3 of it
    #[arg(long, default_value_t = 800, value_parser = image_size())]
    size: usize,
    /// Optimiser steps
    #[arg(long, default_value_t = 300, value_parser = step_count())]
    steps: usize,
    /// The learning rate, before warm-up and decay
    #[arg(long, default_value_t = 4e-4, value_parser = positive)]
    lr: f32,
    /// Decides the new weights, the order of the photos, the flips and the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// An ImageNet ResNet-50: its Hugging Face name, or a safetensors file. With `none` all of it trains from scratch
    #[arg(long, value_name = "NAME|FILE|none", default_value = IMAGENET_RESNET50)]
    backbone_weights: PathBuf,
    /// End with the result as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    box_ap: f64,
    box_ap50: f64,
    mask_ap: f64,
    mask_ap50: f64,
    train_s: f64,
    loss_by_tenth: Vec<f64>,
    peak_reserved_gib: f64,
    outside_allocator_gib: Option<f64>,
    device: String,
}

fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0).ok_or("not a positive number")
}

impl Train {
    pub fn run(&self) -> Result<()> {
        if self.device == DeviceChoice::Dry {
            return Err(Error::invalid("the dry device cannot train: `ebbtide bench --device dry` predicts memory"));
        }
        let train = Arc::new(CocoDataset::open(self.data.join("train"))?);
        let valid = CocoDataset::open_like(self.data.join("valid"), &*train)?;
        warn_of_problems("train", &train);
        warn_of_problems("valid", &valid);
        let (folder, device) = (RunFolder::create(&self.out)?, self.device.open()?);
        let classes = train.classes();
        eprintln!("training on {}: {} photos, {} classes", device.name(), train.len(), classes.len());

        let options = LoaderOptions::new(self.batch).seed(self.seed).shrink_to(Resize::new(self.size));
        let loader = Loader::new(train.clone(), options)?;
        let mut init = Init::new(&device, self.seed);
        let mut model = self.model(classes.len(), &mut init)?;
        let started = Instant::now();
        let curve = self.fit(&mut model, loader, init.generator(), &device)?;
        let train_s = started.elapsed().as_secs_f64();
        folder.save_model(&model, classes, self.size)?;

        let progress = Progress::new("score", valid.len());
        let scores = model.score(&valid, || progress.advance(String::new()))?;
        drop(progress);
        let mean = |losses: &[f64]| rounded(losses.iter().sum::<f64>() / losses.len() as f64, 3);
        let report = Report {
            box_ap: rounded(scores.box_ap, 4),
            box_ap50: rounded(scores.box_ap50, 4),
            mask_ap: rounded(scores.mask_ap, 4),
            mask_ap50: rounded(scores.mask_ap50, 4),
            train_s: rounded(train_s, 1),
            loss_by_tenth: curve.chunks(self.steps.div_ceil(10)).map(mean).collect(),
            peak_reserved_gib: gib(device.memory_stats().peak_reserved),
            outside_allocator_gib: device.memory_outside_allocator().map(gib),
            device: device.name(),
        };
        if self.json {
            print_json(&report);
        } else {
            report.print(&folder.model_path());
        }
        Ok(())
    }

    fn model(&self, classes: usize, init: &mut Init) -> Result<MaskRcnn> {
        let on_gpu = init.device().kind() == DeviceKind::Cuda;
        let dtype = self.dtype.unwrap_or(if on_gpu { Precision::Bf16 } else { Precision::F32 });
        let options = MaskRcnnOptions::new(classes).size(self.size).dtype(dtype.into()).checkpointed(self.checkpoint);
        if self.backbone_weights == Path::new("none") {
            return Ok(MaskRcnn::new(options.frozen_parts(0), init));
        }
        let mut model = MaskRcnn::new(options, init);
        model.load_backbone(&self.backbone_weights)?;
        Ok(model)
    }

    /// Gives each step's loss.
    fn fit(
        &self,
        model: &mut MaskRcnn,
        loader: Loader,
        generator: &mut Generator,
        device: &Device,
    ) -> Result<Vec<f64>> {
        let mut optimizer = AdamW::new(self.lr).weight_decay(WEIGHT_DECAY);
        let schedule = Schedule::cosine(self.lr, self.steps).warm_up(self.steps.div_ceil(10));
        let mut batches =
            loader.take(self.steps).map(|samples| samples.map(|samples| Batch::from_samples(samples, device)));
        let (progress, mut curve) = (Progress::new("step", self.steps), Vec::new());
        let mut next = batches.next();
        while let Some(batch) = next {
            let losses = model.losses(&batch?, generator)?;
            let gradients = losses.total().backward()?;
            // The host stages the next photos while the device is busy with backward.
            next = batches.next();
            let (total, text) = read(&losses, curve.len() + 1)?;
            optimizer.set_lr(schedule.at(curve.len()));
            optimizer.step(model, gradients)?;
            curve.push(total.into());
            progress.advance(format!("loss {total:.3} ({text})  peak {}", device.memory_stats().peak_reserved));
        }
        device.sync().map(|()| curve)
    }
}

/// The total, and the five as text.
fn read(losses: &Losses, step: usize) -> Result<(f32, String)> {
    let (mut total, mut parts) = (0.0, Vec::new());
    for (name, loss) in losses.named() {
        let value = loss.item::<f32>()?;
        if !value.is_finite() {
            return Err(Error::invalid(format!("the {name} loss is {value} at step {step}: try a lower --lr")));
        }
        total += value;
        parts.push(format!("{name} {value:.3}"));
    }
    Ok((total, parts.join(", ")))
}

fn warn_of_problems(split: &str, dataset: &CocoDataset) {
    let problems = dataset.problems();
    problems.iter().take(PROBLEMS_SHOWN).for_each(|problem| eprintln!("warning: {split}: {problem}"));
    if problems.len() > PROBLEMS_SHOWN {
        eprintln!("warning: {split}: and {} more", problems.len() - PROBLEMS_SHOWN);
    }
}

impl Report {
    fn print(&self, model: &Path) {
        println!("box AP {:.3}, mask AP {:.3}, mask AP50 {:.3}", self.box_ap, self.mask_ap, self.mask_ap50);
        println!("trained in {} s, with a peak of {:.2} GiB reserved", self.train_s, self.peak_reserved_gib);
        println!("wrote {}", model.display());
    }
}
