mod inference;
mod report;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use clap::Args;
use ebbtide::{Error, Result, Timeline, prelude::*};
use report::{Outcome, Report, Times};
use serde::Serialize;

use crate::{
    choices::{DeviceChoice, Precision, step_count},
    figures::print_json,
    memory::{self, MemoryArgs},
    progress::Progress,
    workload::{Step, Workload},
};

const WARM_UP_STEPS: usize = 3;

/// Measures the time and memory of one training step
///
/// A step is forward, backward and the optimiser, on random weights and a random batch that is already on the
/// device. The time is the median after three steps of warm-up. The peaks cover the warm-up too. No loss is
/// scaled in f16.
#[derive(Args, Serialize)]
pub struct Bench {
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[command(flatten)]
    #[serde(flatten)]
    workload: Workload,
    /// Recompute each stage's activations in backward, to save memory
    #[arg(long)]
    checkpoint: bool,
    #[command(flatten)]
    #[serde(flatten)]
    memory: MemoryArgs,
    /// Steps to time
    #[arg(long, default_value_t = 10, value_parser = step_count())]
    steps: usize,
    /// Measure detection instead: one image, to 100 boxes and their masks on the host
    #[arg(long, conflicts_with_all = ["batch", "objects", "mask_rois", "checkpoint", "micro_batch"])]
    inference: bool,
    /// Run three more steps, and show where the quickest one's time went, by op and by module
    #[arg(long)]
    #[serde(skip)]
    profile: bool,
    /// Run one more step, and show what every byte was for at its peak
    #[arg(long)]
    #[serde(skip)]
    report: bool,
    /// Run one more step, and write its memory over time to a .svg or a .json file
    #[arg(long, value_name = "FILE", value_parser = timeline_file)]
    #[serde(skip)]
    timeline: Option<PathBuf>,
    /// Print the result as one line of JSON
    #[arg(long)]
    #[serde(skip)]
    json: bool,
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn timeline_file(text: &str) -> Result<PathBuf, &'static str> {
    let is_known = ["svg", "json"].into_iter().any(|extension| has_extension(text.as_ref(), extension));
    is_known.then(|| text.into()).ok_or("the name must end in .svg or .json")
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let mut remedies = self.memory.remedies();
        remedies.extend((self.workload.dtype == Precision::F32).then_some("--dtype bf16"));
        remedies.extend(["a smaller --batch", "a smaller --size", "another --device"]);
        // Detection takes no flag about the batch.
        remedies.retain(|remedy| !(self.inference && remedy.contains("batch")));
        self.bench().map_err(|error| memory::advise(error, &remedies))
    }

    fn bench(&self) -> Result<()> {
        let started = Instant::now();
        self.workload.check()?;
        if self.workload.mask_rois.is_some() && self.device != DeviceChoice::Dry {
            return Err(Error::invalid("--mask-rois needs --device dry: a real device counts its own mask RoIs"));
        }
        if self.device == DeviceChoice::Dry && (self.inference || self.profile) {
            return Err(Error::invalid("--inference and --profile need a real device: the dry one computes nothing"));
        }
        if self.inference && !self.workload.model.is_mask_rcnn() {
            return Err(Error::invalid("--inference is for --model mask-rcnn"));
        }
        let (device, workload) = (self.device.open()?, &self.workload);
        let micro_batch = self
            .memory
            .apply(&device, workload.batch, |budget| workload.micro_batch_within(budget, self.checkpoint, &device))?;
        let (report, timeline_written) = if self.inference {
            self.measure(&device, started, inference::step(workload, &device)?)?
        } else {
            let mut trainer = workload.trainer(self.checkpoint, &device);
            self.measure(&device, started, || {
                let Step { loss, mask_rois } = trainer.step(micro_batch)?;
                let loss = (device.kind() != DeviceKind::Dry).then(|| loss.item()).transpose()?;
                Ok(Outcome::trained(loss, mask_rois, (micro_batch < workload.batch).then_some(micro_batch)))
            })?
        };
        if self.json {
            print_json(&report);
        } else {
            report.print();
        }
        timeline_written
    }

    /// Whether the timeline could be written comes apart, so that a bad path does not cost the measurement.
    fn measure(
        &self,
        device: &Device,
        started: Instant,
        mut step: impl FnMut() -> Result<Outcome>,
    ) -> Result<(Report<'_>, Result<()>)> {
        let is_real = device.kind() != DeviceKind::Dry;
        let progress = (is_real && !self.json).then(|| Progress::new("step", WARM_UP_STEPS + self.steps));
        let (mut seconds, mut first_step_s, mut last) = (Vec::new(), None, None);
        for _ in 0..WARM_UP_STEPS + self.steps {
            let (before, evicted) = (Instant::now(), device.memory_stats().evicted);
            let outcome = step()?;
            device.sync()?;
            seconds.push(before.elapsed().as_secs_f64());
            last = Some((outcome, Bytes(device.memory_stats().evicted.0 - evicted.0)));
            first_step_s.get_or_insert(started.elapsed().as_secs_f64());
            progress.iter().for_each(|progress| progress.advance(String::new()));
        }
        let images = if self.inference { 1 } else { self.workload.batch };
        let times =
            first_step_s.filter(|_| is_real).map(|first| Times::new(&mut seconds[WARM_UP_STEPS..], first, images));
        let (outcome, evicted) = last.expect("a step ran");
        let mut report = Report::new(self, times.unwrap_or_default(), outcome, evicted, device);

        let mut timeline_written = Ok(());
        if self.report || self.timeline.is_some() {
            let (_, timeline) = device.timeline(&mut step)?;
            if let Some(path) = &self.timeline {
                let text = if has_extension(path, "svg") {
                    Timeline::chart(&[(self.mode(), &timeline)])
                } else {
                    timeline.to_json()
                };
                timeline_written = fs::write(path, text).map_err(|cause| Error::file(path, cause));
            }
            report.at_peak = self.report.then_some(timeline.at_peak);
        }
        if self.profile {
            // The quickest of three: a first recording makes the driver's events, and a new RoI count builds plans.
            let profiles = (0..3).map(|_| Ok(device.profile(&mut step)?.1)).collect::<Result<Vec<_>>>()?;
            let profile = profiles.into_iter().min_by(|a, b| a.wall_ms.total_cmp(&b.wall_ms)).expect("three ran");
            drop(step);
            device.clear_budget();
            report.profile = Some(profile.against(device.measure_ceilings(self.workload.dtype.into())?));
        }
        Ok((report, timeline_written))
    }

    fn mode(&self) -> &'static str {
        match (self.inference, self.checkpoint, self.memory.budget()) {
            (true, ..) => "inference",
            (_, true, _) => "checkpointed",
            (.., Some(_)) => "budgeted",
            _ => "plain",
        }
    }
}
