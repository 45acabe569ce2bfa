//! The last words of a run, which cover its resumes too.

use ebbtide::{parallel::World, vision::data::COCO_DETECTIONS};
use serde::Serialize;

use crate::{
    figures::{gib, rounded},
    output::say,
    run_folder::{History, RunFolder, Score},
};

#[derive(Serialize)]
pub struct Report {
    box_ap: Option<f64>,
    box_ap50: Option<f64>,
    mask_ap: Option<f64>,
    mask_ap50: Option<f64>,
    max_detections: Option<usize>,
    train_s: f64,
    data_wait_s: f64,
    loss_by_tenth: Vec<f64>,
    peak_reserved_gib: f64,
    outside_allocator_gib: Option<f64>,
    evicted_gib: f64,
    host_gib: f64,
    micro_batch: Option<usize>,
    device: String,
    ranks: usize,
    pub step: usize,
    pub finished: bool,
    stopped_early: bool,
    skipped_steps: usize,
    best_step: Option<usize>,
    best_mask_ap: Option<f64>,
}

impl Report {
    /// `rescored` is the best model's score, if that is newer than the log's.
    pub fn new(
        history: &History,
        rescored: Option<&Score>,
        [step, steps]: [usize; 2],
        stopped_early: bool,
        micro_batch: Option<usize>,
        world: &World,
    ) -> Self {
        let device = world.device();
        let (score, best, last) = (history.score_at(step), history.best(), history.steps().next_back());
        let ap = |pick: fn(&Score) -> Option<f64>| score.and_then(pick).map(|ap| rounded(ap, 4));
        let curve: Vec<f64> = history.steps().map(|step| step.loss.into()).collect();
        let mean = |losses: &[f64]| rounded(losses.iter().sum::<f64>() / losses.len() as f64, 3);
        let peaks = history.steps().map(|step| step.peak_reserved_gib);
        Self {
            box_ap: ap(|score| score.box_ap),
            box_ap50: ap(|score| score.box_ap50),
            mask_ap: ap(|score| score.mask_ap),
            mask_ap50: ap(|score| score.mask_ap50),
            max_detections: score.and_then(|score| score.max_detections),
            train_s: last.map_or(0.0, |last| rounded(last.train_s, 1)),
            data_wait_s: last.map_or(0.0, |last| rounded(last.data_wait_s, 2)),
            loss_by_tenth: curve.chunks(steps.div_ceil(10)).map(mean).collect(),
            peak_reserved_gib: peaks.fold(gib(device.memory_stats().peak_reserved), f64::max),
            outside_allocator_gib: device.memory_outside_allocator().map(gib),
            evicted_gib: gib(device.memory_stats().evicted),
            host_gib: gib(device.memory_stats().reserved_on_host),
            micro_batch,
            device: device.name(),
            ranks: world.size(),
            step,
            finished: (step == steps || stopped_early) && score.is_some(),
            stopped_early,
            skipped_steps: history.skips(),
            best_step: best.map(|best| best.step),
            best_mask_ap: rescored.or(best).and_then(|best| best.mask_ap).map(|ap| rounded(ap, 4)),
        }
    }

    pub fn print(&self, folder: &RunFolder) {
        if self.stopped_early {
            say!(
                "stopped early at step {}, with no better mask AP for long: --resume --patience off goes on",
                self.step
            );
        }
        if let [Some(boxes), Some(masks), Some(masks50)] = [self.box_ap, self.mask_ap, self.mask_ap50] {
            say!("box AP {boxes:.3}, mask AP {masks:.3}, mask AP50 {masks50:.3}");
        }
        if let Some(most) = self.max_detections.filter(|&most| most != COCO_DETECTIONS) {
            say!("these count up to {most} detections in a photo or a tile, where COCO's count {COCO_DETECTIONS}");
        }
        say!("trained in {} s, with a peak of {:.2} GiB reserved", self.train_s, self.peak_reserved_gib);
        if self.evicted_gib > 0.0 {
            say!("to fit, it dropped and recomputed {:.2} GiB of activations in all", self.evicted_gib);
        }
        if self.skipped_steps > 0 {
            say!("steps without an update, for a loss or a gradient that was not finite: {}", self.skipped_steps);
        }
        if self.step > 0 {
            say!("wrote {}", folder.model_path().display());
        }
        if let (Some(step), Some(ap)) = (self.best_step.filter(|&step| step != self.step), self.best_mask_ap) {
            say!("the best mask AP was {ap:.3}, at step {step}: {}", folder.best_path().display());
        }
    }
}
