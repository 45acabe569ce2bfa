//! What one tile has seen of an object, and whether another tile's piece is of the same object.

use super::grid::Tile;
use crate::Detection;
use crate::score::box_tree::{around, meet};

/// A model is unsure of the pixels this near a tile's edge, so a mask there is taken from just within them.
const FRINGE: f64 = 3.0;
/// A box that a tile cuts may stop short of the edge by this share of its own length, beyond the fringe.
const SHORTFALL: f64 = 0.05;
/// Masks are compared at this many points each way, whatever their size.
const POINTS: usize = 32;
const SAME_IOU: f64 = 0.5;
/// The share of a branch that lies within its trunk.
const BRANCH_WITHIN: f64 = 0.8;

/// Its boxes are in the scaled photo.
pub(super) struct Piece<'a> {
    pub tile: &'a Tile,
    pub bbox: [f64; 4],
    /// In its tile's pixels.
    pub detection: Detection,
}

impl<'a> Piece<'a> {
    pub fn new(tile: &'a Tile, detection: Detection) -> Self {
        let bbox = std::array::from_fn(|edge| f64::from(detection.bbox[edge]) + tile.window[edge % 2] as f64);
        Self { tile, bbox, detection }
    }

    /// The box with its fringe.
    pub fn reach(&self) -> [f64; 4] {
        grown(self.bbox)
    }

    pub fn area(&self) -> f64 {
        area(self.bbox)
    }

    /// Whether the object may go on beyond the tile.
    pub fn is_cut(&self) -> bool {
        (0..4).any(|edge| outwards(edge) * (self.tile.view[edge] - self.bbox[edge]) <= self.margin(edge))
    }

    /// Whether it lies mostly on a neighbour's side of an overlap, and that neighbour sees all of it.
    pub fn is_seen_better_next_door(&self) -> bool {
        (0..4).any(|edge| {
            let gap = outwards(edge) * (self.bbox[(edge + 2) % 4] - self.tile.unshared[edge]);
            let centre = self.bbox[edge].midpoint(self.bbox[(edge + 2) % 4]);
            outwards(edge) * (centre - self.tile.core[edge]) > 0.0 && gap > self.margin(edge)
        })
    }

    fn margin(&self, edge: usize) -> f64 {
        FRINGE + SHORTFALL * (self.bbox[edge % 2 + 2] - self.bbox[edge % 2])
    }

    /// The mask's probabilities where some x and some y of the scaled photo cross, row by row.
    pub fn probabilities_at(&self, lines: &[Vec<f64>; 2]) -> Vec<f32> {
        let Tile { window, view, .. } = self.tile;
        self.detection.probabilities_at([0, 1].map(|axis| {
            let within = lines[axis].iter().map(|at| at.max(view[axis] + FRINGE).min(view[axis + 2] - FRINGE));
            within.map(|at| (at - window[axis] as f64) as f32).collect()
        }))
    }

    /// Whether two pieces of one tile can be branches of an object that join outside it. Neighbours that touch cannot.
    pub fn can_branch_with(&self, other: &Self) -> bool {
        self.is_cut() && other.is_cut() && !meet(self.reach(), other.bbox)
    }

    /// How sure it is, from 0 to 1, that a piece of another tile is of the same object. Only what both tiles see counts.
    pub fn bond(&self, other: &Self) -> Option<f64> {
        let shared = common(grown(self.tile.view), grown(other.tile.view));
        let parts = [self, other].map(|piece| common(piece.reach(), shared));
        // Boxes that share so little hold masks that do too.
        if area(common(parts[0], parts[1])) <= 0.25 * area(parts[0]).min(area(parts[1])) {
            return None;
        }
        let [own, others, both] = self.count_points(other, around(parts[0], parts[1]));
        let mut iou = both / (own + others - both).max(1.0);
        let same_class = self.detection.label == other.detection.label;
        if same_class && !self.is_cut() && !other.is_cut() {
            // Within one tile, NMS would have taken these for one object, whatever their masks.
            let both = area(common(self.bbox, other.bbox));
            iou = iou.max(both / (self.area() + other.area() - both));
        }
        let scores = [self, other].map(|piece| f64::from(piece.detection.score));
        let (weaker, smaller) = (scores[0].min(scores[1]), if own < others { self } else { other });
        let is_branch = same_class
            && smaller.is_cut()
            && both > BRANCH_WITHIN * own.min(others)
            && 2.0 * weaker >= scores[0].max(scores[1]);
        // A part of an object may well be given another class than the whole.
        (iou >= SAME_IOU || is_branch).then_some(weaker * iou * if same_class { 1.0 } else { 0.5 })
    }

    /// Of a grid of points over `window`: those in this mask, in the other, and in both.
    fn count_points(&self, other: &Self, window: [f64; 4]) -> [f64; 3] {
        let along = |axis: usize, at: usize| {
            window[axis] + (window[axis + 2] - window[axis]) * (at as f64 + 0.5) / POINTS as f64
        };
        let lines = [0, 1].map(|axis| (0..POINTS).map(|at| along(axis, at)).collect());
        let mut counts = [0_u32; 3];
        for (own, others) in self.probabilities_at(&lines).into_iter().zip(other.probabilities_at(&lines)) {
            let [own, others] = [u32::from(own > 0.5), u32::from(others > 0.5)];
            counts = [counts[0] + own, counts[1] + others, counts[2] + own * others];
        }
        counts.map(f64::from)
    }
}

/// The sign of a step out of a box, across this edge.
fn outwards(edge: usize) -> f64 {
    if edge < 2 { -1.0 } else { 1.0 }
}

fn grown(bbox: [f64; 4]) -> [f64; 4] {
    std::array::from_fn(|edge| bbox[edge] + outwards(edge) * FRINGE)
}

/// Inverted if they share nothing.
pub(super) fn common(a: [f64; 4], b: [f64; 4]) -> [f64; 4] {
    [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]
}

fn area([x1, y1, x2, y2]: [f64; 4]) -> f64 {
    (x2 - x1).max(0.0) * (y2 - y1).max(0.0)
}
