//! Finding room: in the cache, by growing, by moving blocks, and last by asking the tape to let go.

use std::{any::Any, ops::Range, sync::Arc};

use parking_lot::MutexGuard;

use crate::{Buffer, Bytes, Device, Error, OutOfMemory, Place, Result, buffer::calls_under_way, warn};

/// Busy threads must not keep a request that can never fit waiting for ever.
const MAX_VAIN_TRIES: usize = 16;

/// How much the allocator needs the bytes that it asks the tape for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// They would only spare moving blocks.
    Headroom {
        /// The headroom that there is without them.
        free: usize,
    },
    /// An allocation fails without all of them, so fewer are of no use.
    Required,
    /// As many as there are.
    All,
}

/// Frees memory that can be made again. The tape gives each device one.
pub trait Reclaim: Any + Send + Sync {
    /// Tries to free this many bytes, and says how many it did. It is called without the device's lock.
    fn reclaim(&self, bytes: usize, need: Need) -> usize;
}

impl Device {
    /// Memory with arbitrary contents. `op` is named if it does not fit.
    #[doc(hidden)]
    pub fn allocate(&self, bytes: usize, op: &'static str) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::new(self, None, 0));
        }
        let (backend, mut arena) = (&*self.0.backend, self.0.arena.lock());
        let reserved_before = arena.stats().reserved;
        let could_fit = bytes <= arena.limit(backend);
        let (mut can_reclaim, mut vain_tries) = (could_fit, 0);
        if !arena.take_injected_failure() {
            loop {
                // With no byte to spare every gap has to be joined, which can move the whole arena. Evicting a little
                // more is cheaper, and a growing tape would soon need that room anyway.
                if can_reclaim && let Some((wanted, free)) = arena.lack_of_headroom(bytes, backend) {
                    MutexGuard::unlocked(&mut arena, || self.reclaim(wanted, Need::Headroom { free }));
                }
                if let Some(block) = arena.allocate(bytes, backend)? {
                    return Ok(Buffer::new(self, Some(block), bytes));
                }
                let shortfall = arena.shortfall(bytes, backend);
                if can_reclaim && shortfall > 0 {
                    let allocations = arena.stats().allocations;
                    if MutexGuard::unlocked(&mut arena, || self.reclaim(shortfall, Need::Required)) == 0 {
                        // If other threads ran in the meantime, they may have saved values that it did not see.
                        vain_tries += 1;
                        can_reclaim = arena.stats().allocations != allocations && vain_tries < MAX_VAIN_TRIES;
                    }
                } else if arena.has_pins() && shortfall == 0 && calls_under_way() == 0 {
                    // The pins are other threads'. A kernel that makes a tensor would wait here for its own.
                    self.0.unpinned.wait(&mut arena);
                    // Those threads may have saved more in the meantime.
                    can_reclaim = could_fit;
                } else {
                    break;
                }
            }
        }
        arena.trim_to(reserved_before, backend)?;
        drop(arena);
        let (device, place, report) = (self.name(), Place::current().name(), self.memory_report());
        Err(Error::OutOfMemory(Arc::new(OutOfMemory { device, op, place, requested: Bytes(bytes), report })))
    }

    /// For tests: makes these allocations run out of memory, counting the next one as 0.
    #[doc(hidden)]
    pub fn fail_allocations(&self, failing: Range<usize>) {
        self.0.arena.lock().failing = failing;
    }

    /// The device's one reclaimer, made on first use.
    #[doc(hidden)]
    pub fn reclaimer<R: Reclaim + Default>(&self) -> &R {
        let reclaimer: &dyn Any = &**self.0.reclaimer.get_or_init(|| Box::new(R::default()));
        reclaimer.downcast_ref().expect("there is one kind of reclaimer")
    }

    /// Asks the tape for bytes, and says how many came. See [`Reclaim::reclaim`].
    #[doc(hidden)]
    pub fn reclaim(&self, bytes: usize, need: Need) -> usize {
        let freed = self.0.reclaimer.get().map_or(0, |reclaimer| reclaimer.reclaim(bytes, need));
        if freed == 0 {
            return 0;
        }
        let mut arena = self.0.arena.lock();
        let is_news = arena.stats().evicted.0 == 0 && arena.stats().budget.is_none();
        arena.note_eviction(freed);
        drop(arena);
        if is_news {
            warn(format_args!("{} is full, so backward will recompute some activations, which is slower", self.name()));
        }
        freed
    }
}
