//! Uploads that do not wait for the card. A copy from ordinary memory may wait for all earlier work, so the data goes
//! through a ring of page-locked slabs.

use std::{collections::VecDeque, ptr};

use cudarc::driver::{result, sys};
use ebbtide_device::Result;

use crate::stream::{During, Stream};

const SLAB_BYTES: usize = 8 << 20;
/// An upload waits only when this many slabs are all still on their way.
const MAX_SLABS: usize = 32;
const ALIGNMENT: usize = 256;

struct Slab {
    data: *mut u8,
    used: usize,
    /// Marks the end of the latest copy from it.
    copied: sys::CUevent,
}

// SAFETY: a slab owns its memory and its event, and the driver lets any thread use them.
unsafe impl Send for Slab {}

impl Slab {
    fn new() -> Result<Self> {
        let copied = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("cuEventCreate")?;
        let mut slab = Self { data: ptr::null_mut(), used: 0, copied };
        // SAFETY: the memory is written before it is read.
        slab.data = unsafe { result::malloc_host(SLAB_BYTES, 0) }.during("cuMemHostAlloc")?.cast();
        Ok(slab)
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the event lives as long as the slab.
        unsafe { result::event::query(self.copied) }.is_ok()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: both are the slab's own, and the back end has waited for its copies.
        unsafe {
            sys::cuEventDestroy_v2(self.copied);
            if !self.data.is_null() {
                sys::cuMemFreeHost(self.data.cast());
            }
        }
    }
}

/// Slabs from the longest unused to the one that is being filled.
#[derive(Default)]
pub(crate) struct Staging(VecDeque<Slab>);

impl Staging {
    /// # Safety
    /// The range is mapped, and nothing off the stream uses it.
    pub unsafe fn upload(&mut self, mut address: u64, mut data: &[u8], stream: &Stream) -> Result<()> {
        while !data.is_empty() {
            let slab = self.slab_with_room()?;
            let (piece, rest) = data.split_at(data.len().min(SLAB_BYTES - slab.used));
            let start = slab.used;
            slab.used += piece.len().next_multiple_of(ALIGNMENT);
            // SAFETY: the piece fits in the part of the slab that no copy is reading, and the event keeps that part
            // from being used again before this copy has ended.
            unsafe {
                let staged = slab.data.add(start);
                staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                sys::cuMemcpyHtoDAsync_v2(address, staged.cast(), piece.len(), stream.raw())
                    .during("cuMemcpyHtoDAsync")?;
                result::event::record(slab.copied, stream.raw()).during("cuEventRecord")?;
            }
            address += piece.len() as u64;
            data = rest;
        }
        Ok(())
    }

    fn slab_with_room(&mut self) -> Result<&mut Slab> {
        if self.0.back().is_none_or(|slab| slab.used == SLAB_BYTES) {
            let grow = self.0.len() < MAX_SLABS && !self.0.front().is_some_and(Slab::is_idle);
            match grow.then(Slab::new) {
                Some(Ok(slab)) => self.0.push_back(slab),
                Some(Err(error)) if self.0.is_empty() => return Err(error),
                _ => {
                    // SAFETY: the event lives as long as its slab.
                    unsafe { result::event::synchronize(self.0[0].copied) }.during("cuEventSynchronize")?;
                    self.0[0].used = 0;
                    self.0.rotate_left(1);
                }
            }
        }
        Ok(self.0.back_mut().expect("the ring has a slab"))
    }
}
