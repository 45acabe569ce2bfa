//! A reserved range of addresses, backed chunk by chunk through CUDA's virtual memory.

use std::ptr;

use cudarc::driver::{result, sys};
use ebbtide_device::{Error, Result};
use parking_lot::Mutex;

use crate::stream::{During, Stream};

/// Every chunk is a multiple of this.
const PAGE: usize = 2 << 20;
/// The driver loads each kernel when it is first used, and that fails on a full card.
const LEFT_TO_DRIVER: usize = 256 << 20;

pub(crate) struct AddressRange {
    base: u64,
    capacity: usize,
    location: sys::CUmemLocation,
    /// The address and length of each mapped chunk.
    chunks: Mutex<Vec<(u64, usize)>>,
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

/// Whether the call found the memory that it needed.
fn fitted(status: sys::CUresult, call: &str) -> Result<bool> {
    if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY { Ok(false) } else { status.during(call).map(|()| true) }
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
        Ok(Self { base, capacity, location, chunks: Mutex::default() })
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// False if the card has no memory for the chunk.
    pub fn map(&self, address: u64, bytes: usize) -> Result<bool> {
        let (free, _) = result::mem_get_info().during("cuMemGetInfo")?;
        if free < bytes + LEFT_TO_DRIVER {
            return Ok(false);
        }
        let mut memory = 0;
        // SAFETY: both pointers are to live values.
        if !fitted(unsafe { sys::cuMemCreate(&mut memory, bytes, &properties(self.location), 0) }, "cuMemCreate")? {
            return Ok(false);
        }
        // SAFETY: the driver refuses addresses that are not reserved or are mapped already. A mapping keeps its memory
        // alive, so the handle can go at once, and unmapping then frees it.
        let mapped = unsafe {
            let mapped = sys::cuMemMap(address, bytes, 0, memory, 0);
            sys::cuMemRelease(memory);
            mapped
        };
        if !fitted(mapped, "cuMemMap")? {
            return Ok(false);
        }
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location, flags };
        // SAFETY: the chunk was just mapped, and there is one description.
        let usable = fitted(unsafe { sys::cuMemSetAccess(address, bytes, &access, 1) }, "cuMemSetAccess");
        if matches!(usable, Ok(true)) {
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
