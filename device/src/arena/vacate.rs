//! Opening a gap by moving the blocks in its way to gaps elsewhere. Where gaps lie far apart, this moves far fewer
//! bytes than sliding everything between them.

use std::{cmp::Reverse, ops::Range};

use super::{Arena, Block, BlockId};
use crate::{Backend, Result};

/// Starting a copy takes about as long as moving this much.
const BYTES_A_COPY: usize = 4 << 20;
/// Only the cheapest few ranges are tried, since each try places all of its blocks.
const MAX_TRIES: usize = 32;

/// Blocks with their new offsets.
pub(super) struct Vacating {
    /// In bytes moved, with an allowance for each copy.
    pub cost: usize,
    moves: Vec<(BlockId, usize)>,
}

impl Arena {
    /// The cheapest way under `most_cost` to clear `size` bytes.
    pub(super) fn plan_vacating(&self, size: usize, most_cost: usize) -> Option<Vacating> {
        if most_cost <= BYTES_A_COPY {
            return None;
        }
        let blocks: Vec<_> = self.by_offset.values().map(|&id| (id, self.blocks[id.0])).collect();
        let end_of = |index: usize| blocks[index].1.offset + blocks[index].1.size;
        let cost_of = |block: Block| {
            if block.pins > 0 || block.size > self.gaps.largest() { most_cost } else { block.size + BYTES_A_COPY }
        };

        // Each range starts where a block ends, or at the bottom.
        let (mut ranges, mut end, mut cost) = (Vec::new(), 0, 0_u128);
        for first in 0..blocks.len() {
            let start = first.checked_sub(1).map_or(0, end_of);
            if start + size > self.stats.reserved.0 {
                break;
            }
            while end < blocks.len() && (end == first || blocks[end].1.offset < start + size) {
                cost += cost_of(blocks[end].1) as u128;
                end += 1;
            }
            ranges.extend((cost < most_cost as u128).then_some((cost as usize, start, first, end)));
            cost -= cost_of(blocks[first].1) as u128;
        }
        ranges.sort_unstable();

        ranges.into_iter().take(MAX_TRIES).find_map(|(cost, start, first, end)| {
            let mut elsewhere = self.gaps.clone();
            elsewhere.remove_range(Range { start, end: start + size });
            let mut leaving = blocks[first..end].to_vec();
            leaving.sort_by_key(|(_, block)| Reverse(block.size));
            let moves = leaving.into_iter().map(|(id, block)| Some((id, elsewhere.take(block.size)?)));
            Some(Vacating { cost, moves: moves.collect::<Option<_>>()? })
        })
    }

    /// Carries out a plan that was made for the arena as it is.
    pub(super) fn vacate(&mut self, plan: Vacating, backend: &dyn Backend) -> Result<()> {
        for (id, to) in plan.moves {
            let Block { offset: from, size, .. } = self.blocks[id.0];
            // SAFETY: no thread has pinned the block, and its target lies in a gap, so the two do not overlap.
            unsafe { backend.move_bytes(backend.base() + from as u64, backend.base() + to as u64, size) }?;
            self.gaps.remove_range(to..to + size);
            self.gaps.release(from, size);
            self.by_offset.remove(&from);
            self.by_offset.insert(to, id);
            self.blocks[id.0].offset = to;
            self.stats.moved.0 += size;
        }
        Ok(())
    }
}
