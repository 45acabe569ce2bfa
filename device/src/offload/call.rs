//! What a kernel call does while blocks may lie on the host.

use parking_lot::MutexGuard;

use super::Stream;
use crate::{
    Array, Buffer, Device, Error, Kernel, Phase, Place, Result,
    arena::{Arena, BlockId, Urgency},
    buffer::Access,
    kernels,
};

/// Keeps blocks on the card, or their memory on the host, while it lasts.
pub struct Secured {
    device: Device,
    /// With their serial numbers, since a block may be freed and its id used again.
    blocks: Vec<(BlockId, u64)>,
    is_on_host: bool,
}

impl Secured {
    pub(crate) fn new(device: &Device, arena: &mut Arena, blocks: &[BlockId], is_on_host: bool) -> Self {
        let blocks = blocks.iter().map(|&id| (id, arena.blocks[id.0].serial)).collect();
        let secured = Self { device: device.clone(), blocks, is_on_host };
        secured.count(arena, 1);
        secured
    }

    fn count(&self, arena: &mut Arena, change: isize) {
        for &(id, serial) in &self.blocks {
            let block = &mut arena.blocks[id.0];
            if block.serial == serial {
                let holds = if self.is_on_host { &mut block.host_holds } else { &mut block.holds };
                *holds = holds.strict_add_signed(change);
            }
        }
    }
}

impl Drop for Secured {
    fn drop(&mut self) {
        self.count(&mut self.device.0.arena.lock(), -1);
    }
}

impl Device {
    /// Makes sure that an optimiser's update of these buffers will not run out of memory. Either all get memory on the
    /// host, where the update can run, or all are on the card.
    #[doc(hidden)]
    pub fn secure(&self, buffers: &[&Buffer], op: &'static str) -> Result<Secured> {
        let (backend, mut arena) = (&*self.0.backend, self.0.arena.lock());
        let blocks: Vec<_> = buffers.iter().filter_map(|buffer| buffer.block()).collect();
        let accesses: Vec<_> = blocks.iter().map(|&block| Access { block, writes: false }).collect();
        self.holding(&mut arena, &accesses, |arena| {
            let is_on_host =
                !blocks.iter().all(|&id| arena.is_on_card(id)) && arena.find_host_memory_for(&accesses, backend);
            if !is_on_host {
                self.fetch_all(arena, &accesses, op)?;
            }
            Ok(Secured::new(self, arena, &blocks, is_on_host))
        })
    }

    /// Brings a buffer to the card, and keeps it there.
    #[doc(hidden)]
    pub fn hold(&self, buffer: &Buffer) -> Result<Secured> {
        let (mut arena, block) = (self.0.arena.lock(), buffer.block());
        self.bring_in(&mut arena, block.map(|block| Access { block, writes: false }).as_slice())?;
        Ok(Secured::new(self, &mut arena, block.as_slice(), false))
    }

    /// Brings a call's operands to the card, and looks ahead. If it gives true, the call has gone to the host instead.
    pub(crate) fn place_call(
        &self,
        arena: &mut MutexGuard<'_, Arena>,
        kernel: &dyn Kernel,
        (accesses, arrays): (&[Access], &[Array]),
        seconds: f64,
    ) -> Result<bool> {
        let backend = &*self.0.backend;
        // An empty operand has no block, and would put the two lists out of step.
        let for_host = kernels::for_host(kernel).filter(|_| accesses.len() == arrays.len());
        let full = arena.full(backend);
        let prefers_host = arena.note_call(kernel.name(), accesses, for_host.is_some(), seconds, full)
            && !accesses.iter().all(|access| arena.blocks[access.block.0].holds > 0);
        let fits_host = |arena: &mut Arena| arena.find_host_memory_for(accesses, backend);

        self.holding(arena, accesses, |arena| {
            let on_card = (!(prefers_host && fits_host(arena))).then(|| self.fetch_all(arena, accesses, kernel.name()));
            let is_on_host = match (on_card, for_host) {
                (None | Some(Err(Error::OutOfMemory(_))), Some(kernel)) if fits_host(arena) => {
                    arena.launch_on_host(kernel, accesses, arrays, backend).map(|()| true)
                }
                (on_card, _) => on_card.expect("the host's memory lasts").map(|()| false),
            }?;
            let ready = |it: &Access| arena.streams.ready_time(&arena.range_of(it.block), it.writes) + seconds;
            let on_card = accesses.iter().filter(|_| !is_on_host);
            let end = on_card.map(ready).fold(arena.streams.clock(Stream::Kernels), f64::max);
            self.fetch_ahead(arena, end).map(|()| is_on_host)
        })
    }

    /// Makes the kernels wait for the updates on the host. Copies that only prepare for later calls go on.
    pub(crate) fn follow_host_updates(&self) -> Result<()> {
        let Some(updates) = self.0.arena.lock().streams.pending_updates() else { return Ok(()) };
        self.observe_stall(|| self.0.arena.lock().streams.follow(Stream::Kernels, &updates))
    }

    /// Brings blocks to the card for something other than a kernel.
    pub(crate) fn bring_in(&self, arena: &mut MutexGuard<'_, Arena>, accesses: &[Access]) -> Result<()> {
        self.holding(arena, accesses, |arena| self.fetch_all(arena, accesses, "a copy"))
    }

    /// After a call on the card: starts writing back the outputs that the host needed last time.
    pub(crate) fn end_call(&self, accesses: &[Access], seconds: f64) -> Result<()> {
        let mut arena = self.0.arena.lock();
        arena.streams.advance(Stream::Kernels, seconds);
        // Another thread may have stopped it.
        if arena.offload.is_none() {
            return Ok(());
        }
        for &Access { block, .. } in accesses {
            if !std::mem::take(&mut arena.offload().residences[block.0].will_leave) || arena.blocks[block.0].pins > 0 {
                continue;
            }
            // A guess is not worth another block's copy.
            let limit = arena.host_limit.get(&*self.0.backend);
            if arena.offload().residences[block.0].host.is_some()
                || arena.pool.has_room(arena.blocks[block.0].size, limit)
            {
                arena.write_back(block, &*self.0.backend)?;
            }
        }
        Ok(())
    }

    /// Keeps the blocks from being sent away while `work` opens the lock.
    fn holding<R>(
        &self,
        arena: &mut MutexGuard<'_, Arena>,
        accesses: &[Access],
        work: impl FnOnce(&mut MutexGuard<'_, Arena>) -> R,
    ) -> R {
        accesses.iter().for_each(|access| arena.blocks[access.block.0].holds += 1);
        let result = work(arena);
        accesses.iter().for_each(|access| arena.blocks[access.block.0].holds -= 1);
        result
    }

    fn fetch_all(&self, arena: &mut MutexGuard<'_, Arena>, accesses: &[Access], op: &'static str) -> Result<()> {
        for &Access { block, .. } in accesses {
            if !arena.is_on_card(block) {
                let fetch = |arena: &mut Arena| Ok(arena.fetch(block, Urgency::Now, &*self.0.backend)?.then_some(()));
                self.find_room(arena, arena.blocks[block.0].size, op, fetch)?;
            }
        }
        Ok(())
    }
}

impl Arena {
    /// Tells the forecast of a call, and says whether the call is meant for the host.
    fn note_call(
        &mut self,
        name: &'static str,
        accesses: &[Access],
        can_run_on_host: bool,
        seconds: f64,
        full: usize,
    ) -> bool {
        let bytes = accesses.iter().map(|access| self.blocks[access.block.0].size).sum();
        let live = self.stats().allocated.0;
        let (offload, place) = (self.offload(), Place::current());
        if place.phase == Phase::Recompute {
            for access in accesses {
                offload.change(access.block, |residence, forecast| {
                    let next_use = forecast.note_replay(&mut residence.history);
                    residence.expect(next_use, forecast.now);
                });
            }
            return false;
        }
        let call = offload.forecast.begin_call(name, &place, seconds);
        let is_for_host = can_run_on_host && offload.shares.assign(bytes, full, live, place.phase);
        offload.forecast.plan(call, is_for_host);
        for (operand, access) in accesses.iter().enumerate() {
            offload.change(access.block, |residence, forecast| {
                residence.history.has_left |= is_for_host;
                let (next_use, will_leave) = forecast.note_use(&mut residence.history, call, operand, access.writes);
                residence.expect(next_use, forecast.now);
                residence.will_leave = will_leave;
            });
        }
        is_for_host
    }
}
