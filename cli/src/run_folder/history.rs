//! What has happened in a run. The log, the events, the curves and the report are all made from it.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use ebbtide::vision::data::Scores;
use serde::{Deserialize, Serialize};

/// One line of the log.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Record {
    Step(Step),
    Skip(Skip),
    Score(Score),
}

/// A step that updated the weights.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub step: usize,
    pub time: f64,
    pub epoch: f64,
    pub lr: f32,
    pub loss: f32,
    pub losses: BTreeMap<String, f32>,
    pub mask_rois: usize,
    pub images_per_s: f64,
    pub peak_reserved_gib: f64,
    pub train_s: f64,
    pub data_wait_s: f64,
}

/// A step whose loss or gradients were not finite.
#[derive(Serialize, Deserialize)]
pub struct Skip {
    pub step: usize,
    pub time: f64,
    pub cause: String,
    pub images: Vec<String>,
}

/// An AP is `None` where there were no objects to find.
#[derive(Clone, Serialize, Deserialize)]
pub struct Score {
    pub step: usize,
    pub time: f64,
    pub box_ap: Option<f64>,
    pub box_ap50: Option<f64>,
    pub mask_ap: Option<f64>,
    pub mask_ap50: Option<f64>,
    pub box_ap_by_class: Vec<Option<f64>>,
    pub mask_ap_by_class: Vec<Option<f64>>,
    /// This and the next are absent from older logs.
    pub max_detections: Option<usize>,
    /// Whether its model became the best one.
    pub is_best: Option<bool>,
}

/// In seconds, to the millisecond.
pub fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

impl Record {
    pub fn step(&self) -> usize {
        let (Self::Step(Step { step, .. }) | Self::Skip(Skip { step, .. }) | Self::Score(Score { step, .. })) = self;
        *step
    }
}

impl Score {
    pub fn new(step: usize, scores: &Scores, max_detections: usize) -> Self {
        let known = |ap: f64| (ap >= 0.0).then_some(ap);
        Self {
            step,
            time: unix_time(),
            box_ap: known(scores.box_ap),
            box_ap50: known(scores.box_ap50),
            mask_ap: known(scores.mask_ap),
            mask_ap50: known(scores.mask_ap50),
            box_ap_by_class: scores.box_ap_by_class.clone(),
            mask_ap_by_class: scores.mask_ap_by_class.clone(),
            max_detections: Some(max_detections),
            is_best: None,
        }
    }

    /// By mask AP. Of two equals, the one that has trained longer wins.
    pub fn beats(&self, earlier: &Self) -> bool {
        self.mask_ap >= earlier.mask_ap
    }

    pub(super) fn named(&self) -> [(&'static str, Option<f64>); 4] {
        [("box", self.box_ap), ("mask", self.mask_ap), ("box50", self.box_ap50), ("mask50", self.mask_ap50)]
    }

    /// Each class with its box AP and its mask AP.
    pub(super) fn by_class<'a>(&'a self, classes: &'a [String]) -> impl Iterator<Item = (&'a str, [Option<f64>; 2])> {
        let aps = self.box_ap_by_class.iter().zip(&self.mask_ap_by_class).map(|(&boxes, &masks)| [boxes, masks]);
        classes.iter().map(String::as_str).zip(aps)
    }
}

#[derive(Default)]
pub struct History(pub(super) Vec<Record>);

impl History {
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = &Step> {
        self.0.iter().filter_map(|record| if let Record::Step(step) = record { Some(step) } else { None })
    }

    pub fn scores(&self) -> impl Iterator<Item = &Score> {
        self.0.iter().filter_map(|record| if let Record::Score(score) = record { Some(score) } else { None })
    }

    pub fn score_at(&self, step: usize) -> Option<&Score> {
        self.scores().find(|score| score.step == step)
    }

    /// Whether the last step has been scored.
    pub fn ends_with_score(&self) -> bool {
        matches!(self.0.last(), Some(Record::Score(_)))
    }

    pub fn best(&self) -> Option<&Score> {
        self.scores().fold(None, |best, score| {
            if score.is_best.unwrap_or_else(|| best.is_none_or(|best| score.beats(best))) { Some(score) } else { best }
        })
    }

    pub fn skips(&self) -> usize {
        self.0.iter().filter(|record| matches!(record, Record::Skip(_))).count()
    }

    /// Since the last update.
    pub fn skips_in_a_row(&self) -> usize {
        let since = self.0.iter().rev().take_while(|record| !matches!(record, Record::Step(_)));
        since.filter(|record| matches!(record, Record::Skip(_))).count()
    }
}
