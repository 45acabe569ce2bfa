//! Binary instance masks that store only the window around their pixels.

mod bits;
mod canvas;
mod footprint;
mod patch;
mod polygon;
mod resample;
mod rle;

use std::fmt;
use std::sync::Arc;

use bits::{read_bits, word_of};
use canvas::Canvas;
pub(crate) use footprint::Footprint;
use footprint::corners;
pub(crate) use patch::Patch;

/// The pixels of one object, as one bit each within the tightest window that holds them. Clones share the bits.
#[derive(Clone, PartialEq, Eq)]
pub struct Mask {
    image_size: [usize; 2],
    window: [usize; 4],
    bits: Arc<[u32]>,
}

impl Mask {
    /// Asks `inside(x, y)`, in the image's coordinates, about each pixel of `window` (left, top, width, height).
    /// What lies beyond the image is left out, and the window is then tightened.
    pub fn from_fn(image_size: [usize; 2], window: [usize; 4], mut inside: impl FnMut(usize, usize) -> bool) -> Self {
        let [left, top, width, height] = window;
        let [width, height] =
            [(left, width, 0), (top, height, 1)].map(|(at, side, axis)| side.min(image_size[axis].saturating_sub(at)));
        Self::from_rows(image_size, [left, top, width, height], |y, row| {
            row.iter_mut().zip(left..).for_each(|(pixel, x)| *pixel = inside(x, y));
        })
    }

    /// The same for a window within the image, from `fill(y, row)`.
    pub(crate) fn from_rows(
        image_size: [usize; 2],
        window: [usize; 4],
        mut fill: impl FnMut(usize, &mut [bool]),
    ) -> Self {
        let [left, top, width, height] = window;
        let mut words = vec![[false; 32]; width.div_ceil(32)];
        let canvas = Canvas::from_words(left..left + width, top..top + height, |x, y| {
            if x == left {
                fill(y, &mut words.as_flattened_mut()[..width]);
            }
            word_of(&words[(x - left) / 32])
        });
        Self::from_canvas(&canvas, image_size)
    }

    fn from_canvas(canvas: &Canvas, image_size: [usize; 2]) -> Self {
        let (window, bits) = canvas.pack();
        Self { image_size, window, bits: bits.into() }
    }

    /// The `[width, height]` of the image that the mask belongs to.
    pub fn image_size(&self) -> [usize; 2] {
        self.image_size
    }

    /// The `[left, top, width, height]` of the tightest window around the pixels: all zeros if there are none.
    pub fn window(&self) -> [usize; 4] {
        self.window
    }

    /// The window's pixels. Pixel (x, y) of it is bit `y * width + x`, least significant first; rows are not padded.
    pub fn bits(&self) -> &[u32] {
        &self.bits
    }

    /// Whether pixel (x, y) of the image belongs to the object.
    pub fn get(&self, x: usize, y: usize) -> bool {
        self.word(x, y) & 1 == 1
    }

    /// The number of pixels.
    pub fn area(&self) -> usize {
        self.bits.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The window as a box, `[x1, y1, x2, y2]`.
    pub fn bbox(&self) -> [f32; 4] {
        corners(self.window)
    }

    /// Mirrors left and right within the image.
    pub fn flip(&self) -> Self {
        let [left, top, width, height] = self.window;
        let mirror = self.image_size[0];
        let canvas = Canvas::from_words(mirror - left - width..mirror - left, top..top + height, |x, y| {
            let count = (mirror - x - left).min(32);
            self.word(mirror - x - count, y).reverse_bits() >> (32 - count)
        });
        Self::from_canvas(&canvas, self.image_size)
    }

    /// The mask in an image resized to `[width, height]`. Each pixel takes the nearest old one, by floor.
    pub fn resize(&self, image_size: [usize; 2]) -> Self {
        let picked = [0, 1].map(|axis| {
            let (from, to) = (self.image_size[axis], image_size[axis]);
            // In f32, as PyTorch has it: exact arithmetic picks another pixel now and then.
            let source = |at: usize| ((at as f32 * (from as f32 / to as f32)) as usize).min(from.saturating_sub(1));
            let first = first_where(0..to, |at| source(at) >= self.window[axis]);
            let end = first_where(first..to, |at| source(at) >= self.window[axis] + self.window[axis + 2]);
            (first, (first..end).map(source).collect::<Vec<_>>())
        });
        self.resample(image_size, picked)
    }

    /// The number of pixels that both masks hold.
    pub fn overlap(&self, other: &Self) -> usize {
        let [columns, rows] = [0, 1].map(|axis| {
            let end = |mask: &Self| mask.window[axis] + mask.window[axis + 2];
            self.window[axis].max(other.window[axis])..end(self).min(end(other))
        });
        let shared = |x, y| (self.word(x, y) & other.word(x, y)).count_ones() as usize;
        rows.map(|y| columns.clone().step_by(32).map(|x| shared(x, y)).sum::<usize>()).sum()
    }

    /// The columns of the pixels in the image's row `y`.
    pub(crate) fn columns_in_row(&self, y: usize) -> impl Iterator<Item = usize> {
        let [left, _, width, _] = self.window;
        (left..left + width).step_by(32).flat_map(move |x| {
            let used = |word: u32| (word != 0).then_some(word);
            let rests = std::iter::successors(used(self.word(x, y)), move |word| used(word & (word - 1)));
            rests.map(move |word| x + word.trailing_zeros() as usize)
        })
    }

    /// Pixels `x..x + 32` of the image's row `y`, or zero if (x, y) is outside the window.
    #[inline]
    fn word(&self, x: usize, y: usize) -> u32 {
        let [left, top, width, height] = self.window;
        let (x, y) = (x.wrapping_sub(left), y.wrapping_sub(top));
        if x < width && y < height { read_bits(&self.bits, y * width + x, width - x) } else { 0 }
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { image_size, window, .. } = self;
        write!(f, "Mask({} pixels in {window:?} of {image_size:?})", self.area())
    }
}

/// Bisects for the point from which `reached` holds, which is the range's end if it never does.
fn first_where(mut range: std::ops::Range<usize>, reached: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if reached(middle) { range.end = middle } else { range.start = middle + 1 }
    }
    range.start
}
