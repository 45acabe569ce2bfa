//! A reserved range of addresses, backed chunk by chunk through CUDA's virtual memory.

use std::{
    ptr,
    time::{Duration, Instant},
};

use cudarc::driver::{result, sys};
use ebbtide_device::{Error, Result};
use parking_lot::Mutex;

use crate::stream::{During, Stream};

/// Every chunk is a multiple of this.
const PAGE: usize = 2 << 20;
/// The driver loads each kernel when it is first used, and that fails on a full card.
const LEFT_TO_DRIVER: usize = 256 << 20;
/// What the kernels of a step may take of the free memory, after the step was planned.
const KERNELS_TO_COME: usize = 64 << 20;
/// How long a refusal of memory that counts as free is believed. Each new one costs a wait for the card.
const REFUSAL_LASTS: Duration = Duration::from_secs(60);
/// Another thread can make the stream busy again between a wait and the next try.
const MAX_TRIES: usize = 16;

pub(crate) struct AddressRange {
    base: u64,
    capacity: usize,
    location: sys::CUmemLocation,
    /// The address and length of each mapped chunk.
    chunks: Mutex<Vec<(u64, usize)>>,
    /// When the driver last refused a chunk, and the bytes that it counted as free.
    refusal: Mutex<Option<(Instant, usize)>>,
}

fn properties(location: sys::CUmemLocation) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location,
        win32HandleMetaData: ptr::null_mut(),
        // SAFETY: it is a struct of integers, where zero asks for nothing special.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

/// What came of a call that needs memory.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Done,
    Full,
    NotReady,
}

fn outcome(status: sys::CUresult, call: &str) -> Result<Outcome> {
    match status {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(Outcome::Full),
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(Outcome::NotReady),
        _ => status.during(call).map(|()| Outcome::Done),
    }
}

impl AddressRange {
    /// As many addresses as the card has bytes, and no memory yet.
    pub fn reserve(stream: &Stream) -> Result<Self> {
        let location =
            sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: stream.card() };
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let mut page = 0;
        // SAFETY: both pointers are to live values.
        let status = unsafe { sys::cuMemGetAllocationGranularity(&mut page, &properties(location), minimum) };
        if status == sys::CUresult::CUDA_ERROR_NOT_SUPPORTED || status.result().is_ok() && !PAGE.is_multiple_of(page) {
            return Err(Error::Unavailable("this card or its driver lacks CUDA virtual memory in 2 MiB pages".into()));
        }
        status.during("cuMemGetAllocationGranularity")?;

        let (_, total) = result::mem_get_info().during("cuMemGetInfo")?;
        let (mut base, capacity) = (0, total - total % PAGE);
        // SAFETY: it writes one address.
        unsafe { sys::cuMemAddressReserve(&mut base, capacity, PAGE, 0, 0) }.during("cuMemAddressReserve")?;
        Ok(Self { base, capacity, location, chunks: Mutex::default(), refusal: Mutex::default() })
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes that a plan can count on mapping, beyond those that are mapped.
    pub fn room(&self) -> Result<usize> {
        let (free, _) = result::mem_get_info().during("cuMemGetInfo")?;
        Ok(free.saturating_sub(self.refused().max(LEFT_TO_DRIVER + KERNELS_TO_COME)))
    }

    /// False if the card has no memory for the chunk.
    ///
    /// Under WSL2 the driver is "not ready" both while the card is busy, and when Windows will not make resident what
    /// the driver counts as free. Only refusals that outlast waits for the stream mean that the card is full.
    pub fn map(&self, address: u64, bytes: usize, stream: &Stream) -> Result<bool> {
        let (free, _) = result::mem_get_info().during("cuMemGetInfo")?;
        if free < bytes + self.refused().max(LEFT_TO_DRIVER) {
            return Ok(false);
        }
        for _ in 0..MAX_TRIES {
            match self.try_map(address, bytes)? {
                Outcome::NotReady => stream.wait()?,
                outcome => return Ok(outcome == Outcome::Done),
            }
        }
        *self.refusal.lock() = Some((Instant::now(), free));
        Ok(false)
    }

    /// The bytes that count as free, and cannot be had.
    fn refused(&self) -> usize {
        self.refusal.lock().filter(|(when, _)| when.elapsed() < REFUSAL_LASTS).map_or(0, |(_, free)| free)
    }

    fn try_map(&self, address: u64, bytes: usize) -> Result<Outcome> {
        let mut memory = 0;
        // SAFETY: both pointers are to live values.
        let created = unsafe { sys::cuMemCreate(&mut memory, bytes, &properties(self.location), 0) };
        if let refused @ (Outcome::Full | Outcome::NotReady) = outcome(created, "cuMemCreate")? {
            return Ok(refused);
        }
        // SAFETY: the driver refuses addresses that are not reserved or are mapped already. A mapping keeps its memory
        // alive, so the handle can go at once, and unmapping then frees it.
        let mapped = unsafe {
            let mapped = sys::cuMemMap(address, bytes, 0, memory, 0);
            sys::cuMemRelease(memory);
            mapped
        };
        if let refused @ (Outcome::Full | Outcome::NotReady) = outcome(mapped, "cuMemMap")? {
            return Ok(refused);
        }
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location, flags };
        // SAFETY: the chunk was just mapped, and there is one description.
        let usable = outcome(unsafe { sys::cuMemSetAccess(address, bytes, &access, 1) }, "cuMemSetAccess");
        if matches!(usable, Ok(Outcome::Done)) {
            self.chunks.lock().push((address, bytes));
        } else {
            // SAFETY: nothing has used the chunk.
            unsafe { sys::cuMemUnmap(address, bytes) };
        }
        usable
    }

    /// # Safety
    /// It is one whole chunk, and no work uses it now or later.
    pub unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the chunk.
        unsafe { sys::cuMemUnmap(address, bytes) }.during("cuMemUnmap")?;
        self.chunks.lock().retain(|&(start, _)| start != address);
        Ok(())
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: the back end has waited for its work, and no buffer outlives it.
        unsafe {
            for &(address, bytes) in self.chunks.get_mut().iter() {
                sys::cuMemUnmap(address, bytes);
            }
            sys::cuMemAddressFree(self.base, self.capacity);
        }
    }
}
