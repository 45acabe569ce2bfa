//! Joining gaps by moving the blocks between them.

use std::ops::Range;

use super::Arena;
use crate::{Backend, Result, Stream};

/// As on an H100, in bytes a second.
const MOVE_RATE: f64 = 1.5e12;

impl Arena {
    /// Opens a gap of `size` for few bytes moved, if it can without moving a block in the `busy` ranges.
    pub(super) fn open_gap(&mut self, size: usize, busy: &[Range<usize>], backend: &dyn Backend) -> Result<()> {
        let mut gaps = self.gaps.to_vec();
        let mut run = self.cheapest_run(&gaps, busy, size);
        let moves = self.plan_vacating(size, busy, run.map_or(usize::MAX, |(sliding, ..)| sliding));
        if !moves.is_empty() {
            self.vacate(moves, backend)?;
            gaps = self.gaps.to_vec();
            run = self.cheapest_run(&gaps, busy, size);
        }
        // If the gap is open by now, it is a run of its own, and nothing slides.
        run.map_or(Ok(()), |(_, first, last)| self.slide_together(&gaps[first..=last], backend))
    }

    /// # Safety
    /// As for [`Backend::move_bytes`], with offsets. Copies to and from the host need not have ended.
    pub(super) unsafe fn move_bytes(
        &mut self,
        from: usize,
        to: usize,
        bytes: usize,
        backend: &dyn Backend,
    ) -> Result<()> {
        self.streams.wait_for_range(Stream::Kernels, &(from..from + bytes), false)?;
        self.streams.wait_for_range(Stream::Kernels, &(to..to + bytes), true)?;
        // SAFETY: the caller vouches for the ranges, and the move follows the copies that use them.
        unsafe { backend.move_bytes(backend.base() + from as u64, backend.base() + to as u64, bytes) }?;
        self.streams.advance(Stream::Kernels, bytes as f64 / MOVE_RATE);
        self.stats.moved.0 += bytes;
        Ok(())
    }

    /// The bytes between the gaps of the best run, and its first and last gap.
    fn cheapest_run(
        &self,
        gaps: &[(usize, usize)],
        busy: &[Range<usize>],
        size: usize,
    ) -> Option<(usize, usize, usize)> {
        let mut cheapest = None;
        let (mut first, mut free) = (0, 0);
        for (last, &(offset, gap)) in gaps.iter().enumerate() {
            let is_stuck = |start| self.is_pinned_between(start, offset) || overlaps(busy, &(start..offset));
            if last > 0 && is_stuck(gaps[last - 1].0 + gaps[last - 1].1) {
                (first, free) = (last, 0);
            }
            free += gap;
            while free - gaps[first].1 >= size {
                free -= gaps[first].1;
                first += 1;
            }
            let moved = offset + gap - gaps[first].0 - free;
            if free >= size && cheapest.is_none_or(|(least, _, _)| moved < least) {
                cheapest = Some((moved, first, last));
            }
        }
        cheapest
    }

    /// Makes one gap of consecutive `gaps`. Blocks that touch move in one copy.
    pub(super) fn slide_together(&mut self, gaps: &[(usize, usize)], backend: &dyn Backend) -> Result<()> {
        let Some(&(mut to, mut shift)) = gaps.first() else { return Ok(()) };
        for &(end, next_gap) in &gaps[1..] {
            let from = to + shift;
            assert!(!self.is_pinned_between(from, end), "a pinned block cannot move");
            // SAFETY: the source is blocks that no thread has pinned, and below them is a gap of `shift` bytes.
            unsafe { self.move_bytes(from, to, end - from, backend) }?;
            let run: Vec<_> = self.by_offset.range(from..end).map(|(&offset, &id)| (offset, id)).collect();
            for (offset, id) in run {
                self.by_offset.remove(&offset);
                self.by_offset.insert(offset - shift, id);
                self.blocks[id.0].offset -= shift;
            }
            self.gaps.remove_range(to..from);
            to = end - shift;
            self.gaps.release(to, shift);
            shift += next_gap;
        }
        Ok(())
    }

    fn is_pinned_between(&self, start: usize, end: usize) -> bool {
        self.has_pins() && self.by_offset.range(start..end).any(|(_, id)| self.blocks[id.0].pins > 0)
    }
}

pub(super) fn overlaps(ranges: &[Range<usize>], other: &Range<usize>) -> bool {
    ranges.iter().any(|range| range.start < other.end && other.start < range.end)
}
