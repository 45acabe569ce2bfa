//! Starting to offload, and what a program can say about it.

use std::ops::Range;

use parking_lot::MutexGuard;

use super::{History, Offload, streams::ONE_WAY};
use crate::{Bytes, Device, Error, Result, arena::Arena, warn};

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
        if let Some(offload) = &mut self.0.arena.lock().offload {
            if offload.forecast.end_step() {
                offload.residences.iter_mut().for_each(|residence| residence.history = History::default());
            }
            offload.shares.end_step();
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

        if !arena.is_quiet {
            let (name, milliseconds) = (self.name(), 2e3 * f64::from(1 << 30) / ONE_WAY);
            warn(format_args!(
                "recomputing is not enough for {name}, so tensors now move to the host's memory and back. Each GiB that \
                 does so adds up to {milliseconds:.0} ms to a step over PCIe 5, and twice that over PCIe 4"
            ));
        }
        true
    }
}
