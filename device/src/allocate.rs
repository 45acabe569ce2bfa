//! Finding room: in the cache, by growing, by moving blocks, by asking the tape to let go, and last on the host.

use std::{any::Any, ops::Range, sync::Arc};

use parking_lot::MutexGuard;

use crate::{
    Buffer, Bytes, Device, Error, OutOfMemory, Place, Result, arena::Arena, buffer::calls_under_way,
    offload::price_of_headroom, warn,
};

/// Busy threads must not keep a request that can never fit waiting for ever.
const MAX_VAIN_TRIES: usize = 16;

/// How much the allocator needs the bytes that it asks the tape for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// They would only spare moving blocks.
    Headroom {
        /// The headroom that there is without them.
        free: usize,
    },
    /// An allocation fails without all of them, so fewer are of no use.
    Required,
    /// Blocks can go to the host instead.
    Cheaper {
        /// What that would cost, in the units of the tape's prices.
        price: f64,
    },
    /// As many as there are.
    All,
}

/// The tape's side of a device: it frees memory that can be made again, and runs the ops that it has put off.
pub trait Reclaim: Any + Send + Sync {
    /// Tries to free this many bytes, and says how many it did. It is called without the device's lock.
    fn reclaim(&self, bytes: usize, need: Need) -> usize;

    /// Runs this thread's deferred ops whose results a tensor holds.
    fn run_deferred(&self, _device: &Device) {}
}

impl Device {
    /// Memory with arbitrary contents. `op` is named if it does not fit.
    #[doc(hidden)]
    pub fn allocate(&self, bytes: usize, op: &'static str) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::new(self, None, 0));
        }
        let mut arena = self.0.arena.lock();
        if arena.failing.refuses_next() {
            return Err(self.out_of_memory(&mut arena, bytes, op));
        }
        let block = self.find_room(&mut arena, bytes, op, |arena| arena.allocate(bytes, &*self.0.backend))?;
        Ok(Buffer::new(self, Some(block), bytes))
    }

    /// Frees memory until `place`, which needs `bytes` of the arena, succeeds. It opens the lock in between.
    pub(crate) fn find_room<T>(
        &self,
        arena: &mut MutexGuard<'_, Arena>,
        bytes: usize,
        op: &'static str,
        mut place: impl FnMut(&mut Arena) -> Result<Option<T>>,
    ) -> Result<T> {
        let (backend, reserved_before) = (&*self.0.backend, arena.stats().reserved);
        let could_fit = bytes <= arena.limit(backend);
        let (mut can_reclaim, mut vain_tries) = (could_fit, 0);
        loop {
            if can_reclaim {
                self.keep_headroom(arena, bytes)?;
            }
            if let Some(placed) = place(arena)? {
                return Ok(placed);
            }
            let shortfall = arena.shortfall(bytes, backend);
            // The pins are other threads'. A kernel that makes a tensor would wait here for its own.
            let can_wait = arena.has_pins() && calls_under_way() == 0;
            if can_reclaim && shortfall > 0 {
                let allocations = arena.stats().allocations;
                if self.free_up(arena, shortfall)? == 0 {
                    // If other threads ran in the meantime, they may have saved values that it did not see.
                    vain_tries += 1;
                    can_reclaim = arena.stats().allocations != allocations && vain_tries < MAX_VAIN_TRIES;
                }
            } else if can_wait
                && (shortfall == 0 || (arena.offload.is_some() && vain_tries < MAX_VAIN_TRIES && could_fit))
            {
                self.0.unpinned.wait(arena);
                // Those threads may have saved more in the meantime.
                can_reclaim = could_fit;
            } else {
                break;
            }
        }
        arena.trim_to(reserved_before, backend)?;
        Err(self.out_of_memory(arena, bytes, op))
    }

    /// With no byte to spare every gap has to be joined, which can move the whole arena. Freeing a little more is
    /// cheaper, and a growing tape would soon need that room anyway.
    fn keep_headroom(&self, arena: &mut MutexGuard<'_, Arena>, bytes: usize) -> Result<()> {
        let Some((wanted, free)) = arena.lack_of_headroom(bytes, &*self.0.backend) else { return Ok(()) };
        if arena.offload.is_some() {
            return self.drop_or_send(arena, wanted, price_of_headroom()).map(drop);
        }
        MutexGuard::unlocked(arena, || self.reclaim(wanted, Need::Headroom { free }));
        Ok(())
    }

    /// Says how many bytes it freed. Offloading starts only when the tape alone cannot free them.
    fn free_up(&self, arena: &mut MutexGuard<'_, Arena>, bytes: usize) -> Result<usize> {
        if arena.offload.is_none() {
            let freed = MutexGuard::unlocked(arena, || self.reclaim(bytes, Need::Required));
            if freed > 0 || !self.start_offloading(arena) {
                return Ok(freed);
            }
        }
        self.drop_or_send(arena, bytes, f64::INFINITY)
    }

    fn out_of_memory(&self, arena: &mut MutexGuard<'_, Arena>, bytes: usize, op: &'static str) -> Error {
        let host_limit = Bytes(arena.host_limit.get(&*self.0.backend));
        let (device, place) = (self.name(), Place::current().name());
        let report = MutexGuard::unlocked(arena, || self.report_as_it_is());
        Error::OutOfMemory(Arc::new(OutOfMemory { device, op, place, requested: Bytes(bytes), host_limit, report }))
    }

    /// For tests: makes these allocations run out of memory, counting the next one as 0.
    #[doc(hidden)]
    pub fn fail_allocations(&self, failing: Range<usize>) {
        self.run_deferred();
        self.0.arena.lock().failing.0 = failing;
    }

    /// The device's one reclaimer, made on first use.
    #[doc(hidden)]
    pub fn reclaimer<R: Reclaim + Default>(&self) -> &R {
        let reclaimer: &dyn Any = &**self.0.reclaimer.get_or_init(|| Box::new(R::default()));
        reclaimer.downcast_ref().expect("there is one kind of reclaimer")
    }

    /// Whoever looks at the device should find it as if each op had run at once.
    pub(crate) fn run_deferred(&self) {
        self.0.reclaimer.get().filter(|_| calls_under_way() == 0).inspect(|tape| tape.run_deferred(self));
    }

    /// Asks the tape for bytes, and says how many came. See [`Reclaim::reclaim`].
    #[doc(hidden)]
    pub fn reclaim(&self, bytes: usize, need: Need) -> usize {
        let freed = self.0.reclaimer.get().map_or(0, |reclaimer| reclaimer.reclaim(bytes, need));
        if freed == 0 {
            return 0;
        }
        let mut arena = self.0.arena.lock();
        let is_news = arena.stats().evicted.0 == 0 && arena.stats().budget.is_none() && arena.offload.is_none();
        arena.note_eviction(freed);
        drop(arena);
        if is_news {
            warn(format_args!("{} is full, so backward will recompute some activations, which is slower", self.name()));
        }
        freed
    }
}
