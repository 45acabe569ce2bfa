//! COCO's greedy matching of one photo's detections to its objects.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rayon::prelude::*;

use super::box_tree::{BoxTree, around};
use crate::{Mask, Result};

/// The IoU thresholds 0.5, 0.55, ... 0.95.
pub(super) const THRESHOLDS: usize = 10;
/// The areas of all, small, medium and large objects. An area on a border is in both.
pub(super) const SIZES: [RangeInclusive<f64>; 4] = [0.0..=1e10, 0.0..=1024.0, 1024.0..=9216.0, 9216.0..=1e10];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    TruePositive,
    FalsePositive,
    /// In a crowd, or of another size.
    Ignored,
}

pub(super) struct MatchedDetection {
    pub(super) score: f64,
    /// Among its photo's detections of its class, from 0.
    pub(super) rank: usize,
    /// By kind (box, then mask), size and threshold.
    pub(super) outcomes: [[[Outcome; THRESHOLDS]; SIZES.len()]; 2],
}

pub(crate) struct Shape {
    /// Left, top, width and height.
    bbox: [f64; 4],
    /// With the number of its pixels.
    mask: Option<(Mask, f64)>,
    /// What sorts it by size: as a box, then as a mask.
    areas: [f64; 2],
}

impl Shape {
    pub(crate) fn new(bbox: [f64; 4], mask: Option<Mask>, areas: [f64; 2]) -> Self {
        Self { bbox, mask: mask.map(|mask| (mask.clone(), mask.area() as f64)), areas }
    }

    /// Around both the box and the mask, as `[x1, y1, x2, y2]`.
    fn bounds(&self) -> [f64; 4] {
        let [left, top, width, height] = self.bbox;
        let bbox = [left, top, left + width, top + height];
        let mask = self.mask.as_ref().filter(|(_, area)| *area > 0.0);
        mask.map_or(bbox, |(mask, _)| around(bbox, mask.bbox().map(f64::from)))
    }

    /// The box's and the mask's. Against a crowd, it is the share of this shape that lies inside.
    fn ious(&self, Region { shape: other, crowd, .. }: &Region) -> [f64; 2] {
        let iou = |shared: f64, own: f64, other: f64| {
            if shared > 0.0 { shared / if *crowd { own } else { own + other - shared } } else { 0.0 }
        };
        let (a, b) = (self.bbox, other.bbox);
        let shared = |axis: usize| ((a[axis] + a[axis + 2]).min(b[axis] + b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
        let masks = self.mask.as_ref().zip(other.mask.as_ref());
        [
            iou(shared(0) * shared(1), a[2] * a[3], b[2] * b[3]),
            masks.map_or(0.0, |((a, own), (b, other))| iou(a.overlap(b) as f64, *own, *other)),
        ]
    }
}

/// A true object or crowd.
pub(crate) struct Region {
    pub(crate) shape: Shape,
    /// Counted from 0.
    pub(crate) class: usize,
    pub(crate) crowd: bool,
}

impl Region {
    fn counts_in(&self, size: usize) -> bool {
        !self.crowd && SIZES[size].contains(&self.shape.areas[0])
    }
}

/// What one photo adds to the scores: for each class in it, the objects of each size and the detections.
pub(crate) struct PhotoMatches(pub(super) Vec<(usize, [usize; SIZES.len()], Vec<MatchedDetection>)>);

impl PhotoMatches {
    /// `key` gives a detection's class and score. Only the best `most` of a class are asked for their `shape`.
    pub(crate) fn new<D: Sync>(
        regions: &[Region],
        detections: &[D],
        key: impl Fn(&D) -> (usize, f64) + Sync,
        shape: impl Fn(&D) -> Result<Shape> + Sync,
        most: usize,
    ) -> Result<Self> {
        let mut classes = BTreeMap::<usize, (Vec<&Region>, Vec<&D>)>::new();
        regions.iter().for_each(|region| classes.entry(region.class).or_default().0.push(region));
        detections.iter().for_each(|detection| classes.entry(key(detection).0).or_default().1.push(detection));
        let match_class = |(class, (regions, mut found)): (usize, (Vec<&Region>, Vec<&D>))| {
            found.sort_by(|a, b| key(b).1.total_cmp(&key(a).1));
            found.truncate(most);
            let tree = BoxTree::new(regions.iter().map(|region| region.shape.bounds()));
            let compared: Vec<_> =
                found.par_iter().map(|one| Ok(compare(key(one).1, &shape(one)?, &regions, &tree))).collect();
            let objects = std::array::from_fn(|size| regions.iter().filter(|region| region.counts_in(size)).count());
            Ok((class, objects, match_greedily(compared.into_iter().collect::<Result<_>>()?, &regions)))
        };
        classes.into_iter().map(match_class).collect::<Result<_>>().map(Self)
    }
}

/// A detection without its mask.
struct Candidate {
    score: f64,
    areas: [f64; 2],
    /// The regions that pass the lowest threshold, by index and with their IoUs.
    near: Vec<(usize, [f64; 2])>,
}

/// Rounded as numpy's linspace rounds it, for IoUs that sit on a threshold.
fn threshold(step: usize) -> f64 {
    step as f64 * ((0.95 - 0.5) / 9.0) + 0.5
}

fn compare(score: f64, shape: &Shape, regions: &[&Region], tree: &BoxTree) -> Candidate {
    let ious = tree.near(shape.bounds()).into_iter().map(|at| (at, shape.ious(regions[at])));
    Candidate {
        score,
        areas: shape.areas,
        near: ious.filter(|(_, ious)| ious[0].max(ious[1]) >= threshold(0)).collect(),
    }
}

/// `found` comes best first.
fn match_greedily(found: Vec<Candidate>, regions: &[&Region]) -> Vec<MatchedDetection> {
    let mut taken = vec![[[[false; THRESHOLDS]; SIZES.len()]; 2]; regions.len()];
    let mut outcome = |one: &Candidate, kind: usize, size: usize, step: usize| {
        let free = one.near.iter().filter(|(at, ious)| !taken[*at][kind][size][step] && ious[kind] >= threshold(step));
        // Any object that counts comes before any that does not, and the last of equals wins.
        let counts = |at: usize| regions[at].counts_in(size);
        match free.max_by(|a, b| counts(a.0).cmp(&counts(b.0)).then(a.1[kind].total_cmp(&b.1[kind]))) {
            Some(&(at, _)) => {
                taken[at][kind][size][step] = !regions[at].crowd;
                if counts(at) { Outcome::TruePositive } else { Outcome::Ignored }
            }
            None if SIZES[size].contains(&one.areas[kind]) => Outcome::FalsePositive,
            None => Outcome::Ignored,
        }
    };
    let match_class = |(rank, one): (usize, &Candidate)| {
        use std::array::from_fn;
        let outcomes = from_fn(|kind| from_fn(|size| from_fn(|step| outcome(one, kind, size, step))));
        MatchedDetection { score: one.score, rank, outcomes }
    };
    found.iter().enumerate().map(match_class).collect()
}
