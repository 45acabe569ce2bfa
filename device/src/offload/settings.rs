//! Starting and stopping to offload, and what a program can say about it.

use std::{mem, ops::Range};

use parking_lot::MutexGuard;

use super::{History, Offload, streams::ONE_WAY, transfer::link_of};
use crate::{
    Backend, Bytes, Device, Error, Result,
    arena::{Arena, BlockId, Urgency},
    warn,
};

/// Offloading stops after this many steps without a block on the host. Starting again forgets the forecast, so a few
/// small batches should not stop it.
const MAX_IDLE_STEPS: usize = 16;

impl Device {
    /// The most of the host's memory that this device's tensors may take. See [`set_host_limit`](Self::set_host_limit).
    pub fn host_limit(&self) -> Bytes {
        Bytes(self.0.arena.lock().host_limit.get(&*self.0.backend))
    }

    /// Caps the host's memory for tensors that do not fit the device. Zero turns offloading off.
    ///
    /// When the budget or the card is too small even with recomputing, tensors move to the host and back by themselves.
    /// The results do not change. Only what passes this limit too gives [`Error::OutOfMemory`].
    ///
    /// On a GPU the default is what is available when it is first needed, within the process's cgroup and shared among
    /// this host's ranks, less an eighth of the host's memory or 2 GiB. The dry device has no limit. On the CPU it is
    /// zero, so that a budget is a true cap.
    ///
    /// It fails, and keeps the old limit, if live tensors already take more of the host.
    ///
    /// ```
    /// # use ebbtide_device::Device;
    /// # let device = Device::dry();
    /// device.set_budget("8GiB".parse()?)?;
    /// device.set_host_limit("24GiB".parse()?)?;
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    pub fn set_host_limit(&self, limit: Bytes) -> Result<()> {
        let mut arena = self.0.arena.lock();
        self.0.backend.link().inspect(|&link| arena.pool.trim(limit.0, link));
        let reserved = Bytes(arena.pool.reserved);
        if reserved > limit {
            return Err(Error::invalid(format!(
                "a host limit of {limit} is under the {reserved} that tensors take there"
            )));
        }
        arena.host_limit.bytes = Some(limit.0);
        Ok(())
    }

    /// Says that the default limit is to be shared among this many processes.
    #[doc(hidden)]
    pub fn share_host(&self, ranks: usize) {
        self.0.arena.lock().host_limit.other_ranks = ranks.saturating_sub(1);
    }

    /// For a trial run: it will not say that it has started to offload.
    #[doc(hidden)]
    pub fn keep_quiet(&self) {
        self.0.arena.lock().is_quiet = true;
    }

    /// Whether blocks may lie on the host.
    #[doc(hidden)]
    pub fn is_offloading(&self) -> bool {
        self.0.arena.lock().offload.is_some()
    }

    /// Says that a backward pass has ended. The calls from here on are expected to repeat those since the last one.
    #[doc(hidden)]
    pub fn end_step(&self) {
        let arena = &mut *self.0.arena.lock();
        if let Some(offload) = &mut arena.offload {
            if offload.forecast.end_step() {
                offload.residences.iter_mut().for_each(|residence| residence.history = History::default());
            }
            offload.shares.end_step();
            offload.idle_steps = if arena.stats.on_host.0 > 0 { 0 } else { offload.idle_steps + 1 };
            if offload.idle_steps > MAX_IDLE_STEPS {
                arena.stop_offloading(&*self.0.backend);
            }
        }
    }

    /// For tests: makes the host refuse these requests for memory, counting the next one as 0.
    #[doc(hidden)]
    pub fn fail_host_allocations(&self, failing: Range<usize>) {
        self.0.arena.lock().pool.failing.0 = failing;
    }

    /// False if this device may not offload.
    pub(crate) fn start_offloading(&self, arena: &mut MutexGuard<'_, Arena>) -> bool {
        let backend = &*self.0.backend;
        let limit = Bytes(arena.host_limit.get(backend));
        let Some(link) = backend.link().filter(|_| limit.0 > 0) else { return false };
        if arena.offload.is_some() {
            return true;
        }
        let mut offload = Offload::new(link.host_cores() / (arena.host_limit.other_ranks + 1));
        arena.ids_on_card().for_each(|id| offload.open(id, arena.blocks[id.0].size));
        arena.offload = Some(Box::new(offload));

        if !mem::replace(&mut arena.is_quiet, true) {
            let (name, milliseconds) = (self.name(), 2e3 * f64::from(1 << 30) / ONE_WAY);
            warn(format_args!(
                "recomputing is not enough for {name}, so tensors now move to the host's memory and back. Each GiB that \
                 does so adds up to {milliseconds:.0} ms to a step over PCIe 5, and twice that over PCIe 4"
            ));
        }
        true
    }
}

impl Arena {
    /// Brings every block to the card and stops, if they all fit and no thread is using one. It starts again when needed.
    pub(crate) fn stop_offloading(&mut self, backend: &dyn Backend) {
        let live = Vec::from_iter((0..self.blocks.len()).filter(|&id| self.blocks[id].serial != 0).map(BlockId));
        let is_in_use = live.iter().map(|id| &self.blocks[id.0]).any(|it| it.pins + it.holds + it.host_holds > 0);
        if self.offload.is_none() || is_in_use || self.stats().allocated.0 > self.limit_now(backend) {
            return;
        }
        // After a failure it goes on as before, and the next kernel reports a driver that is broken.
        let are_on_card = live.iter().all(|&id| matches!(self.fetch(id, Urgency::Now, backend), Ok(true)));
        if are_on_card && self.streams.finish().is_ok() {
            let hosts = self.offload.take().into_iter().flat_map(|it| it.residences).filter_map(|it| it.host);
            hosts.for_each(|host| self.pool.give_back(host));
            self.pool.trim(0, link_of(backend));
        }
    }
}
