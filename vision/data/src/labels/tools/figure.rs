//! What people draw on a photo. Polygons read `x, y, x, y, ...`.

use std::f64::consts::{PI, TAU};

use crate::mask::Patch;

/// A line closes if its ends are no further apart than this share of its length.
const CLOSING_GAP: f64 = 0.1;
/// The pixels by which the polygon of an ellipse may lie inside it.
const ELLIPSE_ERROR: f64 = 0.02;
const ELLIPSE_CORNERS: [f64; 2] = [16.0, 360.0];

pub(super) enum Figure {
    Polygon(Vec<f64>),
    /// A polygon in fractions of the photo's sides.
    Fractions(Vec<f64>),
    /// The polygon of a rectangle that is the object's outline.
    Rectangle(Vec<f64>),
    Painted(Patch),
    /// A box that only says where the object is.
    Box,
    /// Why it is no object.
    Skipped(String),
    /// Why it is refused.
    Faulty(String),
}

impl Figure {
    /// Between two opposite corners, and turned clockwise about its centre.
    pub(super) fn rectangle([x1, y1, x2, y2]: [f64; 4], radians: f64) -> Self {
        let corners = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]];
        if radians == 0.0 {
            return Self::Rectangle(corners.concat());
        }
        let centre = [x1.midpoint(x2), y1.midpoint(y2)];
        Self::Polygon(turned(corners.into_iter().map(|[x, y]| [x - centre[0], y - centre[1]]), centre, radians))
    }

    pub(super) fn ellipse(centre: [f64; 2], radii: [f64; 2], radians: f64) -> Self {
        let needed = PI * (radii[0].abs().max(radii[1].abs()) / (2.0 * ELLIPSE_ERROR)).sqrt();
        // A multiple of four has a corner at each end of each axis.
        let corners = (needed.clamp(ELLIPSE_CORNERS[0], ELLIPSE_CORNERS[1]) as usize).next_multiple_of(4);
        let angles = (0..corners).map(|at| TAU * at as f64 / corners as f64);
        Self::Polygon(turned(angles.map(|angle| [radii[0] * angle.cos(), radii[1] * angle.sin()]), centre, radians))
    }

    pub(super) fn line(line: Vec<f64>) -> Self {
        let distance = |[x1, y1]: [f64; 2], [x2, y2]: [f64; 2]| (x2 - x1).hypot(y2 - y1);
        let corners = line.as_chunks().0;
        let length: f64 = corners.windows(2).map(|edge| distance(edge[0], edge[1])).sum();
        match *corners {
            [first, _, .., last] if distance(first, last) <= CLOSING_GAP * length => Self::Polygon(line),
            _ => Self::Skipped("it is a line that does not close".into()),
        }
    }

    pub(super) fn without_area(kind: &str) -> Self {
        Self::Skipped(format!("its type {kind:?} outlines no area"))
    }

    /// The greatest x and y of its corners.
    pub(super) fn reach(&self) -> [f64; 2] {
        let (Self::Polygon(polygon) | Self::Rectangle(polygon)) = self else { return [0.0; 2] };
        polygon.as_chunks().0.iter().fold([0.0; 2], |[right, bottom], &[x, y]| [right.max(x), bottom.max(y)])
    }
}

fn turned(offsets: impl Iterator<Item = [f64; 2]>, centre: [f64; 2], radians: f64) -> Vec<f64> {
    let (sin, cos) = radians.sin_cos();
    offsets.flat_map(|[x, y]| [centre[0] + x * cos - y * sin, centre[1] + x * sin + y * cos]).collect()
}
