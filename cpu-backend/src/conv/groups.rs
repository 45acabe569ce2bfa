//! A grouped convolution is a dense one for each group, on a copy of that group's channels.

use std::borrow::Cow;

use crate::number::Number;

/// One of `count` equal parts of the channels.
#[derive(Clone, Copy)]
pub struct Group {
    index: usize,
    count: usize,
}

impl Group {
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// Where its filters, or its biases, lie among `len` values.
    pub fn range(self, len: usize) -> std::ops::Range<usize> {
        let each = len / self.count;
        self.index * each..(self.index + 1) * each
    }

    /// Its channels of a map that has `channels` in all.
    pub fn read<T: Number>(self, map: &[T], channels: usize) -> Cow<'_, [T]> {
        if self.count == 1 || map.is_empty() {
            return map.into();
        }
        let (own, mut part) = (self.range(channels), Vec::with_capacity(map.len() / self.count));
        map.chunks_exact(channels).for_each(|pixel| part.extend_from_slice(&pixel[own.clone()]));
        part.into()
    }

    /// Lets `edit` read and write its channels of a map that is not empty.
    pub fn edit<T: Number>(self, map: &mut [T], channels: usize, edit: impl FnOnce(&mut [T])) {
        if self.count == 1 {
            return edit(map);
        }
        let (own, mut part) = (self.range(channels), self.read(map, channels).into_owned());
        edit(&mut part);
        for (pixel, part) in map.chunks_exact_mut(channels).zip(part.chunks_exact(own.len())) {
            pixel[own.clone()].copy_from_slice(part);
        }
    }
}
