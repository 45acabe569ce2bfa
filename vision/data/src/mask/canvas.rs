//! A window of bits to draw a mask in. Its rows are whole words, so that they combine 32 pixels at a time.

use std::ops::Range;

use super::bits::{add_bits, read_bits};
use super::footprint::Footprint;

pub(super) struct Canvas {
    left: usize,
    top: usize,
    /// Words in a row.
    stride: usize,
    words: Vec<u32>,
}

impl Canvas {
    /// Fills the window from `word(x, y)`, which gives the 32 pixels from (x, y) rightwards.
    pub(super) fn from_words(
        columns: Range<usize>,
        rows: Range<usize>,
        mut word: impl FnMut(usize, usize) -> u32,
    ) -> Self {
        let (left, top, stride) = (columns.start, rows.start, columns.len().div_ceil(32));
        let mut words = Vec::with_capacity(stride * rows.len());
        for y in rows {
            words.extend(columns.clone().step_by(32).map(|x| word(x, y)));
        }
        Self { left, top, stride, words }
    }

    /// A blank canvas that just holds all of the windows.
    pub(super) fn around(windows: impl Iterator<Item = [usize; 4]>) -> Self {
        let [left, top, right, bottom] = windows
            .map(|[left, top, width, height]| [left, top, left + width, top + height])
            .reduce(|a, b| [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])])
            .unwrap_or_default();
        let stride = (right - left).div_ceil(32);
        Self { left, top, stride, words: vec![0; stride * (bottom - top)] }
    }

    /// Each `[x, y]` inverts column `x` from row `y` down. Every column must have an even number of them.
    pub(super) fn from_crossings(crossings: impl Iterator<Item = [usize; 2]>, window: [usize; 4]) -> Self {
        // One more row holds the crossings that end the last one.
        let mut canvas = Self::around([[window[0], window[1], window[2], window[3] + 1]].into_iter());
        let Self { left, top, stride, ref mut words } = canvas;
        crossings.for_each(|[x, y]| words[(y - top) * stride + (x - left) / 32] ^= 1 << ((x - left) % 32));
        for column in 0..stride {
            let mut inside = 0;
            for word in words[column..].iter_mut().step_by(stride) {
                inside ^= *word;
                *word = inside;
            }
        }
        canvas
    }

    /// Adds the pixels of a window within the canvas, from `word` as in [`Canvas::from_words`].
    pub(super) fn paint(&mut self, [left, top, width, height]: [usize; 4], word: impl Fn(usize, usize) -> u32) {
        for y in top..top + height {
            for x in (left..left + width).step_by(32) {
                add_bits(&mut self.words, (y - self.top) * self.stride * 32 + x - self.left, word(x, y));
            }
        }
    }

    /// The tightest window around the pixels, in the canvas's own coordinates.
    fn tight(&self) -> Option<[usize; 4]> {
        let used = |word: &u32| *word != 0;
        let (first, last) = self.words.iter().position(used).zip(self.words.iter().rposition(used))?;
        let any_row = |column| (column, self.words[column..].iter().step_by(self.stride).fold(0, |a, b| a | b));
        let (leftmost, left_word) = (0..self.stride).map(any_row).find(|(_, word)| used(word))?;
        let (rightmost, right_word) = (0..self.stride).map(any_row).rfind(|(_, word)| used(word))?;
        let (left, top) = (leftmost * 32 + left_word.trailing_zeros() as usize, first / self.stride);
        let right = (rightmost + 1) * 32 - right_word.leading_zeros() as usize;
        Some([left, top, right - left, last / self.stride + 1 - top])
    }

    pub(super) fn footprint(&self) -> Footprint {
        let placed = |[left, top, width, height]: [usize; 4]| [self.left + left, self.top + top, width, height];
        let area = self.words.iter().map(|word| word.count_ones()).sum::<u32>() as usize;
        Footprint { window: self.tight().map(placed).unwrap_or_default(), area }
    }

    /// The tightest window in the image, and its rows packed end to end.
    pub(super) fn pack(&self) -> ([usize; 4], Vec<u32>) {
        let Some([left, top, width, height]) = self.tight() else {
            return ([0; 4], Vec::new());
        };
        let mut bits = vec![0; (width * height).div_ceil(32)];
        for (y, row) in self.words.chunks_exact(self.stride).skip(top).take(height).enumerate() {
            for x in (0..width).step_by(32) {
                add_bits(&mut bits, y * width + x, read_bits(row, left + x, width - x));
            }
        }
        ([self.left + left, self.top + top, width, height], bits)
    }
}
