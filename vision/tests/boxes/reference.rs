//! The ops' definitions, one image at a time and as plainly as they can be written.

pub type Quad = [f32; 4];

pub const ANCHOR_WEIGHTS: Quad = [1.0; 4];
pub const ROI_WEIGHTS: Quad = [10.0, 10.0, 5.0, 5.0];

/// A box that competes with the others of its group: a level or a class.
#[derive(Clone, Copy, Debug)]
pub struct Scored {
    pub corners: Quad,
    pub score: f32,
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matched {
    Object(usize),
    Background,
    Neither,
}

fn side(corners: Quad, axis: usize) -> f32 {
    corners[axis + 2] - corners[axis]
}

fn centre(corners: Quad, axis: usize) -> f32 {
    corners[axis] + side(corners, axis) / 2.0
}

pub fn iou(a: Quad, b: Quad) -> f32 {
    let shared = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
    let intersection = shared(0) * shared(1);
    intersection / (side(a, 0) * side(a, 1) + side(b, 0) * side(b, 1) - intersection)
}

pub fn anchors(grids: &[[usize; 2]], sizes: &[f32], padded: [usize; 2]) -> Vec<Quad> {
    let mut anchors = Vec::new();
    for (&[height, width], &size) in grids.iter().zip(sizes) {
        for row in 0..height {
            for column in 0..width {
                for ratio in [0.5_f32, 1.0, 2.0] {
                    let (x, y) = ((column * (padded[1] / width)) as f32, (row * (padded[0] / height)) as f32);
                    let dx = (size / ratio.sqrt() / 2.0).round_ties_even();
                    let dy = (size * ratio.sqrt() / 2.0).round_ties_even();
                    anchors.push([x - dx, y - dy, x + dx, y + dy]);
                }
            }
        }
    }
    anchors
}

/// The decoded and clipped box, unless it is too thin.
pub fn decode(from: Quad, deltas: &[f32], weights: Quad, [height, width]: [f32; 2], min_side: f32) -> Option<Quad> {
    let mut corners = [0.0; 4];
    for (axis, limit) in [width, height].into_iter().enumerate() {
        let middle = centre(from, axis) + deltas[axis] / weights[axis] * side(from, axis);
        let growth = (deltas[axis + 2] / weights[axis + 2]).clamp(f32::NEG_INFINITY, 62.5_f32.ln()).exp();
        corners[axis] = (middle - side(from, axis) * growth / 2.0).clamp(0.0, limit);
        corners[axis + 2] = (middle + side(from, axis) * growth / 2.0).clamp(0.0, limit);
    }
    (side(corners, 0) >= min_side && side(corners, 1) >= min_side).then_some(corners)
}

pub fn encode(from: Quad, to: Quad, weights: Quad) -> Quad {
    let shift = |axis| (centre(to, axis) - centre(from, axis)) / side(from, axis);
    let growth = |axis| (side(to, axis) / side(from, axis)).ln();
    [weights[0] * shift(0), weights[1] * shift(1), weights[2] * growth(0), weights[3] * growth(1)]
}

/// Greedy suppression within groups. Among equal scores, the earlier box wins.
pub fn best_survivors(mut boxes: Vec<Scored>, max_iou: f32, keep: usize) -> Vec<Scored> {
    boxes.sort_by(|a, b| b.score.partial_cmp(&a.score).unwrap());
    let mut kept: Vec<Scored> = Vec::new();
    for next in boxes {
        let covers = |better: &Scored| better.group == next.group && iou(better.corners, next.corners) > max_iou;
        if kept.len() < keep && !kept.iter().any(covers) {
            kept.push(next);
        }
    }
    kept
}

/// Matches through the whole matrix of IoUs.
pub fn match_boxes(boxes: &[Quad], objects: &[Quad], [low, high]: [f32; 2], rescue: bool) -> Vec<Matched> {
    let largest = |values: &[f32]| values.iter().copied().fold(0.0, f32::max);
    let matrix: Vec<Vec<f32>> = objects.iter().map(|&a| boxes.iter().map(|&b| iou(a, b)).collect()).collect();
    let row_maxima: Vec<f32> = matrix.iter().map(|row| largest(row)).collect();
    let match_one = |index: usize| {
        let column: Vec<f32> = matrix.iter().map(|row| row[index]).collect();
        let best = largest(&column);
        if best >= high || (rescue && column.iter().zip(&row_maxima).any(|(a, b)| a == b)) {
            Matched::Object(column.iter().position(|&value| value == best).unwrap())
        } else if best < low {
            Matched::Background
        } else {
            Matched::Neither
        }
    };
    (0..boxes.len()).map(match_one).collect()
}
