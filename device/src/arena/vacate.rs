//! Choosing blocks to move out of a range, to gaps elsewhere. Sliding alone moves everything between the gaps that it
//! joins, which in a full arena lie far apart. Blocks that leave bring that free space to the range instead.

use std::ops::Range;

use super::{Arena, Block, BlockId, compact::overlaps};
use crate::{Backend, Result};

/// Starting a copy takes about as long as moving this much.
const BYTES_A_COPY: usize = 4 << 20;
/// A range that is cheap to clear is mostly free, so it holds one of the largest gaps.
const GAPS_TRIED: usize = 16;
/// Trying a gap takes the host's time, so a search tries one for each this much that it could still save.
const BYTES_A_TRY: usize = 16 << 20;
/// Most of the free space is in this many gaps.
const GAPS_FILLED: usize = 32;

/// Blocks with their new offsets.
type Moves = Vec<(BlockId, usize)>;

/// Where a range grows.
#[derive(Clone, Copy)]
enum Towards {
    Top,
    Bottom,
    SmallerBlock,
}

/// A plan for a range that grows from a gap, a block at a time. Each block leaves if a gap outside fits it, and
/// otherwise stays, to slide.
struct Clearing {
    range: Range<usize>,
    /// In the range, after the moves.
    free: usize,
    /// The bytes that leave or slide, and an allowance for each copy.
    cost: usize,
    moves: Moves,
    /// What the moves leave of the gaps outside.
    outside: Vec<Range<usize>>,
}

impl Arena {
    /// Moves after which a gap of `size` is open or a short slide away. Empty unless both cost less than `max_cost`.
    pub(super) fn plan_vacating(&self, size: usize, busy: &[Range<usize>], mut max_cost: usize) -> Moves {
        let gaps: Vec<_> = self.gaps.largest_first().take(GAPS_FILLED).collect();
        let mut best = Moves::new();
        for (tried, gap) in gaps.iter().take(GAPS_TRIED).enumerate() {
            if max_cost <= tried * BYTES_A_TRY {
                break;
            }
            for towards in [Towards::Top, Towards::Bottom, Towards::SmallerBlock] {
                let mut clearing = Clearing::new(gap, &gaps);
                while clearing.free < size
                    && let Some(id) = self.next_block(&clearing.range, towards, busy)
                    && clearing.cost + self.blocks[id.0].size < max_cost
                {
                    clearing.add(id, size, self);
                }
                if clearing.free >= size && clearing.cost < max_cost {
                    (max_cost, best) = (clearing.cost, clearing.moves);
                }
            }
        }
        best
    }

    /// A block that touches the range and may move.
    fn next_block(&self, range: &Range<usize>, towards: Towards, busy: &[Range<usize>]) -> Option<BlockId> {
        let may_move = |&id: &BlockId| self.blocks[id.0].pins == 0 && !overlaps(busy, &self.range_of(id));
        let above = || self.by_offset.get(&range.end).copied().filter(may_move);
        let below = || {
            let (_, &id) = self.by_offset.range(..range.start).next_back()?;
            // A busy range can lie in between, and be neither a block nor a gap.
            Some(id).filter(|&id| self.range_of(id).end == range.start).filter(may_move)
        };
        match towards {
            Towards::Top => above(),
            Towards::Bottom => below(),
            Towards::SmallerBlock => above().into_iter().chain(below()).min_by_key(|id| self.blocks[id.0].size),
        }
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

impl Clearing {
    fn new(gap: &Range<usize>, gaps: &[Range<usize>]) -> Self {
        let outside = gaps.iter().filter(|&other| other != gap).cloned().collect();
        Self { range: gap.clone(), free: gap.len(), cost: 0, moves: Moves::new(), outside }
    }

    /// Grows by a block that touches the range, and by the gap beyond it.
    fn add(&mut self, id: BlockId, wanted: usize, arena: &Arena) {
        let block = arena.range_of(id);
        let beyond = if block.start == self.range.end {
            self.range.end = arena.gaps.end_of_gap_starting_at(block.end);
            block.end..self.range.end
        } else {
            self.range.start = arena.gaps.start_of_gap_ending_at(block.start);
            self.range.start..block.start
        };
        if !beyond.is_empty() {
            // That gap is no longer outside, so the blocks that were bound for it stay.
            self.outside.retain(|gap| gap.end != beyond.end);
            let staying = self.moves.extract_if(.., |(_, to)| beyond.contains(to));
            self.free += beyond.len() - staying.map(|(id, _)| arena.blocks[id.0].size).sum::<usize>();
        }
        let leaves = self.free < wanted && self.send_away(id, block.len());
        // Blocks that slide share a copy with those that they touch.
        self.cost += block.len() + if leaves || !beyond.is_empty() { BYTES_A_COPY } else { 0 };
    }

    /// Gives a block the smallest gap outside that fits, if there is one.
    fn send_away(&mut self, id: BlockId, size: usize) -> bool {
        let fitting = self.outside.iter_mut().filter(|gap| gap.len() >= size);
        let Some(gap) = fitting.min_by_key(|gap| gap.len()) else { return false };
        self.moves.push((id, gap.start));
        gap.start += size;
        self.free += size;
        true
    }
}
