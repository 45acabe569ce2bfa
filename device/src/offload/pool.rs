//! The host's memory for blocks. Locking pages is slow, so what is freed is kept for the next block of its size.

use std::collections::BTreeMap;

use memmap2::{MmapOptions, MmapRaw};

use super::{
    link::{HostRange, Link, Stream},
    streams::{Fence, Streams},
};
use crate::{Backend, DeviceKind, Result, failing::Failing};

const PAGE: usize = 4 << 10;
/// A block may take a spare that is this share larger than itself.
const WASTE_DIVISOR: usize = 8;
/// How many spares that fit are asked whether the streams are done with them.
const SPARES_TRIED: usize = 4;

/// One mapping, with the last work that each stream was given on it.
pub(super) struct HostBlock {
    /// The dry device has none.
    memory: Option<MmapRaw>,
    size: usize,
    is_page_locked: bool,
    fences: [Option<Fence>; 4],
}

impl HostBlock {
    fn new(size: usize, backend: &dyn Backend, link: &dyn Link) -> Option<Self> {
        let mut block = Self { memory: None, size, is_page_locked: false, fences: Default::default() };
        if backend.kind() != DeviceKind::Dry {
            let memory = block.memory.insert(MmapOptions::new().len(size).map_anon().ok()?.into());
            // Huge pages lock faster. A system without them refuses the advice, which does no harm.
            #[cfg(target_os = "linux")]
            let _ = memory.advise(memmap2::Advice::HugePage);
            // SAFETY: it is a whole mapping, and `release` unlocks it before it goes.
            block.is_page_locked = unsafe { link.lock_pages(block.address(), size) };
        }
        Some(block)
    }

    /// Zero on the dry device.
    pub fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.as_mut_ptr().expose_provenance() as u64)
    }

    pub fn first(&self, bytes: usize) -> HostRange {
        assert!(bytes <= self.size);
        HostRange { address: self.address(), bytes, is_page_locked: self.is_page_locked }
    }

    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        self.fences.iter().flatten()
    }

    /// When the work on it ends, by the clocks.
    pub fn busy_until(&self) -> f64 {
        self.fences().map(|fence| fence.end).fold(0.0, f64::max)
    }

    /// When a stream's work on it ends, by the clocks.
    pub fn end_of(&self, stream: Stream) -> f64 {
        self.fences[stream as usize].as_ref().map_or(0.0, |fence| fence.end)
    }

    /// Makes `stream` wait for the work on it. [`note`](Self::note) must follow the work that `stream` then gets.
    pub fn hand_to(&self, stream: Stream, streams: &mut Streams) -> Result<()> {
        self.fences().try_for_each(|fence| streams.follow(stream, fence))
    }

    pub fn note(&mut self, fence: Fence) {
        let stream = fence.stream;
        self.fences[stream as usize] = Some(fence);
    }

    fn release(self, link: &dyn Link) {
        // After a failure of the driver a copy may still be under way, so the memory has to stay.
        if self.fences().any(|fence| fence.wait().is_err()) {
            return std::mem::forget(self);
        }
        if self.is_page_locked {
            // SAFETY: `new` locked it, and the work on it has ended.
            unsafe { link.unlock_pages(self.address()) };
        }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    /// By size, and then by age.
    spares: BTreeMap<(usize, u64), HostBlock>,
    returns: u64,
    used: usize,
    peak_used: usize,
    pub reserved: usize,
    pub failing: Failing,
}

impl Pool {
    pub fn has_room(&self, bytes: usize, limit: usize) -> bool {
        self.used + bytes.next_multiple_of(PAGE) <= limit
    }

    /// `None` if the limit or the system refuses.
    pub(super) fn take(&mut self, bytes: usize, limit: usize, now: f64, backend: &dyn Backend) -> Option<HostBlock> {
        let fails = self.failing.refuses_next();
        let (size, link) = (bytes.next_multiple_of(PAGE), backend.link()?);
        if fails || !self.has_room(bytes, limit) {
            return None;
        }
        // Spares of sizes that do not come again must not pile up.
        let cap = limit.min(2 * self.peak_used.max(self.used + size));
        let largest = (size + size / WASTE_DIVISOR).min(limit - self.used);
        let fitting: Vec<_> = self.spares.range((size, 0)..=(largest, u64::MAX)).take(SPARES_TRIED).collect();
        let must_wait = self.reserved + size > cap;
        let idle = fitting.iter().find(|(_, spare)| spare.busy_until() <= now);
        let block = match idle.or(fitting.first().filter(|_| must_wait)).map(|&(&key, _)| key) {
            Some(key) => self.spares.remove(&key)?,
            None => {
                self.trim(cap - size, link);
                HostBlock::new(size, backend, link).inspect(|_| self.reserved += size)?
            }
        };
        self.used += block.size;
        self.peak_used = self.peak_used.max(self.used);
        Some(block)
    }

    pub(super) fn give_back(&mut self, block: HostBlock) {
        self.used -= block.size;
        self.returns += 1;
        self.spares.insert((block.size, self.returns), block);
    }

    /// Frees spares, the oldest first, until no more than `reserved` is left or none is.
    pub fn trim(&mut self, reserved: usize, link: &dyn Link) {
        if self.reserved <= reserved {
            return;
        }
        let mut keys: Vec<_> = self.spares.keys().copied().collect();
        keys.sort_unstable_by_key(|&(_, age)| std::cmp::Reverse(age));
        while self.reserved > reserved
            && let Some(spare) = keys.pop().and_then(|key| self.spares.remove(&key))
        {
            self.reserved -= spare.size;
            spare.release(link);
        }
    }
}
