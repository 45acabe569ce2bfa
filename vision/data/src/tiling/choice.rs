//! The scale that suits a data set's objects.

use rayon::prelude::*;

use super::Tiling;
use crate::{Dataset, Resize, Result};

/// The smallest anchor's side, which small objects are brought to.
const ANCHOR: f32 = 32.0;
/// An object of less matches no anchor well, and has under five cells a side on the finest map.
const TOO_SMALL: f32 = 20.0;
/// Tiles cost more to score, so they must show the objects at least this many times as large.
const WORTH_TILES: f32 = 1.5;
/// Enlarging adds no detail, and the tiles grow with its square.
const MAX_SCALE: f32 = 2.0;
const MIN_OVERLAP: usize = 64;

/// Of a data set's boxes, in the photos' own pixels.
struct Sizes {
    /// The side of a square of each one's area.
    sides: Vec<f32>,
    lengths: Vec<f32>,
    /// What the usual resize multiplies each by.
    factors: Vec<f32>,
}

impl Tiling {
    /// Tiles of `side` for a data set whose objects are too small in whole photos of that [size](Resize::new): a
    /// quarter of them under 20 px. `None` if they are not, or if [`fit`](Self::fit) would not show them 1.5 times as
    /// large. It reads the labels alone.
    pub fn choose(dataset: &dyn Dataset, side: usize) -> Result<Option<Self>> {
        let sizes = Sizes::of(dataset, side)?;
        let (tiling, resized) = (sizes.fit(side, None), sizes.small_when_resized());
        let tiled = quantile(&sizes.sides, 0.25) * tiling.scale;
        Ok((!sizes.sides.is_empty() && resized < TOO_SMALL && tiled >= WORTH_TILES * resized).then_some(tiling))
    }

    /// The tiles of `side` that suit a data set. Unless it is given, the scale brings three quarters of the objects to
    /// 32 px or more, but is at most 2, and keeps nine in ten within half a tile. The overlap holds 98% of them whole,
    /// with a quarter to spare, as far as half a tile can.
    pub fn fit(dataset: &dyn Dataset, side: usize, scale: Option<f32>) -> Result<Self> {
        Ok(Sizes::of(dataset, side)?.fit(side, scale))
    }

    /// The size in pixels that a quarter of the objects are under: in the photos, and in whole photos of the
    /// [size](Resize::new) `side`.
    pub fn small_objects(dataset: &dyn Dataset, side: usize) -> Result<[f32; 2]> {
        let sizes = Sizes::of(dataset, side)?;
        Ok([quantile(&sizes.sides, 0.25), sizes.small_when_resized()])
    }

    /// How many crops an epoch takes of a photo of this size: as many as have its area once it is scaled.
    pub fn crops(&self, photo_size: [usize; 2]) -> usize {
        let [across, down] = self.scaled(photo_size).map(|side| side.max(self.side));
        (across * down).div_ceil(self.side * self.side)
    }
}

impl Sizes {
    fn of(dataset: &dyn Dataset, side: usize) -> Result<Self> {
        let boxes = |index| dataset.truth(index).map(|truth| (truth.image_size, truth.objects.boxes));
        let mut sizes = Self { sides: Vec::new(), lengths: Vec::new(), factors: Vec::new() };
        for (photo, boxes) in (0..dataset.len()).into_par_iter().map(boxes).collect::<Result<Vec<_>>>()? {
            let resized = Resize::new(side).apply(photo);
            let factor = resized[0].max(resized[1]) as f32 / photo[0].max(photo[1]) as f32;
            for [width, height] in boxes.into_iter().map(|[x1, y1, x2, y2]| [x2 - x1, y2 - y1]) {
                sizes.sides.push((width * height).sqrt());
                sizes.lengths.push(width.max(height));
                sizes.factors.push(factor);
            }
        }
        Ok(sizes)
    }

    fn small_when_resized(&self) -> f32 {
        quantile(&Vec::from_iter(self.sides.iter().zip(&self.factors).map(|(side, factor)| side * factor)), 0.25)
    }

    fn fit(&self, side: usize, scale: Option<f32>) -> Tiling {
        let for_small = ANCHOR / quantile(&self.sides, 0.25);
        let for_large = (side / 2) as f32 / quantile(&self.lengths, 0.9);
        let scale = scale.unwrap_or(match for_small.min(for_large).min(MAX_SCALE) {
            // Near enough to spare resampling.
            0.85..1.15 => 1.0,
            scale => (scale * 100.0).round().max(1.0) / 100.0,
        });
        let longest = (1.25 * scale * quantile(&self.lengths, 0.98)).min(side as f32) as usize;
        Tiling { scale, side, overlap: longest.next_multiple_of(16).max(MIN_OVERLAP).min(side / 2) }
    }
}

/// Without any objects, they count as having an anchor's size.
fn quantile(values: &[f32], share: f32) -> f32 {
    if values.is_empty() {
        return ANCHOR;
    }
    let at = ((values.len() - 1) as f32 * share).round() as usize;
    *values.to_vec().select_nth_unstable_by(at.min(values.len() - 1), f32::total_cmp).1
}
