//! Joining gaps by moving the blocks between them.

use super::Arena;
use crate::{Backend, Result};

impl Arena {
    /// Opens a gap of `size` for the fewest bytes moved. False if it cannot.
    pub(super) fn open_gap(&mut self, size: usize, backend: &dyn Backend) -> Result<bool> {
        let gaps = self.gaps.to_vec();
        let Some((sliding, first, last)) = self.cheapest_run(&gaps, size) else { return Ok(false) };
        match self.plan_vacating(size, sliding) {
            Some(moves) => self.vacate(moves, backend)?,
            None => self.slide_together(&gaps[first..=last], backend)?,
        }
        Ok(true)
    }

    /// The bytes between the gaps of the best run, and its first and last gap.
    fn cheapest_run(&self, gaps: &[(usize, usize)], size: usize) -> Option<(usize, usize, usize)> {
        let mut cheapest = None;
        let (mut first, mut free) = (0, 0);
        for (last, &(offset, gap)) in gaps.iter().enumerate() {
            if last > 0 && self.is_pinned_between(gaps[last - 1].0, offset) {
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
            unsafe { backend.move_bytes(backend.base() + from as u64, backend.base() + to as u64, end - from) }?;
            let run: Vec<_> = self.by_offset.range(from..end).map(|(&offset, &id)| (offset, id)).collect();
            for (offset, id) in run {
                self.by_offset.remove(&offset);
                self.by_offset.insert(offset - shift, id);
                self.blocks[id.0].offset -= shift;
            }
            self.stats.moved.0 += end - from;
            self.gaps.remove(to);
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
