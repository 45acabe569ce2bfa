//! Where the tiles lie in a scaled photo.

use super::Tiling;

/// One tile. Its boxes read `[x1, y1, x2, y2]` in the scaled photo, and are infinite where it has no neighbour.
pub(super) struct Tile {
    /// Left, top, width and height.
    pub window: [usize; 4],
    /// Its edges that can cut an object.
    pub view: [f64; 4],
    /// Up to the middle of each overlap. The tiles' cores cover the photo once.
    pub core: [f64; 4],
    /// Up to where each neighbour's view begins.
    pub unshared: [f64; 4],
}

/// The tiles have one size, and spread evenly from border to border.
pub(super) struct Grid {
    starts: [Vec<usize>; 2],
    sides: [usize; 2],
}

impl Grid {
    pub fn new(tiling: &Tiling, photo_size: [usize; 2]) -> Self {
        let scaled = tiling.scaled(photo_size);
        let starts = scaled.map(|length| {
            let spare = length.saturating_sub(tiling.side);
            let steps = spare.div_ceil(tiling.side - tiling.overlap);
            (0..=steps).map(|step| step * spare / steps.max(1)).collect()
        });
        Self { starts, sides: scaled.map(|length| length.min(tiling.side)) }
    }

    pub fn count(&self) -> usize {
        self.starts[0].len() * self.starts[1].len()
    }

    /// Row by row.
    pub fn tiles(&self) -> impl Iterator<Item = Tile> {
        (0..self.count()).map(|index| self.tile([index % self.starts[0].len(), index / self.starts[0].len()]))
    }

    fn tile(&self, place: [usize; 2]) -> Tile {
        // `depth` is how far the edges lie within the overlaps, from 0 to 1.
        let edges = |depth: f64| {
            std::array::from_fn(|edge| {
                let (starts, at, side) = (&self.starts[edge % 2], place[edge % 2], self.sides[edge % 2]);
                let between = |own: usize, other: usize| own as f64 * (1.0 - depth) + other as f64 * depth;
                if edge < 2 {
                    at.checked_sub(1).map_or(f64::NEG_INFINITY, |before| between(starts[at], starts[before] + side))
                } else {
                    starts.get(at + 1).map_or(f64::INFINITY, |&next| between(starts[at] + side, next))
                }
            })
        };
        let window = [self.starts[0][place[0]], self.starts[1][place[1]], self.sides[0], self.sides[1]];
        Tile { window, view: edges(0.0), core: edges(0.5), unshared: edges(1.0) }
    }
}
