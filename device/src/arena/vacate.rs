//! Opening a gap by moving the blocks in its way to gaps elsewhere. Where gaps lie far apart, this moves far fewer
//! bytes than sliding everything between them.

use std::{cmp::Reverse, ops::Range};

use super::{Arena, Block, BlockId, compact::overlaps};
use crate::{Backend, Result};

/// Starting a copy takes about as long as moving this much.
const BYTES_A_COPY: usize = 4 << 20;
/// A range that is cheap to clear is mostly free, so it begins or ends with one of the largest gaps.
const GAPS_TRIED: usize = 16;

/// Blocks with their new offsets.
pub(super) type Moves = Vec<(BlockId, usize)>;

impl Arena {
    /// A way to clear `size` bytes for less than `max_cost`, which counts bytes moved and an allowance for each copy.
    pub(super) fn plan_vacating(&self, size: usize, busy: &[Range<usize>], max_cost: usize) -> Option<Moves> {
        let last_start = self.stats.reserved.0.checked_sub(size)?;
        let beside = |(offset, gap): (usize, usize)| [offset.min(last_start), (offset + gap).saturating_sub(size)];
        let starts = self.gaps.largest_first().take(GAPS_TRIED).flat_map(beside);
        let starts = starts.filter(|&start| !overlaps(busy, &(start..start + size)));
        let mut ranges: Vec<_> =
            starts.filter_map(|start| Some((self.cost_of_clearing(start..start + size, max_cost)?, start))).collect();
        ranges.sort_unstable();
        ranges.into_iter().find_map(|(_, start)| self.place_elsewhere(start..start + size))
    }

    fn blocks_in(&self, range: Range<usize>) -> impl Iterator<Item = (BlockId, Block)> {
        let downwards = self.by_offset.range(..range.end).rev().map(|(_, &id)| (id, self.blocks[id.0]));
        downwards.take_while(move |(_, block)| block.offset + block.size > range.start)
    }

    fn cost_of_clearing(&self, range: Range<usize>, max_cost: usize) -> Option<usize> {
        let largest = self.gaps.largest();
        self.blocks_in(range).try_fold(0, |cost, (_, block)| {
            Some(cost + block.size + BYTES_A_COPY)
                .filter(|&cost| cost < max_cost && block.pins == 0 && block.size <= largest)
        })
    }

    /// Gives each block of the range, the largest first, the smallest gap outside it that fits.
    fn place_elsewhere(&self, range: Range<usize>) -> Option<Moves> {
        let mut leaving: Vec<_> = self.blocks_in(range.clone()).collect();
        leaving.sort_by_key(|(_, block)| Reverse(block.size));
        let is_outside = |&(offset, gap): &(usize, usize)| offset + gap <= range.start || offset >= range.end;
        let mut gaps: Vec<_> = self.gaps.largest_first().filter(is_outside).take(leaving.len() + GAPS_TRIED).collect();
        let place = |(id, block): (BlockId, Block)| {
            let (offset, gap) = gaps.iter_mut().filter(|(_, gap)| *gap >= block.size).min_by_key(|(_, gap)| *gap)?;
            (*offset, *gap) = (*offset + block.size, *gap - block.size);
            Some((id, *offset - block.size))
        };
        leaving.into_iter().map(place).collect()
    }

    /// Carries out a plan that was made for the arena as it is.
    pub(super) fn vacate(&mut self, moves: Moves, backend: &dyn Backend) -> Result<()> {
        for (id, to) in moves {
            let Block { offset: from, size, .. } = self.blocks[id.0];
            // SAFETY: no thread has pinned the block, and its target lies in a gap, so the two do not overlap.
            unsafe { self.move_bytes(from, to, size, backend) }?;
            self.gaps.remove_range(to..to + size);
            self.gaps.release(from, size);
            self.by_offset.remove(&from);
            self.by_offset.insert(to, id);
            self.blocks[id.0].offset = to;
        }
        Ok(())
    }
}
