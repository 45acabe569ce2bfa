//! COCO's average precision and recall, for boxes and for masks.

pub(crate) mod box_tree;
mod matching;
mod tally;

use std::collections::HashSet;

use crate::{Dataset, Detection, Error, Result, Truth};
pub(crate) use matching::{PhotoMatches, Region, Shape};
pub use tally::Scores;
pub(crate) use tally::Tally;

/// COCO's cap on the detections in a photo.
pub const COCO_DETECTIONS: usize = 100;
/// The most that a model can give in an image, or in each tile of one.
pub const MAX_DETECTIONS: usize = 4096;

/// The cap on detections for photos with up to `objects` objects. It is COCO's if that can find them all, so that the
/// figures compare with others'. Otherwise it is twice their number, since wrong detections take places too.
pub fn detections_for(objects: usize) -> usize {
    if objects <= COCO_DETECTIONS { COCO_DETECTIONS } else { objects.saturating_mul(2).min(MAX_DETECTIONS) }
}

/// Scores detections against a data set as pycocotools does. It keeps about 100 bytes a detection, and no masks.
pub struct Scorer<'a> {
    dataset: &'a dyn Dataset,
    most_detections: usize,
    added: HashSet<usize>,
    tally: Tally,
}

impl<'a> Scorer<'a> {
    /// A scorer that has seen no photo yet.
    pub fn new(dataset: &'a dyn Dataset) -> Self {
        Self { dataset, most_detections: COCO_DETECTIONS, added: HashSet::new(), tally: Tally::new(dataset.classes()) }
    }

    /// How many of a photo's detections of one class count; 100 by default, as in COCO.
    #[must_use]
    pub fn most_detections(self, most_detections: usize) -> Self {
        Self { most_detections, ..self }
    }

    /// Takes all the detections in photo `index`, in the photo's own pixels. Photos may come in any order, and only
    /// those added count: add one without detections too. Panics on an index that is out of range or was added before.
    #[track_caller]
    pub fn add(&mut self, index: usize, detections: &[Detection]) -> Result<()> {
        assert!(index < self.dataset.len(), "Scorer::add: there is no photo {index} among {}", self.dataset.len());
        assert!(!self.added.contains(&index), "Scorer::add: photo {index} was added before");
        let truth = self.dataset.truth(index)?;
        check(&truth, detections, self.dataset.classes().len())?;
        let shape = |detection: &Detection| {
            let (bbox, mask) = (by_sides(detection.bbox), detection.mask());
            let areas = [bbox[2] * bbox[3], mask.area() as f64];
            Ok(Shape::new(bbox, Some(mask), areas))
        };
        let key = |detection: &Detection| (detection.label as usize - 1, detection.score.into());
        self.tally.add(index, PhotoMatches::new(&regions(truth), detections, key, shape, self.most_detections)?);
        self.added.insert(index);
        Ok(())
    }

    /// The scores of the photos that were added.
    pub fn finish(self) -> Scores {
        self.tally.finish(true)
    }
}

fn by_sides(bbox: [f32; 4]) -> [f64; 4] {
    let [x1, y1, x2, y2] = bbox.map(f64::from);
    [x1, y1, (x2 - x1).max(0.0), (y2 - y1).max(0.0)]
}

fn regions(Truth { objects, crowds, areas, .. }: Truth) -> Vec<Region> {
    let mut regions = Vec::new();
    for (target, crowd) in [(objects, false), (crowds, true)] {
        for (at, mask) in target.masks.into_iter().enumerate() {
            let area = areas.get(at).filter(|_| !crowd).copied().unwrap_or_else(|| mask.area() as f64);
            let shape = Shape::new(by_sides(target.boxes[at]), Some(mask), [area; 2]);
            regions.push(Region { shape, class: target.labels[at] as usize - 1, crowd });
        }
    }
    regions
}

fn check(truth: &Truth, detections: &[Detection], classes: usize) -> Result<()> {
    let Truth { image_name, image_size, objects, crowds, .. } = truth;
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
