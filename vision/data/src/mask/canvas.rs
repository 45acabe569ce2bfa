//! A window of bits to draw a mask in. Its rows are whole words, so that they combine 32 pixels at a time.

use std::ops::Range;

use super::{Mask, add_bits, read_bits};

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
        for [x, y] in crossings {
            words[(y - top) * stride + (x - left) / 32] ^= 1 << ((x - left) % 32);
        }
        for at in stride..words.len() {
            words[at] ^= words[at - stride];
        }
        canvas
    }

    /// Adds the pixels of a mask whose window lies within the canvas.
    pub(super) fn paint(&mut self, mask: &Mask) {
        let [left, top, width, height] = mask.window;
        for y in top..top + height {
            for x in (left..left + width).step_by(32) {
                add_bits(&mut self.words, (y - self.top) * self.stride * 32 + x - self.left, mask.word(x, y));
            }
        }
    }

    /// Tightens the window and packs its rows end to end.
    pub(super) fn finish(self, image_size: [usize; 2]) -> Mask {
        let used = |word: &u32| *word != 0;
        let span = |words: &[u32]| words.iter().position(used).zip(words.iter().rposition(used));
        let mut any_row = vec![0; self.stride];
        for row in self.words.chunks_exact(self.stride.max(1)) {
            any_row.iter_mut().zip(row).for_each(|(any, word)| *any |= word);
        }
        let Some(((first, last), (leftmost, rightmost))) = span(&self.words).zip(span(&any_row)) else {
            return Mask { image_size, window: [0; 4], bits: [].into() };
        };
        let left = leftmost * 32 + any_row[leftmost].trailing_zeros() as usize;
        let width = (rightmost + 1) * 32 - any_row[rightmost].leading_zeros() as usize - left;
        let top = first / self.stride;
        let height = last / self.stride + 1 - top;
        let mut bits = vec![0; (width * height).div_ceil(32)];
        for (y, row) in self.words.chunks_exact(self.stride).skip(top).take(height).enumerate() {
            for x in (0..width).step_by(32) {
                add_bits(&mut bits, y * width + x, read_bits(row, left + x, width - x));
            }
        }
        Mask { image_size, window: [self.left + left, self.top + top, width, height], bits: bits.into() }
    }
}
