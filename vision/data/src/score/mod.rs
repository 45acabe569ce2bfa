//! COCO's average precision, for boxes and for masks.

mod matching;

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::{Dataset, Detection, Error, Result, Truth};
use matching::{Judged, THRESHOLDS, Verdict};

/// How many of a photo's detections of one class count.
const MOST_DETECTIONS: usize = 100;
const RECALL_POINTS: usize = 101;

/// Average precisions from 0 to 1: means over the classes that have objects, and NaN if none has.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// For boxes, over the IoU thresholds 0.5, 0.55, ... 0.95.
    pub box_ap: f64,
    /// For boxes, at IoU 0.5.
    pub box_ap50: f64,
    /// For masks, over the IoU thresholds 0.5, 0.55, ... 0.95.
    pub mask_ap: f64,
    /// For masks, at IoU 0.5.
    pub mask_ap50: f64,
    /// Each class's `box_ap`, in the data set's order: `None` for a class without objects.
    pub box_ap_by_class: Vec<Option<f64>>,
    /// Each class's `mask_ap`, likewise.
    pub mask_ap_by_class: Vec<Option<f64>>,
    /// How many photos were scored.
    pub images: usize,
}

/// Scores detections against a data set as pycocotools does. It keeps a few bytes a detection, and no masks.
pub struct Scorer<'a> {
    dataset: &'a dyn Dataset,
    added: HashSet<usize>,
    classes: Vec<Tally>,
}

#[derive(Default)]
struct Tally {
    objects: usize,
    /// With the index of its photo, which orders equal scores.
    detections: Vec<(usize, Judged)>,
}

impl<'a> Scorer<'a> {
    /// A scorer that has seen no photo yet.
    pub fn new(dataset: &'a dyn Dataset) -> Self {
        Self { dataset, added: HashSet::new(), classes: dataset.classes().iter().map(|_| Tally::default()).collect() }
    }

    /// Takes all the detections in photo `index`, in the photo's own pixels. Photos may come in any order, and only
    /// those added count: add one without detections too. Panics on an index that is out of range or was added before.
    #[track_caller]
    pub fn add(&mut self, index: usize, detections: &[Detection]) -> Result<()> {
        assert!(index < self.dataset.len(), "Scorer::add: there is no photo {index} among {}", self.dataset.len());
        assert!(!self.added.contains(&index), "Scorer::add: photo {index} was added before");
        let truth = self.dataset.truth(index)?;
        check(&truth, detections, self.classes.len())?;
        self.added.insert(index);
        for &label in &truth.objects.labels {
            self.classes[label as usize - 1].objects += 1;
        }
        let mut by_label = BTreeMap::<u32, Vec<&Detection>>::new();
        for detection in detections {
            by_label.entry(detection.label).or_default().push(detection);
        }
        for (label, mut found) in by_label {
            found.sort_by(|a, b| b.score.total_cmp(&a.score));
            found.truncate(MOST_DETECTIONS);
            let judged = matching::judge(&found, label, &truth);
            self.classes[label as usize - 1].detections.extend(judged.into_iter().map(|judged| (index, judged)));
        }
        Ok(())
    }

    /// The scores of the photos that were added.
    pub fn finish(self) -> Scores {
        let classes: Vec<_> = self.classes.into_iter().map(Tally::average_precisions).collect();
        let by_class = |kind: usize, thresholds: usize| -> Vec<Option<f64>> {
            classes.iter().map(|class| class.map(|aps| mean(&aps[kind][..thresholds]))).collect()
        };
        let overall = |kind, thresholds| mean(&by_class(kind, thresholds).into_iter().flatten().collect::<Vec<_>>());
        Scores {
            box_ap: overall(0, THRESHOLDS),
            box_ap50: overall(0, 1),
            mask_ap: overall(1, THRESHOLDS),
            mask_ap50: overall(1, 1),
            box_ap_by_class: by_class(0, THRESHOLDS),
            mask_ap_by_class: by_class(1, THRESHOLDS),
            images: self.added.len(),
        }
    }
}

impl Tally {
    /// At each threshold, for boxes and then for masks.
    fn average_precisions(mut self) -> Option<[[f64; THRESHOLDS]; 2]> {
        self.detections.sort_by(|a, b| b.1.score.total_cmp(&a.1.score).then(a.0.cmp(&b.0)));
        let at = |kind: usize, step: usize| {
            average_precision(self.detections.iter().map(|(_, judged)| judged.verdicts[kind][step]), self.objects)
        };
        (self.objects > 0).then(|| [0, 1].map(|kind| std::array::from_fn(|step| at(kind, step))))
    }
}

/// The mean, over 101 recalls, of the best precision that is reached at that recall or a higher one.
fn average_precision(verdicts: impl Iterator<Item = Verdict>, objects: usize) -> f64 {
    let mut curve: Vec<(f64, f64)> = Vec::new();
    for (seen, verdict) in (1u64..).zip(verdicts.filter(|&verdict| verdict != Verdict::InCrowd)) {
        if verdict == Verdict::Right {
            let right = (curve.len() + 1) as f64;
            curve.push((right / objects as f64, right / seen as f64));
        }
    }
    for at in (1..curve.len()).rev() {
        curve[at - 1].1 = curve[at - 1].1.max(curve[at].1);
    }
    mean(&std::array::from_fn::<_, RECALL_POINTS, _>(|point| {
        let first = curve.partition_point(|&(recall, _)| recall < point as f64 * 0.01);
        curve.get(first).map_or(0.0, |&(_, precision)| precision)
    }))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn check(truth: &Truth, detections: &[Detection], classes: usize) -> Result<()> {
    let Truth { image_name, image_size, objects, crowds } = truth;
    objects.check(image_name, *image_size, classes + 1)?;
    crowds.check(image_name, *image_size, classes + 1)?;
    for (at, detection @ Detection { bbox, label, score, .. }) in detections.iter().enumerate() {
        let fault = if !(1..=classes).contains(&(*label as usize)) {
            format!("its label {label} is not within 1 to {classes}")
        } else if !score.is_finite() || !bbox.iter().all(|edge| edge.is_finite()) {
            format!("its score {score} or its box {bbox:?} is not finite")
        } else if detection.image_size() != *image_size {
            let ([wide, high], [width, height]) = (detection.image_size(), image_size);
            format!("it is for a {wide}x{high} image, not {width}x{height}")
        } else {
            continue;
        };
        return Err(Error::Target { image: image_name.clone(), cause: format!("detection {at}: {fault}") });
    }
    Ok(())
}
