//! Downloads of single numbers that do not wait for the card. Each goes to a page-locked slot, with an event behind it.

use cudarc::driver::{result, sys};
use ebbtide_device::{READ_SLOTS, Result};

use crate::stream::{During, Stream};

pub(crate) struct Slots {
    numbers: *mut i32,
    /// For each slot, the end of the latest copy into it.
    copied: Vec<sys::CUevent>,
}

// SAFETY: it owns its memory and its events, and the driver lets any thread use them.
unsafe impl Send for Slots {}

impl Slots {
    pub fn new() -> Result<Self> {
        // SAFETY: a slot is read only after a copy has written it.
        let numbers = unsafe { result::malloc_host(READ_SLOTS * size_of::<i32>(), 0) }.during("cuMemHostAlloc")?;
        let mut slots = Self { numbers: numbers.cast(), copied: Vec::new() };
        for _ in 0..READ_SLOTS {
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
            slots.copied.push(event.during("cuEventCreate")?);
        }
        Ok(slots)
    }

    /// # Safety
    /// Four bytes at `address` are mapped.
    pub unsafe fn start(&mut self, address: u64, slot: usize, stream: &Stream) -> Result<()> {
        let copied = self.copied[slot];
        // SAFETY: the slot has an event, so it lies in the page-locked memory. The caller vouches for the source.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(self.numbers.add(slot).cast(), address, size_of::<i32>(), stream.raw())
                .during("cuMemcpyDtoHAsync")?;
            result::event::record(copied, stream.raw()).during("cuEventRecord")
        }
    }

    pub fn finish(&mut self, slot: usize) -> Result<i32> {
        // SAFETY: the event lives as long as `self`, and once it has passed, no copy is writing the slot.
        unsafe {
            result::event::synchronize(self.copied[slot]).during("cuEventSynchronize")?;
            Ok(self.numbers.add(slot).read_volatile())
        }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: all are its own, and the back end has waited for its copies.
        unsafe {
            for &event in &self.copied {
                sys::cuEventDestroy_v2(event);
            }
            sys::cuMemFreeHost(self.numbers.cast());
        }
    }
}
