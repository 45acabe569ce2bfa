//! Fills polygons with exactly the pixels that pycocotools gives them.
//!
//! It snaps the corners to a grid five times finer than the pixels, walks each edge over that grid, and inverts a
//! column of pixels wherever the walk crosses the column's centre. Here the crossings are found without the walk.

use std::ops::Range;

use super::{Canvas, Mask, first_where};
use crate::photo::check_size;
use crate::{Error, Result};

const FINE: i64 = 5;
const MAX_COORDINATE: f64 = 1e6;
/// Drawing takes a step for each column that an edge crosses, and for each 32 pixels of each polygon's window.
const MAX_STEPS: usize = 1 << 26;

impl Mask {
    /// The union of polygons given as `x, y, x, y, ...`, rasterised as pycocotools does.
    pub fn from_polygons(image_size: [usize; 2], polygons: &[impl AsRef<[f64]>]) -> Result<Self> {
        check_size(image_size).map_err(Error::Mask)?;
        let outlines = polygons.iter().map(|polygon| snap(polygon.as_ref())).collect::<Result<Vec<_>>>()?;
        if outlines.iter().map(|outline| steps(outline, image_size)).sum::<usize>() > MAX_STEPS {
            return Err(Error::Mask(format!("drawing the polygons is past the limit of {MAX_STEPS} steps")));
        }
        if let [outline] = &outlines[..] {
            return Ok(fill(outline, image_size));
        }
        let mut union = Canvas::around(outlines.iter().map(|outline| window(outline, image_size)));
        for outline in &outlines {
            union.paint(&fill(outline, image_size));
        }
        Ok(union.finish(image_size))
    }
}

fn snap(polygon: &[f64]) -> Result<Vec<[i64; 2]>> {
    let (corners, []) = polygon.as_chunks::<2>() else {
        return Err(Error::Mask(format!("a polygon has {} coordinates, which is not x, y pairs", polygon.len())));
    };
    if let Some(wild) = polygon.iter().find(|value| !(-MAX_COORDINATE..=MAX_COORDINATE).contains(*value)) {
        return Err(Error::Mask(format!("the polygon coordinate {wild:e} is not within ±{MAX_COORDINATE}")));
    }
    Ok(corners.iter().map(|corner| corner.map(|value| (FINE as f64 * value + 0.5) as i64)).collect())
}

/// The first of `count` pixels whose centre lies beyond a fine coordinate, or `count`.
fn pixel_after(fine: i64, count: usize) -> usize {
    (fine + FINE / 2).div_euclid(FINE).clamp(0, count as i64) as usize
}

fn pixels_between(ends: impl Iterator<Item = i64> + Clone, count: usize) -> Range<usize> {
    pixel_after(ends.clone().min().unwrap_or(0), count)..pixel_after(ends.max().unwrap_or(0), count)
}

fn window(outline: &[[i64; 2]], image_size: [usize; 2]) -> [usize; 4] {
    let [columns, rows] =
        [0, 1].map(|axis| pixels_between(outline.iter().map(|corner| corner[axis]), image_size[axis]));
    [columns.start, rows.start, columns.len(), rows.len()]
}

fn steps(outline: &[[i64; 2]], image_size: [usize; 2]) -> usize {
    let [_, _, width, height] = window(outline, image_size);
    let columns = outline.windows(2).map(|edge| ((edge[1][0] - edge[0][0]).abs() / FINE) as usize);
    columns.map(|columns| columns.min(width)).sum::<usize>() + width.div_ceil(32) * height
}

fn fill(outline: &[[i64; 2]], image_size: [usize; 2]) -> Mask {
    let edges = outline.iter().zip(outline.iter().cycle().skip(1));
    let crossings = edges.flat_map(|(&from, &to)| {
        pixels_between([from[0], to[0]].into_iter(), image_size[0])
            .map(move |x| [x, pixel_after(crossing(from, to, x as i64 * FINE + FINE / 2), image_size[1])])
    });
    Canvas::from_crossings(crossings, window(outline, image_size)).finish(image_size)
}

/// The upper fine row of the step in which an edge passes between the fine columns `x` and `x + 1`.
fn crossing(from: [i64; 2], to: [i64; 2], x: i64) -> i64 {
    let along = usize::from((to[0] - from[0]).abs() < (to[1] - from[1]).abs());
    let (start, end) = if from[along] <= to[along] { (from, to) } else { (to, from) };
    let steps = end[along] - start[along];
    let slope = (end[1 - along] - start[1 - along]) as f64 / steps as f64;
    let across = |step: i64| (start[1 - along] as f64 + slope * step as f64 + 0.5) as i64;
    if along == 0 {
        across(x - start[0]).min(across(x + 1 - start[0]))
    } else {
        let passed = first_where(1..steps as usize, |step| (across(step as i64) > x) == (slope > 0.0));
        start[1] + passed as i64 - 1
    }
}
