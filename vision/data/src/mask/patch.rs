//! Masks that were painted within a window of their own, and their union with polygons.

use super::polygon::MAX_STEPS;
use super::{Canvas, Mask};
use crate::photo::check_size;
use crate::{Error, Result};

/// Alternating counts of background and object pixels, along each row of a window in turn.
pub(crate) struct Patch {
    /// The window may reach beyond the image.
    corner: [i64; 2],
    size: [usize; 2],
    counts: Vec<u32>,
}

impl Patch {
    pub(crate) fn new(corner: [f64; 2], size: [usize; 2], counts: Vec<u32>) -> Result<Self, String> {
        check_size(size)?;
        let ([width, height], total) = (size, counts.iter().copied().map(u64::from).sum::<u64>());
        if total != (width * height) as u64 {
            return Err(format!("its runs cover {total} pixels, not those of its {width}x{height} box"));
        }
        Ok(Self { corner: corner.map(|at| (at as i32).into()), size, counts })
    }

    /// The part of it that lies in the image.
    fn window(&self, image_size: [usize; 2]) -> [usize; 4] {
        let [[left, right], [top, bottom]] = [0, 1].map(|axis| {
            [0, self.size[axis] as i64].map(|to| (self.corner[axis] + to).clamp(0, image_size[axis] as i64) as usize)
        });
        [left, top, right - left, bottom - top]
    }

    fn paint(&self, canvas: &mut Canvas, image_size: [usize; 2]) {
        let (width, [left, top]) = (self.size[0] as i64, self.corner);
        let mut end = 0;
        for &[gap, run] in self.counts.as_chunks().0 {
            let start = end + i64::from(gap);
            end = start + i64::from(run);
            for row in (start / width).max(-top)..((end + width - 1) / width).min(image_size[1] as i64 - top) {
                let column = |at: i64| (left + (at - row * width).clamp(0, width)).clamp(0, image_size[0] as i64);
                let (from, to) = (column(start) as usize, column(end) as usize);
                canvas.paint([from, (top + row) as usize, to - from, 1], |x, _| u32::MAX >> (32 - (to - x).min(32)));
            }
        }
    }
}

impl Mask {
    pub(crate) fn from_patches(image_size: [usize; 2], patches: &[Patch], polygons: &[Vec<f64>]) -> Result<Self> {
        let drawn = Self::from_polygons(image_size, polygons)?;
        let windows = || patches.iter().map(|patch| patch.window(image_size));
        if windows().map(|[_, _, width, height]| width.div_ceil(32).max(1) * height).sum::<usize>() > MAX_STEPS {
            return Err(Error::Mask(format!("drawing the masks is past the limit of {MAX_STEPS} steps")));
        }
        let mut canvas = Canvas::around(windows().chain([drawn.window]).filter(|window| window[2] * window[3] > 0));
        canvas.paint(drawn.window, |x, y| drawn.word(x, y));
        patches.iter().for_each(|patch| patch.paint(&mut canvas, image_size));
        Ok(Self::from_canvas(&canvas, image_size))
    }
}
