//! Fills polygons with exactly the pixels that pycocotools gives them.
//!
//! It snaps the corners to a grid five times finer than the pixels, walks each edge over that grid, and inverts a
//! column of pixels wherever the walk crosses the column's centre. Here the crossings are found without the walk.

use std::ops::Range;

use super::{Canvas, Footprint, Mask};
use crate::photo::check_size;
use crate::{Error, Result};

const FINE: i64 = 5;
const MAX_COORDINATE: f64 = 1e6;
/// Drawing takes a step for each column that an edge crosses, and for each 32 pixels of each polygon's window.
pub(super) const MAX_STEPS: usize = 1 << 26;

impl Mask {
    /// The union of polygons given as `x, y, x, y, ...`, rasterised as pycocotools does.
    pub fn from_polygons(image_size: [usize; 2], polygons: &[impl AsRef<[f64]>]) -> Result<Self> {
        Ok(Self::from_canvas(&draw(image_size, polygons)?, image_size))
    }
}

impl Footprint {
    pub(crate) fn of_polygons(image_size: [usize; 2], polygons: &[Vec<f64>]) -> Result<Self> {
        Ok(draw(image_size, polygons)?.footprint())
    }
}

fn draw(image_size: [usize; 2], polygons: &[impl AsRef<[f64]>]) -> Result<Canvas> {
    check_size(image_size).map_err(Error::Mask)?;
    let placed = |corners: Vec<[i64; 2]>| (window(&corners, image_size), corners);
    let outlines = polygons.iter().map(|polygon| snap(polygon.as_ref()).map(placed)).collect::<Result<Vec<_>>>()?;
    if outlines.iter().map(|(window, corners)| steps(corners, *window)).sum::<usize>() > MAX_STEPS {
        return Err(Error::Mask(format!("drawing the polygons is past the limit of {MAX_STEPS} steps")));
    }
    if let [(window, corners)] = &outlines[..] {
        return Ok(fill(corners, *window, image_size));
    }
    let mut union = Canvas::around(outlines.iter().map(|(window, _)| *window));
    for (window, corners) in &outlines {
        let part = Mask::from_canvas(&fill(corners, *window, image_size), image_size);
        union.paint(part.window, |x, y| part.word(x, y));
    }
    Ok(union)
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

fn steps(outline: &[[i64; 2]], [_, _, width, height]: [usize; 4]) -> usize {
    let columns = outline.windows(2).map(|edge| ((edge[1][0] - edge[0][0]).abs() / FINE) as usize);
    columns.map(|columns| columns.min(width)).sum::<usize>() + width.div_ceil(32) * height
}

fn fill(outline: &[[i64; 2]], window: [usize; 4], [width, height]: [usize; 2]) -> Canvas {
    let edges = outline.iter().zip(outline.iter().cycle().skip(1));
    let crossings = edges.flat_map(|(&from, &to)| {
        let edge = Edge::new(from, to);
        let columns = pixel_after(from[0].min(to[0]), width)..pixel_after(from[0].max(to[0]), width);
        columns.map(move |x| [x, pixel_after(edge.crossing(x as i64 * FINE + FINE / 2), height)])
    });
    Canvas::from_crossings(crossings, window)
}

/// The walk along an edge: one fine step at a time on its longer axis, from the lower end.
struct Edge {
    is_steep: bool,
    start: [i64; 2],
    steps: i64,
    slope: f64,
    steps_per_column: f64,
}

impl Edge {
    fn new(from: [i64; 2], to: [i64; 2]) -> Self {
        let is_steep = (to[0] - from[0]).abs() < (to[1] - from[1]).abs();
        let along = usize::from(is_steep);
        let (start, end) = if from[along] <= to[along] { (from, to) } else { (to, from) };
        let steps = end[along] - start[along];
        let slope = (end[1 - along] - start[1 - along]) as f64 / steps as f64;
        Self { is_steep, start, steps, slope, steps_per_column: slope.recip() }
    }

    /// The upper fine row of the step that passes between the fine columns `x` and `x + 1`.
    #[inline]
    fn crossing(&self, x: i64) -> i64 {
        let Self { is_steep, start, steps, slope, steps_per_column } = *self;
        let across = |step: i64| (start[usize::from(!is_steep)] as f64 + slope * step as f64 + 0.5) as i64;
        if !is_steep {
            return across(x - start[0] + i64::from(slope < 0.0));
        }
        // Rounding can put the walk a step off the line, so the line only gives the first guess.
        let has_passed = |step: i64| (across(step) > x) == (slope > 0.0);
        let mut step = ((((x - start[0]) as f64 + 0.5) * steps_per_column) as i64 + 1).clamp(1, steps);
        while step > 1 && has_passed(step - 1) {
            step -= 1;
        }
        while step < steps && !has_passed(step) {
            step += 1;
        }
        start[1] + step - 1
    }
}
