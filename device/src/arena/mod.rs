//! The caching allocator: one range of addresses, mapped at its top as it grows, whose blocks can move.

mod compact;
mod gaps;
#[cfg(test)]
mod tests;
mod vacate;

use std::{collections::BTreeMap, ops::Range};

use gaps::Gaps;

use crate::{
    Backend, Bytes, MemoryStats, Phase, Result, Stream,
    failing::Failing,
    observe::Ledger,
    offload::{HostLimit, Offload, Pool, Streams},
};

const ALIGNMENT: usize = 256;
/// Small chunks keep a small program small. Large ones map sixteen times faster.
const SMALL_CHUNK: usize = 2 << 20;
const LARGE_CHUNK: usize = 32 << 20;
const SMALL_CHUNKS_END: usize = 64 << 20;
/// The arena grows to 1/200 above the most that was allocated. Past that, blocks slide together instead.
const SLACK_DIVISOR: usize = 200;
/// A full arena keeps 1/40 of itself free where evicting allows that. With less, gaps are too small and blocks move.
const HEADROOM_DIVISOR: usize = 40;

/// The seconds that a search for a range is ready to wait for copies, at each of its tries.
const PATIENCES: [f64; 7] = [0.0, 1e-3, 3e-3, 8e-3, 20e-3, 50e-3, f64::INFINITY];

/// Names a block wherever it moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockId(pub usize);

#[derive(Clone, Copy, Default)]
pub(crate) struct Block {
    /// It means nothing while the block is not on the card.
    offset: usize,
    pub size: usize,
    is_on_card: bool,
    /// Threads that hold its address now. It moves only at zero.
    pub pins: usize,
    /// Calls that are about to use it. It may move within the card, and leaves that only at zero.
    pub holds: usize,
    /// Those who count on its memory on the host. That can go to another block only at zero.
    pub host_holds: usize,
    /// Tells it from other blocks that have had its id.
    pub serial: u64,
}

/// Whether a range is worth making the kernels wait for a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    Ahead,
}

#[derive(Default)]
pub(crate) struct Arena {
    pub blocks: Vec<Block>,
    spare_ids: Vec<BlockId>,
    by_offset: BTreeMap<usize, BlockId>,
    gaps: Gaps,
    pins: usize,
    /// The most allocated since the cache was last emptied.
    high_water: usize,
    /// What was reserved when the device last refused to map more, unless it has mapped more since.
    refused_at: Option<usize>,
    /// Here `allocated` leaves out what lies on the host.
    pub stats: MemoryStats,
    pub ledger: Ledger,
    pub failing: Failing,
    /// `None` while no block has to go to the host.
    pub offload: Option<Box<Offload>>,
    pub streams: Streams,
    pub pool: Pool,
    pub host_limit: HostLimit,
    /// Whether offloading starts without a word.
    pub is_quiet: bool,
}

fn chunk_at(offset: usize) -> usize {
    if offset < SMALL_CHUNKS_END { SMALL_CHUNK } else { LARGE_CHUNK }
}

fn chunk_ceiling(offset: usize) -> usize {
    offset.next_multiple_of(chunk_at(offset))
}

pub(crate) fn chunk_floor(offset: usize) -> usize {
    offset - offset % chunk_at(offset)
}

/// The bytes of the arena that an allocation takes.
pub fn block_size(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

/// The least budget above this one that lets the arena reserve more.
pub fn next_budget(budget: Bytes) -> Bytes {
    Bytes(chunk_ceiling(budget.0 + 1))
}

impl Arena {
    pub fn stats(&self) -> MemoryStats {
        let allocated = Bytes(self.stats.allocated.0 + self.stats.on_host.0);
        MemoryStats { allocated, reserved_on_host: Bytes(self.pool.reserved), ..self.stats }
    }

    pub fn snapshot(&self) -> (MemoryStats, Ledger) {
        (self.stats(), self.ledger.clone())
    }

    pub fn note_eviction(&mut self, bytes: usize) {
        self.stats.evicted.0 += bytes;
    }

    /// If an allocation fits but leaves too little room between the blocks: the bytes that it lacks, and those it leaves.
    pub fn lack_of_headroom(&self, bytes: usize, backend: &dyn Backend) -> Option<(usize, usize)> {
        let free = self.full(backend).checked_sub(self.stats.allocated.0 + bytes)?;
        let lack = self.lack_with_headroom(bytes, backend);
        (lack > 0).then_some((lack, free))
    }

    /// What must be freed for these bytes to fit and leave headroom.
    pub fn lack_with_headroom(&self, bytes: usize, backend: &dyn Backend) -> usize {
        let full = self.full(backend);
        (self.stats.allocated.0 + bytes + full / HEADROOM_DIVISOR).saturating_sub(full)
    }

    /// The limit, or less if the device has been seen to have no more.
    pub fn full(&self, backend: &dyn Backend) -> usize {
        self.limit(backend).min(self.refused_at.unwrap_or(usize::MAX))
    }

    /// What must be freed before an allocation that has just failed can fit. Zero if only pins stood in its way.
    pub fn shortfall(&self, bytes: usize, backend: &dyn Backend) -> usize {
        let needed = self.stats.allocated.0 + block_size(bytes);
        // Within the limit, it has already taken all that the device would give.
        needed.saturating_sub(if needed > self.limit(backend) { self.limit(backend) } else { self.stats.reserved.0 })
    }

    /// The most that it may reserve.
    pub fn limit(&self, backend: &dyn Backend) -> usize {
        chunk_floor(backend.capacity().min(self.stats.budget.map_or(usize::MAX, |budget| budget.0)))
    }

    /// The limit, or less if the device has no room for that.
    pub fn limit_now(&self, backend: &dyn Backend) -> usize {
        self.limit(backend).min(backend.room().map_or(usize::MAX, |room| chunk_floor(self.stats.reserved.0 + room)))
    }

    /// Gives back what a failed allocation mapped, as far as it is still free.
    pub fn trim_to(&mut self, reserved: Bytes, backend: &dyn Backend) -> Result<()> {
        let top = self.gaps.start_of_gap_ending_at(self.stats.reserved.0);
        self.shrink_to(reserved.0.max(chunk_ceiling(top)), backend)
    }

    pub fn reset_peak(&mut self) {
        self.stats.peak_allocated = self.stats.allocated;
        self.stats.peak_reserved = self.stats.reserved;
        self.stats.peak_on_host = self.stats.on_host;
    }

    pub fn set_budget(&mut self, budget: Option<Bytes>, backend: &dyn Backend) {
        let old_limit = self.limit(backend);
        self.stats.budget = budget;
        if self.limit(backend) > old_limit {
            self.stop_offloading(backend);
        }
    }

    pub fn has_pins(&self) -> bool {
        self.pins > 0
    }

    /// `None` if the bytes do not fit, or if pinned blocks stand in the way.
    pub fn allocate(&mut self, bytes: usize, backend: &dyn Backend) -> Result<Option<BlockId>> {
        let size = block_size(bytes);
        let Some(offset) = self.find_range(size, Urgency::Now, backend)? else { return Ok(None) };
        let id = self.spare_ids.pop().unwrap_or_else(|| {
            self.blocks.push(Block::default());
            BlockId(self.blocks.len() - 1)
        });
        self.stats.blocks += 1;
        self.stats.allocations += 1;
        self.blocks[id.0] = Block { size, serial: self.stats.allocations, ..Block::default() };
        self.ledger.open(id.0, size);
        self.put_in(id, offset);
        self.offload.iter_mut().for_each(|offload| offload.open(id, size));
        Ok(Some(id))
    }

    pub fn free(&mut self, id: BlockId) {
        if self.is_on_card(id) {
            self.take_out(id);
        } else {
            self.stats.on_host.0 -= self.blocks[id.0].size;
        }
        self.offload.iter_mut().for_each(|offload| offload.close(id, &mut self.pool));
        self.blocks[id.0].serial = 0;
        self.spare_ids.push(id);
        self.ledger.close(id.0);
        self.stats.blocks -= 1;
    }

    /// Takes a free range, for [`put_in`](Self::put_in).
    pub fn find_range(&mut self, size: usize, urgency: Urgency, backend: &dyn Backend) -> Result<Option<usize>> {
        if !self.streams.has_copies()
            && let Some(offset) = self.take_from_gap(size)
        {
            return Ok(Some(offset));
        }
        if self.gaps.largest() < size && !self.grow_for(size, backend)? {
            return Ok(None);
        }
        // Whatever uses or moves a range that a copy still uses has to wait for it. So those count as taken, and are let
        // in a few at a time, as their copies end.
        for patience in PATIENCES {
            let busy = self.streams.busy_ranges(patience);
            let withheld = self.gaps.withhold(&busy);
            let may_move = self.gaps.largest() < size && (urgency == Urgency::Now || patience == 0.0);
            let opened = if may_move { self.open_gap(size, &busy, backend) } else { Ok(()) };
            let offset = opened.map(|()| self.take_from_gap(size));
            withheld.into_iter().for_each(|range| self.gaps.release(range.start, range.len()));
            if busy.is_empty() || !matches!(offset, Ok(None)) {
                return offset;
            }
        }
        unreachable!("every copy ends")
    }

    pub fn put_in(&mut self, id: BlockId, offset: usize) {
        let block = &mut self.blocks[id.0];
        (block.offset, block.is_on_card) = (offset, true);
        self.by_offset.insert(offset, id);
        self.stats.allocated.0 += block.size;
        self.stats.peak_allocated = self.stats.peak_allocated.max(self.stats.allocated);
        self.stats.peak_reserved = self.stats.peak_reserved.max(self.stats.reserved);
        self.high_water = self.high_water.max(self.stats.allocated.0);
    }

    pub fn take_out(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.0];
        block.is_on_card = false;
        self.by_offset.remove(&block.offset);
        self.gaps.release(block.offset, block.size);
        self.stats.allocated.0 -= block.size;
    }

    pub fn is_on_card(&self, id: BlockId) -> bool {
        self.blocks[id.0].is_on_card
    }

    pub fn ids_on_card(&self) -> impl Iterator<Item = BlockId> {
        self.by_offset.values().copied()
    }

    pub fn range_of(&self, id: BlockId) -> Range<usize> {
        let Block { offset, size, .. } = self.blocks[id.0];
        offset..offset + size
    }

    /// The block's offset, which holds until `unpin`.
    pub fn pin(&mut self, id: BlockId) -> usize {
        self.pins += 1;
        self.blocks[id.0].pins += 1;
        self.blocks[id.0].offset
    }

    pub fn unpin(&mut self, id: BlockId) {
        self.pins -= 1;
        self.blocks[id.0].pins -= 1;
    }

    /// Slides every block to the bottom and gives the rest back. Nothing may be pinned.
    pub fn empty_cache(&mut self, backend: &dyn Backend) -> Result<()> {
        let (mut gaps, top) = (self.gaps.to_vec(), self.stats.reserved.0);
        // Blocks move only between gaps, so those that reach the very top need an empty one above them.
        gaps.extend((self.gaps.start_of_gap_ending_at(top) == top).then_some((top, 0)));
        self.slide_together(&gaps, backend)?;
        (self.high_water, self.refused_at) = (self.stats.allocated.0, None);
        backend.link().inspect(|&link| self.pool.trim(0, link));
        self.shrink_to(chunk_ceiling(self.stats.allocated.0), backend)
    }

    /// Forward fills a gap from its bottom, and backward from its top. That keeps gradients apart from saved values, which
    /// then leave wider gaps as they go. The arena's own top stays free, since growing adds to that gap.
    fn take_from_gap(&mut self, size: usize) -> Option<usize> {
        self.gaps.take(size, |gap| gap.end < self.stats.reserved.0 && Phase::current() != Phase::Forward)
    }

    /// Grows for a block that no gap fits, as far as the slack and the budget allow. False if it would pass the budget.
    fn grow_for(&mut self, size: usize, backend: &dyn Backend) -> Result<bool> {
        let limit = self.limit(backend);
        let needed = self.stats.allocated.0 + size;
        if needed > limit {
            return Ok(false);
        }
        let high_water = self.high_water.max(needed);
        let allowed = chunk_floor(high_water + high_water / SLACK_DIVISOR).max(chunk_ceiling(high_water));
        let end_on_top = self.gaps.start_of_gap_ending_at(self.stats.reserved.0) + size;
        // The slack is there to spare a move. Where blocks would move all the same, it is not taken.
        let fits_on_top = end_on_top <= allowed.min(limit);
        self.grow_to(chunk_ceiling(if fits_on_top { end_on_top } else { needed }), backend).map(|()| true)
    }

    /// Stops early when the device has no more.
    fn grow_to(&mut self, reserved: usize, backend: &dyn Backend) -> Result<()> {
        while self.stats.reserved.0 < reserved {
            let top = self.stats.reserved.0;
            self.stats.driver_calls += 1;
            if !backend.map(backend.base() + top as u64, chunk_at(top))? {
                self.refused_at = Some(top);
                break;
            }
            self.refused_at.take_if(|refused_at| *refused_at <= top);
            self.gaps.release(top, chunk_at(top));
            self.stats.reserved.0 += chunk_at(top);
        }
        Ok(())
    }

    /// No block may lie above `reserved`.
    fn shrink_to(&mut self, reserved: usize, backend: &dyn Backend) -> Result<()> {
        while self.stats.reserved.0 > reserved {
            let top = self.stats.reserved.0;
            let chunk = top - chunk_at(top - 1);
            let gap = self.gaps.start_of_gap_ending_at(top);
            assert!(gap <= chunk, "a block lies in the chunk to unmap");
            self.streams.wait_for_range(Stream::Kernels, &(chunk..top), true)?;
            // SAFETY: chunks are mapped by `chunk_at`, so this is a whole one. It lies within a gap, and the kernels,
            // which `unmap` waits for, follow the copies that used it.
            unsafe { backend.unmap(backend.base() + chunk as u64, top - chunk) }?;
            self.gaps.remove_range(chunk..top);
            self.stats.driver_calls += 1;
            self.stats.reserved.0 = chunk;
        }
        Ok(())
    }
}
