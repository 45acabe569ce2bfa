use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{
    Backend, Bytes, DType, Error, MemoryReport, MemoryStats, Reclaim, Result,
    arena::{Arena, chunk_floor},
    checks::InFlight,
    dry::Dry,
    observe::Recorder,
};

/// What runs a device's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's cores.
    Cpu,
    /// An NVIDIA card.
    Cuda,
    /// Nothing: see [`Device::dry`].
    Dry,
}

/// A place where tensors live, with its allocator. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub backend: Box<dyn Backend>,
    pub arena: Mutex<Arena>,
    pub unpinned: Condvar,
    pub reclaimer: OnceLock<Box<dyn Reclaim>>,
    pub recorder: Recorder,
    pub checks: Mutex<InFlight>,
    tf32: AtomicBool,
    fuses: AtomicBool,
}

impl Device {
    #[doc(hidden)]
    pub fn with_backend(backend: impl Backend) -> Self {
        Self(Arc::new(Shared {
            backend: Box::new(backend),
            arena: Mutex::default(),
            unpinned: Condvar::new(),
            reclaimer: OnceLock::new(),
            recorder: Recorder::default(),
            checks: Mutex::default(),
            tf32: AtomicBool::new(true),
            fuses: AtomicBool::new(true),
        }))
    }

    /// A new device that follows shapes, the tape and the allocator, and launches nothing. It predicts the memory that
    /// a step takes on a GPU. Reading a value from it gives [`Error::NoData`].
    pub fn dry() -> Self {
        Self::with_backend(Dry)
    }

    /// What runs its kernels.
    pub fn kind(&self) -> DeviceKind {
        self.0.backend.kind()
    }

    /// Its name, such as the card's model.
    pub fn name(&self) -> String {
        self.0.backend.name()
    }

    /// Waits for all its work, and reports an error that this thread's ops have met and that it has not yet been given.
    pub fn sync(&self) -> Result<()> {
        self.run_deferred();
        self.follow_host_updates()?;
        self.observe_wait(|| self.0.backend.sync())?;
        self.report_unread()
    }

    /// Whether it has convolutions and matrix products in `bf16`. Only cards before sm_80 do not.
    pub fn has_bf16(&self) -> bool {
        self.0.backend.has_bf16()
    }

    /// Whether kernels can use Hopper's `wgmma`.
    #[doc(hidden)]
    pub fn has_wgmma(&self) -> bool {
        self.0.backend.has_wgmma()
    }

    /// The float dtype to compute in by default: `bf16` from sm_80 on, and `f16` on older cards with tensor cores. It is
    /// `f32` on cards without, such as the GTX 10 and 16 series, on the CPU and on the dry device.
    pub fn preferred_dtype(&self) -> DType {
        self.0.backend.preferred_dtype()
    }

    /// Whether `f32` convolutions and matrix products on a GPU may round their operands to TF32. They may by default.
    pub fn tf32(&self) -> bool {
        self.0.tf32.load(Ordering::Relaxed)
    }

    /// Allows or forbids TF32 from the next op on. An op's backward pass and replays keep the setting that it had.
    pub fn set_tf32(&self, allowed: bool) {
        self.0.tf32.store(allowed, Ordering::Relaxed);
    }

    /// Whether elementwise ops and matrix products wait for the ops after them, to run as one kernel. They do by default.
    pub fn fuses(&self) -> bool {
        self.0.fuses.load(Ordering::Relaxed)
    }

    /// Without fusion each op runs at once, as a kernel of its own, so that a profile gives each line its own time.
    /// Only a matrix product that would have taken in a scale or a sum gives other bits.
    pub fn set_fusion(&self, fuses: bool) {
        self.run_deferred();
        self.0.fuses.store(fuses, Ordering::Relaxed);
    }

    /// The allocator's counters.
    pub fn memory_stats(&self) -> MemoryStats {
        self.run_deferred();
        self.0.arena.lock().stats()
    }

    /// What this process holds on the card beyond this allocator: the context and the loaded kernels. `None` off a card,
    /// and where NVML does not tell, as under WSL2.
    pub fn memory_outside_allocator(&self) -> Option<Bytes> {
        let arena = self.0.arena.lock();
        self.0.backend.used_by_process()?.checked_sub(arena.stats().reserved.0).map(Bytes)
    }

    /// What every byte is for, and which module or source line holds it. For the same at a step's peak, see
    /// [`timeline`](Self::timeline).
    pub fn memory_report(&self) -> MemoryReport {
        self.run_deferred();
        self.report_as_it_is()
    }

    pub(crate) fn report_as_it_is(&self) -> MemoryReport {
        let (stats, ledger) = self.0.arena.lock().snapshot();
        MemoryReport::new(stats, &ledger, self)
    }

    /// The counters as a few lines for people.
    pub fn memory_summary(&self) -> String {
        let outside = self.memory_outside_allocator().map(|bytes| format!("; {bytes} outside the allocator"));
        format!("memory on {}\n{}{}", self.name(), self.memory_stats(), outside.unwrap_or_default())
    }

    /// Starts the peaks again from what is held now.
    pub fn reset_peak(&self) {
        self.run_deferred();
        self.0.arena.lock().reset_peak();
    }

    /// Slides the live blocks together and gives the rest back to the driver.
    pub fn empty_cache(&self) -> Result<()> {
        self.run_deferred();
        self.lock_unpinned().empty_cache(&*self.0.backend)
    }

    /// Caps the reserved bytes, workspaces included. To stay within the cap, the tape drops saved values and makes them
    /// again in backward. If that is not enough, tensors move to the host, up to its
    /// [limit](Self::set_host_limit). Only a step that does not fit even so gives [`Error::OutOfMemory`]. Without a
    /// budget, the device's free memory acts as one.
    ///
    /// Raising it brings tensors back from the host, if they all fit. It fails, and keeps the old cap, if the live tensors
    /// need more and the host cannot take them.
    ///
    /// ```
    /// # let device = ebbtide_device::Device::dry();
    /// device.set_budget("5GiB".parse()?)?;
    /// // Train as before. Afterwards:
    /// let stats = device.memory_stats();
    /// println!("a peak of {}, for which {} were evicted", stats.peak_reserved, stats.evicted);
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    pub fn set_budget(&self, budget: Bytes) -> Result<()> {
        self.run_deferred();
        let mut arena = self.0.arena.lock();
        let excess = arena.stats().on_device().0.saturating_sub(chunk_floor(budget.0));
        if excess > 0 && self.start_offloading(&mut arena) {
            self.drop_or_send(&mut arena, excess, f64::INFINITY)?;
        }
        self.0.unpinned.wait_while(&mut arena, |arena| arena.has_pins());
        if arena.stats().reserved > budget {
            arena.empty_cache(&*self.0.backend)?;
        }
        let reserved = arena.stats().reserved;
        if reserved > budget {
            return Err(Error::invalid(format!("a budget of {budget} is under the {reserved} that live tensors need")));
        }
        arena.set_budget(Some(budget), &*self.0.backend);
        Ok(())
    }

    /// The most that the allocator can count on reserving: the budget, or what other processes and the driver leave of
    /// the device, whichever is less.
    pub fn memory_limit(&self) -> Bytes {
        Bytes(self.0.arena.lock().limit_now(&*self.0.backend))
    }

    /// Removes the cap of [`set_budget`](Self::set_budget), and brings tensors back from the host if they all fit.
    pub fn clear_budget(&self) {
        self.run_deferred();
        self.0.arena.lock().set_budget(None, &*self.0.backend);
    }

    fn lock_unpinned(&self) -> MutexGuard<'_, Arena> {
        let mut arena = self.0.arena.lock();
        self.0.unpinned.wait_while(&mut arena, |arena| arena.has_pins());
        arena
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Only the back end can unlock the pages. Every block has been freed, so all of them are spares.
        self.backend.link().inspect(|&link| self.arena.get_mut().pool.trim(0, link));
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
