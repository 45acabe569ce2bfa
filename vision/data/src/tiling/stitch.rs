//! One detection from the pieces of an object that no tile sees whole.

use std::collections::BTreeMap;

use super::piece::{Piece, common};
use crate::Detection;

/// The most cells that a side of the mask's grid has.
const MAX_SIDE: usize = 1024;

/// The union of the masks, over `bbox`, with the class and the mean score that the pieces give by their areas. The
/// caller places it in the photo.
pub(super) fn stitch(pieces: &[Piece], bbox: [f64; 4]) -> Detection {
    let weight = |piece: &Piece| piece.area() * f64::from(piece.detection.score);
    let mut votes = BTreeMap::<u32, f64>::new();
    pieces.iter().for_each(|piece| *votes.entry(piece.detection.label).or_default() += weight(piece));
    let (&label, _) = votes.iter().max_by(|a, b| a.1.total_cmp(b.1)).expect("there are pieces");
    let score = votes.values().sum::<f64>() / pieces.iter().map(Piece::area).sum::<f64>().max(f64::MIN_POSITIVE);

    let side = grid_side(pieces, bbox);
    let cell = [0, 1].map(|axis| (bbox[axis + 2] - bbox[axis]) / side as f64);
    let centre = |axis: usize, at: usize| bbox[axis] + (at as f64 + 0.5) * cell[axis];
    let mut grid = vec![0.0_f32; side * side];
    for piece in pieces {
        let covered = common(piece.reach(), piece.tile.view);
        let [left, top, right, bottom] =
            [0, 1, 2, 3].map(|edge| (((covered[edge] - bbox[edge % 2]) / cell[edge % 2]).round() as usize).min(side));
        let lines =
            [(0, left..right), (1, top..bottom)].map(|(axis, cells)| cells.map(|at| centre(axis, at)).collect());
        let places = (top..bottom).flat_map(|y| y * side + left..y * side + right);
        places.zip(piece.probabilities_at(&lines)).for_each(|(at, value)| grid[at] = grid[at].max(value));
    }
    Detection::new([0.0; 4], label, score as f32, grid, [0; 2])
}

/// Twice as fine as the largest piece's grid, so that resampling loses little.
fn grid_side(pieces: &[Piece], bbox: [f64; 4]) -> usize {
    let largest = pieces.iter().max_by(|a, b| a.area().total_cmp(&b.area())).expect("there are pieces");
    let [across, down] =
        [0, 1].map(|axis| (bbox[axis + 2] - bbox[axis]) / (largest.bbox[axis + 2] - largest.bbox[axis]));
    let own = largest.detection.probabilities().len().isqrt();
    ((2.0 * own as f64 * across.max(down)) as usize).clamp(1, MAX_SIDE)
}
