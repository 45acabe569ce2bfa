//! A point in a stream, for other streams or the host to wait for.

use cudarc::driver::{result, sys};
use ebbtide_device::Result;

use crate::stream::{During, Stream};

/// Its context must be current in each call, and outlive it.
pub(crate) struct Event(sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as for `Send`.
unsafe impl Sync for Event {}

impl Event {
    /// The end of what `stream` has been given so far.
    pub fn after(stream: &Stream) -> Result<Self> {
        let event = Self(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("cuEventCreate")?);
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(event.0, stream.raw()) }.during("cuEventRecord").map(|()| event)
    }

    pub fn raw(&self) -> sys::CUevent {
        self.0
    }

    /// Makes later work in `stream` start after it.
    pub fn delay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { sys::cuStreamWaitEvent(stream.raw(), self.0, 0) }.during("cuStreamWaitEvent")
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { result::event::synchronize(self.0) }.during("cuEventSynchronize")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it for any stream that still waits.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}
