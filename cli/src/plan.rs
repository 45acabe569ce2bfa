use clap::Args;
use ebbtide::{
    Error, Result,
    plan::{self, Recompute},
    prelude::*,
};
use serde::Serialize;

use crate::{
    figures::{gib, print_json},
    output::say,
    workload::Workload,
};

const MAX_IMAGES: usize = 1024;

/// Predicts the GPU memory of a training step, without a GPU
///
/// It gives the peak reserved memory of each way to run a step, and the largest batch, up to 1,024, that each way fits
/// on a card with nothing on the host. Its defaults are those of `ebbtide train` on a GPU.
#[derive(Args, Serialize)]
#[command(mut_arg("dtype", |dtype| dtype.default_value("bf16")))]
#[command(mut_arg("optimizer", |optimizer| {
    let others = [("model", "resnet50", None), ("model", "gpt2", None)];
    optimizer.help("Mask R-CNN's optimiser").default_value("adamw").default_value_ifs(others)
}))]
pub struct Plan {
    #[command(flatten)]
    #[serde(flatten)]
    workload: Workload,
    /// The card's memory
    #[arg(long, value_name = "SIZE", default_value = "24GiB")]
    card: Bytes,
    /// Print the result as one line of JSON
    #[arg(long)]
    #[serde(skip)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    config: &'a Plan,
    usable_gib: f64,
    modes: [Mode; 4],
    /// What `--micro-batch auto` would choose on the card, or `None` if not even one image fits.
    micro_batch: Option<usize>,
    /// What that choice takes of the host's memory, and how long a step of it waits for copies.
    host_gib: f64,
    copy_wait_ms: f64,
}

#[derive(Serialize)]
struct Mode {
    mode: &'static str,
    peak_reserved_gib: f64,
    largest_batch: usize,
}

impl Plan {
    pub fn run(&self) -> Result<()> {
        self.workload.check()?;
        let (workload, usable) = (self.workload, plan::usable(self.card));
        let training = |checkpointed: bool| {
            move |device: &Device, batch: usize| workload.with_batch(batch).dry_run(checkpointed, batch, device)
        };
        let forward = |device: &Device, batch: usize| workload.with_batch(batch).trainer(false, device).forward_only();
        let mode = |mode, recompute, step: &dyn Fn(&Device, usize) -> Result<()>| {
            let whole = |device: &Device| step(device, workload.batch);
            let peak = if recompute == Recompute::Never { plan::peak(whole) } else { plan::least_budget(whole) }?;
            let largest_batch = plan::largest_batch(usable, recompute, MAX_IMAGES, step)?;
            Result::<_>::Ok(Mode { mode, peak_reserved_gib: gib(peak), largest_batch })
        };
        let modes = [
            mode("no_grad", Recompute::Never, &forward)?,
            mode("plain", Recompute::Never, &training(false))?,
            mode("checkpoint", Recompute::Never, &training(true))?,
            mode("least_budget", Recompute::AsNeeded, &training(false))?,
        ];
        let micro_batch = workload.micro_batch_within(usable, false, &Device::dry())?;
        let predicted = plan::offloading(usable, |device| {
            let mut trainer = workload.trainer(false, device);
            Ok(move || trainer.step(micro_batch).map(drop))
        });
        let predicted = match predicted {
            Err(Error::OutOfMemory(_)) => None,
            other => Some(other?),
        };
        let report = Report {
            config: self,
            usable_gib: gib(usable),
            modes,
            micro_batch: predicted.map(|_| micro_batch),
            host_gib: predicted.map_or(0.0, |it| gib(it.host)),
            copy_wait_ms: predicted.map_or(0.0, |it| it.copy_wait_ms.round()),
        };
        if self.json {
            print_json(&report);
        } else {
            report.print();
        }
        Ok(())
    }
}

impl Report<'_> {
    fn print(&self) {
        let (workload @ Workload { batch, .. }, card) = (self.config.workload, self.config.card);
        say!("{}, predicted", workload.describe(batch));
        if workload.model.is_mask_rcnn() {
            say!("It assumes {} mask RoIs: --mask-rois states another count.", workload.assumed_mask_rois());
        }
        say!("{:<14}{:>15}   largest batch on a card of {card}", "", "peak reserved");
        for Mode { mode, peak_reserved_gib, largest_batch } in &self.modes {
            say!("{mode:<14}{peak_reserved_gib:>11.2} GiB   {largest_batch}");
        }
        match self.micro_batch {
            Some(images) if images == batch => say!("The whole batch fits that card."),
            Some(images) => say!("The fastest way to fit that card is to use --micro-batch {images}."),
            None => say!("Not even one image at a time fits that card."),
        }
        if let Self { host_gib: host_gib @ 0.001.., copy_wait_ms, .. } = self {
            say!("It takes {host_gib:.2} GiB of the host's memory, and a step waits {copy_wait_ms} ms for copies.");
        }
    }
}
