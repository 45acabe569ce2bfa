//! Cutting one image into bands of rows, each a convolution of its own. A map lies channels-last, so a band is dense.

use std::ops::Range;

use super::graph::Problem;

pub(super) struct Band {
    pub y_rows: Range<usize>,
    /// Those that its windows cover, so neighbours overlap.
    pub x_rows: Range<usize>,
    /// Above and below. Only the image's edges have any.
    pub row_padding: [usize; 2],
}

impl Problem {
    /// The rows from a window's first tap to its last.
    pub fn window_rows(&self) -> usize {
        (self.w[2] - 1) * self.settings.dilation[0] + 1
    }

    /// Bands of at most so many rows of `y`. The padding is less than a window, so each has rows of `x`.
    pub fn bands(self, rows: usize) -> impl Iterator<Item = Band> {
        let ([above, _], stride, height) = (self.row_padding, self.settings.stride[0], self.x[2]);
        (0..self.y[2]).step_by(rows).map(move |first| {
            let y_rows = first..self.y[2].min(first + rows);
            // Counted from the top of the padding.
            let (top, bottom) = (first * stride, (y_rows.end - 1) * stride + self.window_rows());
            Band {
                y_rows,
                x_rows: top.saturating_sub(above)..height.min(bottom - above),
                row_padding: [above.saturating_sub(top), bottom.saturating_sub(above + height)],
            }
        })
    }
}
