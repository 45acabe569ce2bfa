//! The address range, and the step from addresses to slices.

use std::{
    io, ptr, slice,
    sync::atomic::{AtomicI32, Ordering},
};

use ebbtide_device::{
    Array, Backend, DeviceKind, Error, HostInput, HostOutput, HostRange, Kernel, Launch, Link, READ_SLOTS, Readback,
    Result, Stream,
};
use memmap2::{MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};

use crate::dispatch;

pub struct Cpu {
    range: MmapRaw,
    slots: [AtomicI32; READ_SLOTS],
}

impl Cpu {
    pub fn new() -> Result<Self> {
        let range = physical_memory()
            .and_then(reserve)
            .map_err(|cause| Error::Unavailable(format!("cannot reserve addresses for the CPU's memory: {cause}")))?;
        // Huge pages save page faults. A system without them refuses the advice, which does no harm.
        #[cfg(target_os = "linux")]
        let _ = range.advise(memmap2::Advice::HugePage);
        Ok(Self { range: range.into(), slots: [const { AtomicI32::new(0) }; READ_SLOTS] })
    }

    fn offset(&self, address: u64) -> usize {
        (address - self.base()) as usize
    }

    fn pointer(&self, address: u64) -> *mut u8 {
        self.range.as_mut_ptr().with_addr(address as usize)
    }
}

/// Addresses for `wanted` bytes. Where those are rationed, as by `ulimit -v`, it takes at most half of what is left,
/// since the heap and the threads' stacks need theirs too.
fn reserve(wanted: usize) -> io::Result<MmapMut> {
    const MIN_BYTES: usize = 2 << 20;
    let map = |bytes| MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let mut bytes = wanted;
    while bytes > MIN_BYTES && map(bytes.saturating_mul(2)).is_err() {
        bytes = bytes / 8 * 7 / MIN_BYTES * MIN_BYTES;
    }
    map(bytes.max(MIN_BYTES))
}

fn physical_memory() -> io::Result<usize> {
    // SAFETY: `sysconf` only reads a setting.
    let read = |name| usize::try_from(unsafe { libc::sysconf(name) }).map_err(|_| io::Error::last_os_error());
    Ok(read(libc::_SC_PHYS_PAGES)?.saturating_mul(read(libc::_SC_PAGESIZE)?))
}

// SAFETY: the range is a private, page-aligned mapping, all of which can be read and written for as long as it lives.
unsafe impl Backend for Cpu {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cpu
    }

    fn name(&self) -> String {
        "cpu".into()
    }

    fn base(&self) -> u64 {
        self.range.as_mut_ptr().expose_provenance() as u64
    }

    fn capacity(&self) -> usize {
        self.range.len()
    }

    fn map(&self, address: u64, bytes: usize) -> Result<bool> {
        // The system supplies each page when it is first touched.
        Ok(self.offset(address) + bytes <= self.capacity())
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: nothing uses the chunk, so its contents may go.
        unsafe { self.range.unchecked_advise_range(UncheckedAdvice::DontNeed, self.offset(address), bytes) }
            .map_err(|cause| Error::Driver(format!("cannot give memory back to the system: {cause}")))
    }

    unsafe fn move_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are mapped and this thread's alone, and `copy` allows an overlap.
        unsafe { ptr::copy(self.pointer(from), self.pointer(to), bytes) };
        Ok(())
    }

    unsafe fn upload(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the range is mapped, and nothing else uses it.
        unsafe { slice::from_raw_parts_mut(self.pointer(address), data.len()) }.copy_from_slice(data);
        Ok(())
    }

    unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the range is mapped, and nothing writes it.
        data.copy_from_slice(unsafe { slice::from_raw_parts(self.pointer(address), data.len()) });
        Ok(())
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the range's provenance is exposed, and the caller gives the other guarantees.
        unsafe { run(kernel, launch.inputs, launch.outputs) }
    }

    fn readback(&self) -> Option<&dyn Readback> {
        Some(self)
    }

    fn link(&self) -> Option<&dyn Link> {
        Some(self)
    }
}

impl Link for Cpu {
    unsafe fn copy(&self, stream: Stream, card: u64, host: HostRange) -> Result<()> {
        let (card, outside) = (self.pointer(card), ptr::with_exposed_provenance_mut(host.address as usize));
        let (from, to) = if stream == Stream::ToHost { (card, outside) } else { (outside, card) };
        // SAFETY: they are two mappings, and the caller vouches for both ranges.
        unsafe { ptr::copy_nonoverlapping(from, to, host.bytes) };
        Ok(())
    }

    unsafe fn launch_on_host(&self, kernel: Box<dyn Kernel>, inputs: Vec<Array>, outputs: Vec<Array>) -> Result<()> {
        // SAFETY: the caller gives the same guarantees.
        unsafe { run(&*kernel, &inputs, &outputs) }
    }
}

/// Runs a kernel on arrays anywhere in the host's memory.
///
/// # Safety
/// The arrays are mapped, with exposed provenance. No output overlaps another array, and until this returns nothing else
/// uses the outputs or writes the inputs.
pub unsafe fn run(kernel: &dyn Kernel, inputs: &[Array], outputs: &[Array]) -> Result<()> {
    let extent = |array: &Array| match array.layout().span() {
        0 => (ptr::dangling_mut::<u128>().cast(), 0),
        span => (ptr::with_exposed_provenance_mut::<u8>(array.address as usize), span * array.dtype.size()),
    };
    let input = |array: &Array| {
        let (start, bytes) = extent(array);
        // SAFETY: the array is mapped, and nothing writes it during the launch.
        HostInput::new(*array, unsafe { slice::from_raw_parts(start, bytes) })
    };
    let output = |array: &Array| {
        let (start, bytes) = extent(array);
        // SAFETY: the array is mapped, overlaps no other, and is this thread's alone during the launch.
        HostOutput::new(*array, unsafe { slice::from_raw_parts_mut(start, bytes) })
    };
    let inputs: Vec<_> = inputs.iter().map(input).collect();
    let mut outputs: Vec<_> = outputs.iter().map(output).collect();
    dispatch::run(kernel, &inputs, &mut outputs)
}

impl Readback for Cpu {
    unsafe fn start(&self, address: u64, slot: usize) -> Result<()> {
        // SAFETY: the four bytes are mapped.
        self.slots[slot].store(unsafe { self.pointer(address).cast::<i32>().read_unaligned() }, Ordering::Relaxed);
        Ok(())
    }

    fn finish(&self, slot: usize) -> Result<i32> {
        Ok(self.slots[slot].load(Ordering::Relaxed))
    }
}
