//! What a detector finds.

use std::fmt;

use crate::Mask;
use crate::bilinear::Tap;

/// The places within a cell of the grid that a probability is read at.
const STEPS: usize = 64;

/// One object found in a photo.
#[derive(Clone, PartialEq)]
pub struct Detection {
    /// `[x1, y1, x2, y2]` in the photo's own pixels.
    pub bbox: [f32; 4],
    /// The class, counted from 1.
    pub label: u32,
    /// The confidence, from 0 to 1.
    pub score: f32,
    probabilities: Vec<f32>,
    image_size: [usize; 2],
}

impl Detection {
    /// Takes the mask as a square grid of probabilities that covers `bbox`, row by row. Panics if it is not square.
    #[track_caller]
    pub fn new(bbox: [f32; 4], label: u32, score: f32, probabilities: Vec<f32>, image_size: [usize; 2]) -> Self {
        let count = probabilities.len();
        assert!(count > 0 && count.isqrt().pow(2) == count, "Detection::new: {count} probabilities make no square");
        Self { bbox, label, score, probabilities, image_size }
    }

    /// The square grid of mask probabilities that covers the box, row by row.
    pub fn probabilities(&self) -> &[f32] {
        &self.probabilities
    }

    /// The `[width, height]` of the photo.
    pub fn image_size(&self) -> [usize; 2] {
        self.image_size
    }

    /// The pixels whose probability is over 0.5, pasted as torchvision pastes them. The cost follows the box's area.
    pub fn mask(&self) -> Mask {
        let side = self.probabilities.len().isqrt();
        // A border of zeros lets the mask fade out at the box's edge. It lies by columns, so that whole ones blend.
        let padded = side + 2;
        let mut grid = vec![0.0; padded * padded];
        for (y, row) in self.probabilities.chunks_exact(side).enumerate() {
            grid[padded..].chunks_exact_mut(padded).zip(row).for_each(|(column, &value)| column[y + 1] = value);
        }
        let [(left, columns), (top, rows)] = [0, 1].map(|axis| self.taps(axis, side));
        let mut widened = vec![0.0; padded * columns.len()];
        for (x, tap) in columns.iter().enumerate() {
            let blended = tap.blend_lines(|column| &grid[column * padded..][..padded]);
            widened.chunks_exact_mut(columns.len()).zip(blended).for_each(|(row, value)| row[x] = value);
        }
        Mask::from_rows(self.image_size, [left, top, columns.len(), rows.len()], |y, inside| {
            let blended = rows[y - top].blend_lines(|row| &widened[row * columns.len()..][..columns.len()]);
            inside.iter_mut().zip(blended).for_each(|(pixel, value)| *pixel = value > 0.5);
        })
    }

    /// The mask's probabilities where some x and some y of the image cross, row by row. They are 0 outside the box.
    pub(crate) fn probabilities_at(&self, lines: [Vec<f32>; 2]) -> Vec<f32> {
        let side = self.probabilities.len().isqrt();
        let [columns, rows] = [0, 1].map(|axis| {
            let shares = lines[axis].iter().map(|at| (at - self.bbox[axis]) / (self.bbox[axis + 2] - self.bbox[axis]));
            let tap = |share: f32| Tap::new((share * (side * STEPS) as f32) as usize, side, side * STEPS);
            Vec::from_iter(shares.map(|share| (0.0..=1.0).contains(&share).then(|| tap(share))))
        });
        let mut values = vec![0.0; rows.len() * columns.len()];
        for (line, row) in values.chunks_exact_mut(columns.len().max(1)).zip(&rows) {
            let Some(row) = row else { continue };
            for (value, column) in line.iter_mut().zip(&columns) {
                let Some(column) = column else { continue };
                *value = row.blend(|y| column.blend(|x| self.probabilities[y * side + x]));
            }
        }
        values
    }

    /// The same object, at a box of another image.
    pub(crate) fn placed(self, bbox: [f32; 4], image_size: [usize; 2]) -> Self {
        Self { bbox, image_size, ..self }
    }

    /// The first pixel that the padded grid covers along `axis`, and a tap for each pixel that it covers.
    fn taps(&self, axis: usize, side: usize) -> (usize, Vec<Tap>) {
        let (low, high) = (self.bbox[axis], self.bbox[axis + 2]);
        let (centre, half) = ((high + low) * 0.5, (high - low) * 0.5 * ((side + 2) as f64 / side as f64) as f32);
        let (first, end) = (i64::from((centre - half) as i32), i64::from((centre + half) as i32) + 1);
        let [from, to] = [first, end].map(|at| at.clamp(0, self.image_size[axis] as i64));
        let taps = (from..to).map(|at| Tap::new((at - first) as usize, side + 2, (end - first) as usize));
        (from as usize, if centre.is_finite() { taps.collect() } else { Vec::new() })
    }
}

impl fmt::Debug for Detection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bbox, label, score, .. } = self;
        f.debug_struct("Detection")
            .field("bbox", bbox)
            .field("label", label)
            .field("score", score)
            .finish_non_exhaustive()
    }
}
