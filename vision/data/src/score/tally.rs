//! From the verdicts of every photo to COCO's figures.

use std::array::from_fn;

use rayon::prelude::*;
use serde::Serialize;

use super::matching::{MatchedDetection, Outcome, PhotoMatches, SIZES, THRESHOLDS};

const RECALL_POINTS: usize = 101;
/// Recall is taken with this many detections of a class in each photo.
const CAPS: [usize; 3] = [1, 10, usize::MAX];

/// COCO's figures, from 0 to 1: means over the classes that have objects, and NaN if none has.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// Average precision for boxes, over the IoU thresholds 0.5, 0.55, ... 0.95.
    pub box_ap: f64,
    /// For boxes, at IoU 0.5.
    pub box_ap50: f64,
    /// For masks, over the IoU thresholds 0.5, 0.55, ... 0.95.
    pub mask_ap: f64,
    /// For masks, at IoU 0.5.
    pub mask_ap50: f64,
    /// The 12 figures for boxes, in pycocotools' order: AP, AP at IoU 0.5 and 0.75, AP of small, medium and large
    /// objects, average recall with 1, 10 and all counted detections, and that of small, medium and large objects.
    pub box_stats: [f64; 12],
    /// The 12 figures for masks.
    pub mask_stats: [f64; 12],
    /// The classes, in the order of the lists by class.
    pub classes: Vec<String>,
    /// Each class's objects, without crowds.
    pub objects_by_class: Vec<usize>,
    /// Each class's `box_ap`: `None` for a class without objects.
    pub box_ap_by_class: Vec<Option<f64>>,
    /// Each class's `box_ap50`, likewise.
    pub box_ap50_by_class: Vec<Option<f64>>,
    /// Each class's `mask_ap`, likewise.
    pub mask_ap_by_class: Vec<Option<f64>>,
    /// Each class's `mask_ap50`, likewise.
    pub mask_ap50_by_class: Vec<Option<f64>>,
    /// How many photos were scored.
    pub images: usize,
}

pub(crate) struct Tally {
    names: Vec<String>,
    classes: Vec<Class>,
    images: usize,
}

#[derive(Default)]
struct Class {
    objects: [usize; SIZES.len()],
    /// With the rank of its photo, which orders equal scores.
    detections: Vec<(usize, MatchedDetection)>,
}

impl Tally {
    pub(crate) fn new(names: &[String]) -> Self {
        Self { names: names.to_vec(), classes: names.iter().map(|_| Class::default()).collect(), images: 0 }
    }

    pub(crate) fn add(&mut self, photo_rank: usize, matches: PhotoMatches) {
        self.images += 1;
        for (class, objects, detections) in matches.0 {
            let class = &mut self.classes[class];
            class.objects = from_fn(|size| class.objects[size] + objects[size]);
            class.detections.extend(detections.into_iter().map(|matched| (photo_rank, matched)));
        }
    }

    pub(crate) fn finish(mut self, with_masks: bool) -> Scores {
        let stats = |class: &mut Class| {
            class.detections.sort_by(|a, b| b.1.score.total_cmp(&a.1.score).then(a.0.cmp(&b.0)));
            [class.stats(0), if with_masks { class.stats(1) } else { [None; 12] }]
        };
        let stats: Vec<_> = self.classes.par_iter_mut().map(stats).collect();
        let by_class = |kind: usize, figure: usize| stats.iter().map(|class| class[kind][figure]).collect::<Vec<_>>();
        let overall = |kind| from_fn(|figure| mean(&Vec::from_iter(by_class(kind, figure).into_iter().flatten())));
        let [box_stats, mask_stats]: [[f64; 12]; 2] = [0, 1].map(overall);
        Scores {
            box_ap: box_stats[0],
            box_ap50: box_stats[1],
            mask_ap: mask_stats[0],
            mask_ap50: mask_stats[1],
            box_stats,
            mask_stats,
            classes: self.names,
            objects_by_class: self.classes.iter().map(|class| class.objects[0]).collect(),
            box_ap_by_class: by_class(0, 0),
            box_ap50_by_class: by_class(0, 1),
            mask_ap_by_class: by_class(1, 0),
            mask_ap50_by_class: by_class(1, 1),
            images: self.images,
        }
    }
}

impl Class {
    fn stats(&self, kind: usize) -> [Option<f64>; 12] {
        let matched = || self.detections.iter().map(|(_, matched)| matched);
        let precisions = |size: usize| -> Option<[f64; THRESHOLDS]> {
            let at = |step| average_precision(matched().map(|one| one.outcomes[kind][size][step]), self.objects[size]);
            (self.objects[size] > 0).then(|| from_fn(at))
        };
        let recall = |size: usize, cap: usize| {
            let outcomes = matched().filter(|one| one.rank < cap).flat_map(|one| one.outcomes[kind][size]);
            let right = outcomes.filter(|&outcome| outcome == Outcome::TruePositive).count();
            (self.objects[size] > 0).then(|| right as f64 / (self.objects[size] * THRESHOLDS) as f64)
        };
        let all = precisions(0);
        from_fn(|figure| match figure {
            0 => all.map(|all| mean(&all)),
            1 => all.map(|all| all[0]),
            2 => all.map(|all| all[5]),
            3..6 => precisions(figure - 2).map(|own| mean(&own)),
            6..9 => recall(0, CAPS[figure - 6]),
            _ => recall(figure - 8, usize::MAX),
        })
    }
}

/// The mean, over 101 recalls, of the best precision that is reached at that recall or a higher one.
fn average_precision(outcomes: impl Iterator<Item = Outcome>, objects: usize) -> f64 {
    let mut curve: Vec<(f64, f64)> = Vec::new();
    for (seen, outcome) in (1u64..).zip(outcomes.filter(|&outcome| outcome != Outcome::Ignored)) {
        if outcome == Outcome::TruePositive {
            let right = (curve.len() + 1) as f64;
            curve.push((right / objects as f64, right / seen as f64));
        }
    }
    for at in (1..curve.len()).rev() {
        curve[at - 1].1 = curve[at - 1].1.max(curve[at].1);
    }
    mean(&from_fn::<_, RECALL_POINTS, _>(|point| {
        let first = curve.partition_point(|&(recall, _)| recall < point as f64 * 0.01);
        curve.get(first).map_or(0.0, |&(_, precision)| precision)
    }))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
