//! Masks as polygons that a person can edit: close to the pixels, with few corners.

use super::trace::{Border, trace};
use crate::Mask;

pub(super) type Polygon = Vec<[f64; 2]>;

/// How far a polygon may stray from its border, in pixels, or as a share of the root of its area if that is more.
const TOLERANCE: f64 = 0.6;
const RELATIVE_TOLERANCE: f64 = 0.003;
/// How much of its area it may gain or lose. This keeps thin and tiny shapes.
const AREA_TOLERANCE: f64 = 0.02;
/// Straight runs of this length meet in a real corner, and not in a stair of a slope.
const WALL: i64 = 3;

/// A polygon for each piece of a mask, the largest first. A cut of no width leads to each hole and round it.
///
/// Pixel (x, y) spans x to x + 1 and y to y + 1, as in [`Mask::from_polygons`].
pub fn polygons(mask: &Mask) -> Vec<Vec<[f64; 2]>> {
    let pieces = trace(mask).into_iter().map(|borders| join(borders.iter().map(fit).collect()));
    let mut pieces: Vec<_> = pieces.map(|polygon| (area(&polygon), polygon)).collect();
    pieces.sort_by(|a, b| b.0.total_cmp(&a.0));
    pieces.into_iter().map(|(_, polygon)| polygon).collect()
}

/// One polygon, which leaves the first for each of the others and comes back the same way.
pub(super) fn join(polygons: Vec<Polygon>) -> Polygon {
    let Some((trunk, others)) = polygons.split_first() else { return Vec::new() };
    let nearest = |polygon: &Polygon, to: [f64; 2]| {
        let distances = polygon.iter().map(|&point| squared_distance(point, [to, to])).enumerate();
        distances.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(at, _)| at)
    };
    let mut detours: Vec<Polygon> = trunk.iter().map(|&point| vec![point]).collect();
    for other in others {
        let entry = nearest(other, trunk[nearest(trunk, other[0])]);
        let exit = nearest(trunk, other[entry]);
        detours[exit].extend(other[entry..].iter().chain(&other[..=entry]).chain([&trunk[exit]]));
    }
    detours.concat()
}

fn fit(border: &Border) -> Polygon {
    let exact: Polygon = border.iter().map(|corner| corner.map(|at| at as f64)).collect();
    let (smooth, pixels) = (bevel(border), area(&exact));
    let loosest = TOLERANCE.max(RELATIVE_TOLERANCE * pixels.sqrt());
    let mut tries = [1.0, 0.7, 0.5, 0.25].into_iter().map(|share| simplify(&smooth, share * loosest));
    tries.find(|polygon| (area(polygon) - pixels).abs() <= AREA_TOLERANCE * pixels).unwrap_or(exact)
}

/// Cuts each stair's corner off, halfway along the pixel edges that meet there.
fn bevel(border: &Border) -> Polygon {
    let mut polygon = Vec::new();
    for (at, corner) in border.iter().enumerate() {
        let ends = [at + border.len() - 1, at + 1].map(|end| border[end % border.len()]);
        let runs = ends.map(|end| [end[0] - corner[0], end[1] - corner[1]]);
        let step = if runs.iter().all(|[dx, dy]| (dx + dy).abs() >= WALL) { 0.0 } else { 0.5 };
        polygon.extend(runs.map(|run| [0, 1].map(|axis| corner[axis] as f64 + step * run[axis].signum() as f64)));
    }
    polygon.dedup();
    polygon
}

/// Douglas and Peucker's way: a chord keeps the point that is farthest from it, unless that is within the tolerance.
fn simplify(polygon: &Polygon, tolerance: f64) -> Polygon {
    let mut is_kept = Vec::from_iter((0..polygon.len()).map(|at| at == 0));
    let mut chords = vec![(0, polygon.len())];
    while let Some((from, to)) = chords.pop() {
        let chord = [polygon[from], polygon[to % polygon.len()]];
        let farthest =
            (from + 1..to).map(|at| (at, squared_distance(polygon[at], chord))).max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((at, _)) = farthest.filter(|&(_, distance)| distance > tolerance * tolerance) {
            is_kept[at] = true;
            chords.extend([(from, at), (at, to)]);
        }
    }
    polygon.iter().zip(is_kept).filter_map(|(&point, is_kept)| is_kept.then_some(point)).collect()
}

/// To the nearest point of a segment.
fn squared_distance(point: [f64; 2], [from, to]: [[f64; 2]; 2]) -> f64 {
    let [[x, y], [dx, dy]] = [point, to].map(|end| [end[0] - from[0], end[1] - from[1]]);
    let along = ((x * dx + y * dy) / (dx * dx + dy * dy).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
    (x - along * dx).powi(2) + (y - along * dy).powi(2)
}

fn area(polygon: &Polygon) -> f64 {
    let edges = polygon.iter().zip(polygon.iter().cycle().skip(1));
    edges.map(|(a, b)| a[0] * b[1] - b[0] * a[1]).sum::<f64>().abs() / 2.0
}
