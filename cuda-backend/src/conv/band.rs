//! Cutting one image into bands, each a convolution of its own. A map lies channels-last, so a band of its outermost
//! side is dense. A *row* is a position along that side: of a volume, a slice.

use std::ops::Range;

use super::graph::Problem;

pub(super) struct Band {
    /// Among depth, height and width.
    pub side: usize,
    pub y_rows: Range<usize>,
    /// Those that its windows cover, so neighbours overlap.
    pub x_rows: Range<usize>,
    /// Above and below. Only the image's edges have any.
    pub padding: [usize; 2],
}

impl Problem {
    /// The outermost side along which a map has more than one position.
    pub fn band_side(&self) -> usize {
        (0..2).find(|&side| self.x[2 + side].max(self.y[2 + side]) > 1).unwrap_or(2)
    }

    /// The rows from a window's first tap to its last.
    pub fn window_rows(&self) -> usize {
        let side = self.band_side();
        (self.w[2 + side] - 1) * self.settings.dilation[side] + 1
    }

    /// Bands of at most so many rows of `y`. The padding is less than a window, so each has rows of `x`.
    pub fn bands(self, rows: usize) -> impl Iterator<Item = Band> {
        let side = self.band_side();
        let ([above, _], stride, height) = (self.padding[side], self.settings.stride[side], self.x[2 + side]);
        (0..self.y[2 + side]).step_by(rows).map(move |first| {
            let y_rows = first..self.y[2 + side].min(first + rows);
            // Counted from the top of the padding.
            let (top, bottom) = (first * stride, (y_rows.end - 1) * stride + self.window_rows());
            Band {
                side,
                y_rows,
                x_rows: top.saturating_sub(above)..height.min(bottom - above),
                padding: [above.saturating_sub(top), bottom.saturating_sub(above + height)],
            }
        })
    }
}
