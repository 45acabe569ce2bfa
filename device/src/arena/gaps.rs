use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// The free ranges of an arena, merged with their neighbours.
#[derive(Default)]
pub(super) struct Gaps {
    /// The start of each, by its end. A block that takes a gap's bottom leaves its key as it is.
    by_end: BTreeMap<usize, usize>,
    /// Sizes and starts.
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub fn release(&mut self, offset: usize, size: usize) {
        let start = self.remove(offset).unwrap_or(offset);
        match self.by_end.range_mut(offset..).next() {
            Some((&end, above)) if *above == offset + size => {
                self.by_size.remove(&(end - *above, *above));
                self.by_size.insert((end - start, start));
                *above = start;
            }
            _ => self.insert(start..offset + size),
        }
    }

    /// Takes from the smallest gap that fits, the lowest of equals: its bottom, or its top if `takes_top` says so.
    pub fn take(&mut self, size: usize, takes_top: impl FnOnce(Range<usize>) -> bool) -> Option<usize> {
        let (whole, start) = self.by_size.extract_if((size, 0).., |_| true).next()?;
        let end = start + whole;
        if whole == size || takes_top(start..end) {
            self.by_end.remove(&end);
            self.insert(start..end - size);
            return Some(end - size);
        }
        self.insert(start + size..end);
        Some(start)
    }

    /// Cuts ranges out, and gives the parts of them that were free.
    pub fn withhold(&mut self, ranges: &[Range<usize>]) -> Vec<Range<usize>> {
        let mut parts = Vec::new();
        ranges.iter().for_each(|range| self.cut(range, |part| parts.push(part)));
        parts
    }

    /// Cuts a range out of the gaps that it touches.
    pub fn remove_range(&mut self, range: Range<usize>) {
        self.cut(&range, drop);
    }

    fn cut(&mut self, range: &Range<usize>, mut on_part: impl FnMut(Range<usize>)) {
        while let Some((&end, &start)) = self.by_end.range(range.start + 1..).next()
            && start < range.end
        {
            self.remove(end);
            self.insert(start..range.start);
            self.insert(range.end..end);
            on_part(start.max(range.start)..end.min(range.end));
        }
    }

    pub fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |&(size, _)| size)
    }

    pub fn largest_first(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_size.iter().rev().map(|&(size, start)| start..start + size)
    }

    /// `end` itself if no gap ends there.
    pub fn start_of_gap_ending_at(&self, end: usize) -> usize {
        self.by_end.get(&end).copied().unwrap_or(end)
    }

    /// `start` itself if no gap starts there.
    pub fn end_of_gap_starting_at(&self, start: usize) -> usize {
        self.by_end.range(start..).next().filter(|&(_, &next)| next == start).map_or(start, |(&end, _)| end)
    }

    /// Offsets and sizes, from the bottom up.
    pub fn to_vec(&self) -> Vec<(usize, usize)> {
        self.by_end.iter().map(|(&end, &start)| (start, end - start)).collect()
    }

    fn insert(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.by_end.insert(gap.end, gap.start);
            self.by_size.insert((gap.len(), gap.start));
        }
    }

    /// Forgets the gap that ends at `end`, if there is one, and gives its start.
    fn remove(&mut self, end: usize) -> Option<usize> {
        self.by_end.remove(&end).inspect(|&start| _ = self.by_size.remove(&(end - start, start)))
    }
}
