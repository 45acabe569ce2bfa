//! Decoding, suppressing and ranking boxes, in the steps and roundings of `ops::boxes`.

use super::{schema::Element::F32, value::Value};
use crate::ops::boxes::{MAX_LOG_SCALE, Weights, half_sides};

/// The score of a box that is left out.
pub const ABSENT: f32 = f32::MIN;

/// What one head's deltas mean, and which of its boxes stay.
pub struct Selection {
    pub weights: Weights,
    pub min_side: f32,
    /// Boxes must score above it.
    pub min_score: f32,
    pub max_iou: f32,
    pub keep: usize,
}

/// A list of boxes.
#[derive(Clone, Copy)]
pub struct Scored<'g> {
    /// `[N, 4]`
    pub boxes: Value<'g>,
    /// `[N]`
    pub scores: Value<'g>,
}

impl Selection {
    /// Applies `deltas [G, L, 4]` to boxes `[L, 4]`, clips them, and suppresses within each of the `G` groups by
    /// `scores [G, L]`. Gives the survivors, group by group and the best first, and the group of each.
    pub fn survivors<'g>(
        &self,
        from: Value<'g>,
        deltas: Value<'g>,
        scores: Value<'g>,
        limits: Value<'g>,
    ) -> (Scored<'g>, Value<'g>) {
        let boxes = self.decode(from, deltas).max(0.0).min(limits);
        let is_thick = sides(boxes).reduce("ReduceMin").binary("GreaterOrEqual", self.min_side);
        let candidates = is_thick.op("Where", &[scores, scores.constant(ABSENT)], &[]).unsqueeze(1);
        // The op's classes share their boxes, and ours do not. So each group is one of its images, with a single class.
        let [max_iou, min_score] = [self.max_iou, self.min_score].map(|number| boxes.constant([number]));
        let inputs = [candidates, boxes.constant([self.keep as i64]), max_iou, min_score];
        let kept = boxes.op("NonMaxSuppression", &inputs, &[]);
        let groups = kept.gather(1, 0);
        let rows = groups * scores.length(1) + kept.gather(1, 2);
        (Scored { boxes: boxes.reshape([-1, 4]), scores: scores.reshape([-1]) }.pick(rows), groups)
    }

    fn decode<'g>(&self, from: Value<'g>, deltas: Value<'g>) -> Value<'g> {
        let (Weights { shift, scale }, sides) = (self.weights, sides(from));
        let centre = deltas.slice(-1, 0..2) / shift * sides + (from.slice(-1, 0..2) + sides * 0.5);
        let half = (deltas.slice(-1, 2..4) / scale).min(MAX_LOG_SCALE).unary("Exp") * sides * 0.5;
        Value::concat(-1, &[centre - half, centre + half])
    }
}

impl<'g> Scored<'g> {
    pub fn pick(self, rows: Value<'g>) -> Self {
        Self { boxes: self.boxes.gather(0, rows), scores: self.scores.gather(0, rows) }
    }
}

/// The width and the height, `[.., 2]`.
pub fn sides(boxes: Value<'_>) -> Value<'_> {
    boxes.slice(-1, 2..4) - boxes.slice(-1, 0..2)
}

/// The anchors `[L, 4]` with these indices on a level, in the order y, x, ratio.
pub fn anchors<'g>(indices: Value<'g>, level: Value<'g>, size: f32, padded: Value<'g>) -> Value<'g> {
    let corners = half_sides(size).map(|[dx, dy]| [-dx, -dy, dx, dy]);
    let (ratios, width) = (corners.len() as i64, level.length(3));
    let (pixels, strides) = ((indices / ratios).unsqueeze(1), padded / level.lengths(2..4));
    let centres = Value::concat(1, &[pixels / width, pixels % width]) * strides;
    let corners = level.graph.floats(&[corners.len(), 4], corners.as_flattened());
    centres.gather(1, [1, 0, 1, 0]).cast(F32) + corners.gather(0, indices % ratios)
}
