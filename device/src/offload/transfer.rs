//! Moving one block between the card and the host.

use super::{FAR, HostRange, Link, Stream, streams::Fence};
use crate::{
    Backend, Result,
    arena::{Arena, BlockId, Urgency},
    buffer::Access,
};

pub(super) fn link_of(backend: &dyn Backend) -> &dyn Link {
    backend.link().expect("offloading starts only with a link")
}

impl Arena {
    /// Gives it memory on the host, if it has none. False if there is no more.
    fn find_host_memory(&mut self, id: BlockId, backend: &dyn Backend) -> bool {
        if self.offload().residences[id.0].host.is_none() {
            let (limit, now) = (self.host_limit.get(backend), self.streams.clock(Stream::Kernels));
            while !self.pool.has_room(self.blocks[id.0].size, limit) && self.give_up_a_host_copy() {}
            self.offload().residences[id.0].host = self.pool.take(self.blocks[id.0].size, limit, now, backend);
        }
        self.offload().residences[id.0].host.is_some()
    }

    /// Gives them all memory on the host, and none at the cost of another of them.
    pub(super) fn find_host_memory_for(&mut self, accesses: &[Access], backend: &dyn Backend) -> bool {
        accesses.iter().for_each(|access| self.blocks[access.block.0].host_holds += 1);
        let is_found = accesses.iter().all(|access| self.find_host_memory(access.block, backend));
        accesses.iter().for_each(|access| self.blocks[access.block.0].host_holds -= 1);
        is_found
    }

    /// Takes the host's memory from the block on the card that is least likely to leave. False if none has any to spare.
    fn give_up_a_host_copy(&mut self) -> bool {
        let offload = self.offload.as_mut().expect("offloading has started");
        let can_spare = |id: &BlockId| offload.residences[id.0].host.is_some() && self.blocks[id.0].host_holds == 0;
        let Some(id) = offload.on_card.iter().flatten().map(|&(_, id)| id).find(can_spare) else { return false };
        offload.outdate_host(id);
        offload.residences[id.0].host.take().into_iter().for_each(|host| self.pool.give_back(host));
        true
    }

    /// Makes the host's copy current. No thread has pinned it to write. False if the host has no memory for it.
    pub(super) fn write_back(&mut self, id: BlockId, backend: &dyn Backend) -> Result<bool> {
        if !self.find_host_memory(id, backend) {
            return Ok(false);
        }
        if !self.offload().residences[id.0].is_current_on_host {
            self.copy(id, Stream::ToHost, backend)?;
            self.offload().residences[id.0].is_current_on_host = true;
            self.stats.sent_to_host.0 += self.blocks[id.0].size;
        }
        Ok(true)
    }

    /// Frees its range of the arena. It is not pinned, and is current on the host.
    pub(super) fn leave_card(&mut self, id: BlockId) {
        self.take_out(id);
        self.offload().idle_steps = 0;
        self.ledger.set_on_host(id.0, true);
        self.stats.on_host.0 += self.blocks[id.0].size;
        self.stats.peak_on_host = self.stats.peak_on_host.max(self.stats.on_host);
        self.offload().change(id, |residence, forecast| {
            if residence.is_fetched_ahead {
                residence.fetch_from = forecast.now.midpoint(residence.key % FAR);
            }
            (residence.is_on_card, residence.is_fetched_ahead, residence.history.has_left) = (false, false, true);
        });
    }

    /// Brings it to the card, unless it is there. False if there is no room.
    pub(super) fn fetch(&mut self, id: BlockId, urgency: Urgency, backend: &dyn Backend) -> Result<bool> {
        if self.is_on_card(id) {
            return Ok(true);
        }
        let size = self.blocks[id.0].size;
        let Some(offset) = self.find_range(size, urgency, backend)? else { return Ok(false) };
        self.put_in(id, offset);
        if let Err(error) = self.copy(id, Stream::ToCard, backend) {
            self.take_out(id);
            return Err(error);
        }
        self.ledger.set_on_host(id.0, false);
        self.stats.on_host.0 -= size;
        self.stats.fetched_from_host.0 += size;
        self.offload().change(id, |residence, _| residence.is_on_card = true);
        Ok(true)
    }

    /// Where it can be read once the fences have passed, if it is not on the card.
    pub(crate) fn only_on_host(&mut self, id: BlockId) -> Option<(HostRange, impl FnOnce() -> Result<()> + use<>)> {
        let residence = self.offload.as_ref().map(|offload| &offload.residences[id.0]).filter(|it| !it.is_on_card)?;
        let host = residence.host.as_ref()?;
        let fences: Vec<Fence> = host.fences().cloned().collect();
        Some((host.first(residence.size), move || fences.iter().try_for_each(Fence::wait)))
    }

    fn copy(&mut self, id: BlockId, stream: Stream, backend: &dyn Backend) -> Result<()> {
        let range = self.range_of(id);
        let residence = &mut self.offload.as_mut().expect("offloading has started").residences[id.0];
        let host = residence.host.as_mut().expect("it has memory on the host");
        host.hand_to(stream, &mut self.streams)?;
        // SAFETY: the range is the block's, no thread is about to write it, and the stream has the host's memory.
        let fence = unsafe {
            self.streams.copy(stream, (backend.base(), range.start), host.first(range.len()), link_of(backend))
        }?;
        host.note(fence);
        Ok(())
    }
}
