//! Picking a mask's rows and columns, as zooming and cropping do. It moves the ends of runs, and not each pixel.

use std::iter::successors;

use super::{Canvas, Mask};

impl Mask {
    /// The mask whose pixel (`left + i`, `top + j`) is this one's (`columns[i]`, `rows[j]`). The columns never
    /// decrease, and all the new pixels lie in the image.
    pub(crate) fn resample(
        &self,
        image_size: [usize; 2],
        [(left, columns), (top, rows)]: [(usize, Vec<usize>); 2],
    ) -> Self {
        let read =
            columns.first().zip(columns.last()).map_or(0..0, |(&first, last)| first.max(self.window[0])..last + 1);
        // Where a run that starts or ends at each old column does so now.
        let places = Vec::from_iter(read.clone().map(|x| columns.partition_point(|&column| column < x)));
        let mut row = vec![0_u32; columns.len().div_ceil(32)];
        let canvas = Canvas::from_words(left..left + columns.len(), top..top + rows.len(), |x, y| {
            if x == left {
                row.fill(0);
                let words = read.clone().step_by(32).map(|x| self.word(x, rows[y - top]));
                for place in changes(words).map_while(|at| places.get(at)) {
                    row[place / 32] ^= 1 << (place % 32);
                }
                fill_between(&mut row);
            }
            row[(x - left) / 32] & u32::MAX >> (32 - (left + columns.len() - x).min(32))
        });
        Self::from_canvas(&canvas, image_size)
    }
}

/// The places of the bits that differ from the one before.
fn changes(words: impl Iterator<Item = u32>) -> impl Iterator<Item = usize> {
    let mut before = 0;
    words.enumerate().flat_map(move |(at, word)| {
        let changed = word ^ (word << 1 | before);
        before = word >> 31;
        let rests = successors(Some(changed), |rest| Some(rest & rest.wrapping_sub(1))).take_while(|&rest| rest != 0);
        rests.map(move |rest| at * 32 + rest.trailing_zeros() as usize)
    })
}

/// Undoes [`changes`]: each bit becomes the parity of those up to it.
fn fill_between(words: &mut [u32]) {
    let mut inside = 0;
    for word in words {
        *word = [1, 2, 4, 8, 16].iter().fold(*word, |word, shift| word ^ word << shift) ^ inside;
        inside = (*word >> 31).wrapping_neg();
    }
}
