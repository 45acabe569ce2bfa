use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// The free ranges of an arena, merged with their neighbours.
#[derive(Default)]
pub(super) struct Gaps {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub fn release(&mut self, mut offset: usize, mut size: usize) {
        let before = self.start_of_gap_ending_at(offset);
        size += self.remove(offset + size);
        if before < offset {
            size += self.remove(before);
            offset = before;
        }
        self.insert(offset, size);
    }

    /// Takes the bottom of the smallest gap that fits, the lowest of equals.
    pub fn take(&mut self, size: usize) -> Option<usize> {
        let &(_, offset) = self.by_size.range((size, 0)..).next()?;
        self.remove_range(offset..offset + size);
        Some(offset)
    }

    /// Cuts ranges out, and gives the parts of them that were free.
    pub fn withhold(&mut self, ranges: &[Range<usize>]) -> Vec<Range<usize>> {
        let mut parts = Vec::new();
        ranges.iter().for_each(|range| self.cut(range, |part| parts.push(part)));
        parts
    }

    /// Forgets the gap that starts at `offset`, if there is one, and gives its size.
    pub fn remove(&mut self, offset: usize) -> usize {
        let size = self.by_offset.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }

    /// Cuts a range out of the gaps that it touches.
    pub fn remove_range(&mut self, range: Range<usize>) {
        self.cut(&range, drop);
    }

    fn cut(&mut self, range: &Range<usize>, mut on_part: impl FnMut(Range<usize>)) {
        while let Some((&offset, &size)) = self.by_offset.range(..range.end).next_back()
            && offset + size > range.start
        {
            self.remove(offset);
            self.insert(offset, range.start.saturating_sub(offset));
            self.insert(range.end, (offset + size).saturating_sub(range.end));
            on_part(offset.max(range.start)..range.end.min(offset + size));
        }
    }

    pub fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |&(size, _)| size)
    }

    /// Offsets and sizes.
    pub fn largest_first(&self) -> impl Iterator<Item = (usize, usize)> {
        self.by_size.iter().rev().map(|&(size, offset)| (offset, size))
    }

    /// `end` itself if no gap ends there.
    pub fn start_of_gap_ending_at(&self, end: usize) -> usize {
        match self.by_offset.range(..end).next_back() {
            Some((&offset, &size)) if offset + size == end => offset,
            _ => end,
        }
    }

    /// Offsets and sizes, from the bottom up.
    pub fn to_vec(&self) -> Vec<(usize, usize)> {
        self.by_offset.iter().map(|(&offset, &size)| (offset, size)).collect()
    }

    fn insert(&mut self, offset: usize, size: usize) {
        if size > 0 {
            self.by_offset.insert(offset, size);
            self.by_size.insert((size, offset));
        }
    }
}
