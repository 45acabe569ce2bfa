use ebbtide::{MemoryReport, Profile, prelude::*};
use serde::Serialize;

use super::Bench;
use crate::figures::{gib, median, rounded};
use crate::{output::say, workload::Model};

#[derive(Serialize)]
pub struct Report<'a> {
    config: &'a Bench,
    #[serde(flatten)]
    times: Times,
    #[serde(flatten)]
    outcome: Outcome,
    device: String,
    peak_allocated_gib: f64,
    peak_reserved_gib: f64,
    outside_allocator_gib: Option<f64>,
    /// In one step.
    evicted_gib: f64,
    /// Reserved there for tensors that do not fit.
    host_gib: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_peak: Option<MemoryReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// All `None` on the dry device.
#[derive(Default, Serialize)]
pub struct Times {
    step_ms: Option<f64>,
    step_ms_range: Option<[f64; 2]>,
    images_per_s: Option<f64>,
    first_step_s: Option<f64>,
}

/// What the last step did.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Trained { mask_rois: Option<usize>, loss: Option<f64>, micro_batch: Option<usize> },
    Detected { detections: usize },
}

impl Outcome {
    pub fn trained(loss: Option<f32>, mask_rois: Option<usize>, micro_batch: Option<usize>) -> Self {
        Self::Trained { mask_rois, loss: loss.map(|loss| rounded(loss.into(), 3)), micro_batch }
    }
}

impl Times {
    pub fn new(seconds: &mut [f64], first_step_s: f64, images: usize) -> Self {
        seconds.sort_by(f64::total_cmp);
        let milliseconds = |seconds: f64| rounded(seconds * 1e3, 1);
        Self {
            step_ms: Some(milliseconds(median(seconds))),
            step_ms_range: Some([seconds[0], seconds[seconds.len() - 1]].map(milliseconds)),
            images_per_s: Some(rounded(images as f64 / median(seconds), 1)),
            first_step_s: Some(rounded(first_step_s, 1)),
        }
    }
}

impl<'a> Report<'a> {
    pub fn new(config: &'a Bench, times: Times, outcome: Outcome, evicted: Bytes, device: &Device) -> Self {
        let stats = device.memory_stats();
        Self {
            config,
            times,
            outcome,
            device: device.name(),
            peak_allocated_gib: gib(stats.peak_allocated),
            peak_reserved_gib: gib(stats.peak_reserved),
            outside_allocator_gib: device.memory_outside_allocator().map(gib),
            evicted_gib: gib(evicted),
            host_gib: gib(stats.reserved_on_host),
            at_peak: None,
            profile: None,
        }
    }

    pub fn print(&self) {
        let (workload, Times { step_ms, step_ms_range, images_per_s, .. }) = (&self.config.workload, &self.times);
        let batch = if self.config.inference { 1 } else { workload.batch };
        let unit = if workload.model == Model::Gpt2 { "texts" } else { "images" };
        say!("{}, {}, on {}", workload.describe(batch), self.config.mode(), self.device);
        if let (Some(step), Some([least, most]), Some(rate)) = (step_ms, step_ms_range, images_per_s) {
            say!("step            {step} ms ({least} to {most}), {rate} {unit}/s");
        }
        match self.outcome {
            Outcome::Detected { detections } => say!("detections      {detections}"),
            Outcome::Trained { mask_rois, loss, micro_batch } => {
                loss.inspect(|loss| say!("loss            {loss}"));
                mask_rois.inspect(|count| say!("mask RoIs       {count}"));
                micro_batch.inspect(|images| say!("micro-batch     {images} {unit} at a time"));
            }
        }
        let note = if step_ms.is_none() { " (predicted)" } else { "" };
        say!("peak allocated  {:.2} GiB{note}", self.peak_allocated_gib);
        say!("peak reserved   {:.2} GiB{note}", self.peak_reserved_gib);
        self.outside_allocator_gib.inspect(|outside| say!("outside it      {outside:.2} GiB"));
        if self.evicted_gib > 0.0 {
            say!("recomputed      {:.2} GiB a step, to fit", self.evicted_gib);
        }
        if self.host_gib > 0.0 {
            say!("on the host     {:.2} GiB", self.host_gib);
        }
        self.at_peak.as_ref().inspect(|report| say!("\nat the peak:\n{report}"));
        self.profile.as_ref().inspect(|profile| say!("\n{profile}"));
    }
}
