//! What a back end offers for copies between its memory and the host's.

use std::{sync::Arc, thread};

use crate::{Array, Kernel, Result};

/// A queue of work. Each runs in order, and beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// All that [`Backend`](crate::Backend) enqueues.
    Kernels,
    ToHost,
    ToCard,
    /// Kernels on the host's cores.
    Host,
}

/// A point in a stream.
pub trait Event: Send + Sync {
    /// Makes later work in `stream` start after it.
    fn delay(&self, stream: Stream) -> Result<()>;

    /// Blocks until its stream has passed it.
    fn wait(&self) -> Result<()>;
}

/// Some of the host's memory.
#[derive(Clone, Copy)]
pub struct HostRange {
    /// With exposed provenance.
    pub address: u64,
    pub bytes: usize,
    pub is_page_locked: bool,
}

/// The way to the host. A back end whose work has ended when its calls return needs no events.
pub trait Link {
    /// Marks the end of what `stream` has been given so far.
    fn record(&self, _stream: Stream) -> Result<Option<Arc<dyn Event>>> {
        Ok(None)
    }

    /// Enqueues a copy in `ToHost` or `ToCard`.
    ///
    /// # Safety
    /// Both ranges stay mapped until it has ended. Until then nothing else uses the target, or writes the source.
    unsafe fn copy(&self, stream: Stream, card: u64, host: HostRange) -> Result<()>;

    /// Enqueues a built-in kernel in `Host`.
    ///
    /// # Safety
    /// The arrays lie in the host's memory until it has ended. Until then nothing else uses the outputs, or writes the
    /// inputs.
    unsafe fn launch_on_host(&self, kernel: Box<dyn Kernel>, inputs: Vec<Array>, outputs: Vec<Array>) -> Result<()>;

    /// Tries to page-lock memory, so that copies can run beside other work.
    ///
    /// # Safety
    /// It is a whole mapping, which lasts until `unlock_pages`.
    unsafe fn lock_pages(&self, _address: u64, _bytes: usize) -> bool {
        false
    }

    /// # Safety
    /// `lock_pages` took this address, and no copy uses the memory now or later.
    unsafe fn unlock_pages(&self, _address: u64) {}

    fn host_cores(&self) -> usize {
        thread::available_parallelism().map_or(1, usize::from)
    }
}
