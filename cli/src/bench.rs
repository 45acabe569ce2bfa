use std::time::Instant;

use clap::Args;
use ebbtide::{
    Error, Result,
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions},
};
use serde::Serialize;

use crate::{
    choices::{DeviceChoice, Precision, batch_size, image_size, step_count, within},
    figures::{gib, median, print_json, rounded},
    progress::Progress,
};

/// COCO's, without the background.
const CLASSES: usize = 90;
const WARM_UP_STEPS: usize = 3;

/// Measures the time and memory of one Mask R-CNN training step
///
/// A step is forward, backward and SGD with momentum, on random weights and a random batch that is already on the
/// device. The time is the median after three steps of warm-up. The peaks cover the warm-up too.
#[derive(Args, Serialize)]
pub struct Bench {
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Images in the batch
    #[arg(long, default_value_t = 36, value_parser = batch_size())]
    batch: usize,
    /// The side of each image, in pixels
    #[arg(long, default_value_t = 800, value_parser = image_size())]
    size: usize,
    /// Objects in each image
    #[arg(long, default_value_t = 10, value_parser = within(0, 2000))]
    objects: usize,
    /// The precision of the activations
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    /// Recompute activations in backward, to save memory
    #[arg(long)]
    checkpoint: bool,
    /// Steps to time
    #[arg(long, default_value_t = 10, value_parser = step_count())]
    steps: usize,
    /// For the dry device alone: the batch's mask RoIs [default: the most possible, 128 an image]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_rois: Option<usize>,
    /// Print the result as one line of JSON
    #[arg(long)]
    #[serde(skip)]
    json: bool,
}

/// What the dry device cannot know is `None`.
#[derive(Serialize)]
struct Report<'a> {
    config: &'a Bench,
    step_ms: Option<f64>,
    step_ms_range: Option<[f64; 2]>,
    images_per_s: Option<f64>,
    first_step_s: Option<f64>,
    mask_rois: usize,
    loss: Option<f64>,
    device: String,
    peak_allocated_gib: f64,
    peak_reserved_gib: f64,
    outside_allocator_gib: Option<f64>,
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let report = self.measure()?;
        if self.json {
            print_json(&report);
        } else {
            report.print();
        }
        Ok(())
    }

    fn options(&self) -> Result<MaskRcnnOptions> {
        let options =
            MaskRcnnOptions::new(CLASSES).size(self.size).dtype(self.dtype.into()).checkpointed(self.checkpoint);
        let most = 128 * self.batch;
        match self.mask_rois {
            None => Ok(options),
            Some(_) if self.device != DeviceChoice::Dry => {
                Err(Error::invalid("--mask-rois needs --device dry: a real device counts its own mask RoIs"))
            }
            Some(count) if count > most => {
                Err(Error::invalid(format!("--mask-rois {count} is over the {most} that this batch can have")))
            }
            Some(count) => Ok(options.dry_mask_rois(count)),
        }
    }

    fn measure(&self) -> Result<Report<'_>> {
        let (started, options, device) = (Instant::now(), self.options()?, self.device.open()?);
        let is_real = device.kind() != DeviceKind::Dry;
        let mut init = Init::new(&device, 0);
        let mut model = MaskRcnn::new(options, &mut init);
        let mut generator = init.generator().fork();
        let batch = Batch::random(self.batch, self.size, self.objects, CLASSES, &mut generator, &device);
        let mut optimizer = Sgd::new(1e-4).momentum(0.9).weight_decay(1e-4);

        let progress = (is_real && !self.json).then(|| Progress::new("step", WARM_UP_STEPS + self.steps));
        let (mut seconds, mut first_step_s, mut loss, mut mask_rois) = (Vec::new(), None, None, 0);
        for _ in 0..WARM_UP_STEPS + self.steps {
            let before = Instant::now();
            let losses = model.losses(&batch, &mut generator)?;
            let total = losses.total();
            optimizer.step(&mut model, total.clone().backward()?)?;
            (loss, mask_rois) = (is_real.then(|| total.item::<f32>()).transpose()?, losses.mask_rois);
            device.sync()?;
            seconds.push(before.elapsed().as_secs_f64());
            first_step_s.get_or_insert(started.elapsed().as_secs_f64());
            progress.iter().for_each(|progress| progress.advance(String::new()));
        }

        let timed = &mut seconds[WARM_UP_STEPS..];
        timed.sort_by(f64::total_cmp);
        let (milliseconds, stats) = (|seconds: f64| rounded(seconds * 1e3, 1), device.memory_stats());
        Ok(Report {
            config: self,
            step_ms: is_real.then(|| milliseconds(median(timed))),
            step_ms_range: is_real.then(|| [timed[0], timed[self.steps - 1]].map(milliseconds)),
            images_per_s: is_real.then(|| rounded(self.batch as f64 / median(timed), 1)),
            first_step_s: first_step_s.filter(|_| is_real).map(|seconds| rounded(seconds, 1)),
            mask_rois,
            loss: loss.map(|loss| rounded(loss.into(), 3)),
            device: device.name(),
            peak_allocated_gib: gib(stats.peak_allocated),
            peak_reserved_gib: gib(stats.peak_reserved),
            outside_allocator_gib: device.memory_outside_allocator().map(gib),
        })
    }
}

impl Report<'_> {
    fn print(&self) {
        let Bench { batch, size, dtype, checkpoint, .. } = self.config;
        let mode = if *checkpoint { "checkpointed" } else { "plain" };
        println!("Mask R-CNN on {}: {batch} images of {size} px, {}, {mode}", self.device, DType::from(*dtype));
        if let (Some(step), Some([least, most]), Some(rate)) = (self.step_ms, self.step_ms_range, self.images_per_s) {
            println!("step            {step} ms ({least} to {most}), {rate} images/s");
        }
        if let Some(loss) = self.loss {
            println!("loss            {loss}");
        }
        let note = if self.step_ms.is_none() { " (predicted)" } else { "" };
        println!("mask RoIs       {}", self.mask_rois);
        println!("peak allocated  {:.2} GiB{note}", self.peak_allocated_gib);
        println!("peak reserved   {:.2} GiB{note}", self.peak_reserved_gib);
        if let Some(outside) = self.outside_allocator_gib {
            println!("outside it      {outside:.2} GiB");
        }
    }
}
