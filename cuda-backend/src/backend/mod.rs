//! One device on a card: it routes each request to the part that serves it.

mod dispatch;
mod link;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use cudarc::driver::result;
use ebbtide_device::{Array, Backend, CudaCall, DType, DeviceKind, Error, Kernel, Launch, Link, Readback, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{
    attention::FusedAttention,
    card::{self, FIRST_BF16_ARCH},
    clock::Clock,
    conv::Convolutions,
    launcher::Launcher,
    matmul::MatMuls,
    memory::{self, AddressRange, Process, Slots, Staging},
    stream::{During, Stream},
};

pub(crate) struct Cuda {
    name: String,
    arch: u32,
    pub operands_apart: bool,
    // The libraries start on first use, since each takes time and memory outside the allocator.
    convolutions: Mutex<Option<Convolutions>>,
    matmuls: Mutex<Option<MatMuls>>,
    attention: Mutex<Option<FusedAttention>>,
    /// How many moves and fetches have been enqueued. The allocator's lock orders this with the launches on a moved block.
    moves: AtomicU64,
    launcher: Launcher,
    staging: Mutex<Staging>,
    slots: Mutex<Option<Slots>>,
    streams: Mutex<Option<Arc<link::Streams>>>,
    clock: Mutex<Clock>,
    range: AddressRange,
    process: Option<Process>,
    // Last, so that the context outlives everything that was made in it.
    stream: Arc<Stream>,
}

impl Cuda {
    pub fn new(ordinal: i32) -> Result<Self> {
        let (stream, process) = Process::find(ordinal, || Stream::new(ordinal))?;
        let (name, arch) = (result::device::get_name(stream.card()).during("cuDeviceGetName")?, stream.arch()?);
        let launcher = Launcher::new(&stream, card::preferred_dtype(&name, arch))?;
        Ok(Self {
            name,
            arch,
            operands_apart: false,
            convolutions: Mutex::default(),
            matmuls: Mutex::default(),
            attention: Mutex::default(),
            moves: AtomicU64::new(0),
            launcher,
            staging: Mutex::default(),
            slots: Mutex::default(),
            streams: Mutex::default(),
            clock: Mutex::default(),
            range: AddressRange::reserve(&stream)?,
            process,
            stream: Arc::new(stream),
        })
    }
}

/// Locks a part that starts on first use.
fn started<T>(part: &Mutex<Option<T>>, start: impl FnOnce() -> Result<T>) -> Result<MappedMutexGuard<'_, T>> {
    let mut part = part.lock();
    if part.is_none() {
        *part = Some(start()?);
    }
    Ok(MutexGuard::map(part, |part| part.as_mut().expect("it was just started")))
}

fn describe(arrays: &[Array]) -> String {
    arrays.iter().map(|array| format!("{} {:?}", array.dtype, array.shape)).collect::<Vec<_>>().join(", ")
}

// SAFETY: the range is reserved for this back end alone, on a boundary of the driver's pages, and a chunk stays mapped
// until `unmap`. All its work goes through one stream, which orders it, or has ended when its launch returns. The
// allocator orders the link's streams against that one.
unsafe impl Backend for Cuda {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn base(&self) -> u64 {
        self.range.base()
    }

    fn capacity(&self) -> usize {
        self.range.capacity()
    }

    fn map(&self, address: u64, bytes: usize) -> Result<bool> {
        self.stream.make_current()?;
        self.range.map(address, bytes, &self.stream)
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        self.sync()?;
        // A graph's copies and fills may have been bound to the memory, and not only to its addresses.
        self.convolutions.lock().iter_mut().for_each(Convolutions::forget_graphs);
        self.matmuls.lock().iter_mut().for_each(MatMuls::forget_graphs);
        // SAFETY: the work has ended, and the caller vouches for the chunk.
        unsafe { self.range.unmap(address, bytes) }
    }

    unsafe fn move_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        self.stream.make_current()?;
        // SAFETY: the caller gives the same guarantees.
        let enqueued = unsafe { memory::move_bytes(from, to, bytes, &self.stream, &self.launcher) };
        self.moves.fetch_add(1, Ordering::Relaxed);
        enqueued
    }

    unsafe fn upload(&self, address: u64, data: &[u8]) -> Result<()> {
        self.stream.make_current()?;
        // SAFETY: the caller gives the same guarantees.
        unsafe { self.staging.lock().upload(address, data, &self.stream) }
    }

    unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.stream.make_current()?;
        // SAFETY: the range is mapped, and `data` stays borrowed until the copy has ended.
        unsafe { result::memcpy_dtoh_async(data, address, self.stream.raw()) }.during("cuMemcpyDtoHAsync")?;
        self.stream.wait()
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, launch: Launch<'_>) -> Result<()> {
        self.stream.make_current()?;
        let run = |launch: Launch<'_>| self.dispatch(kernel, &CudaCall::new(launch, &self.launcher));
        let result = if self.operands_apart {
            // SAFETY: the caller gives the same guarantees.
            unsafe { memory::launch_apart(kernel, launch, &self.stream, run) }
        } else {
            run(launch)
        };
        result.map_err(|error| match error {
            Error::Driver(cause) => {
                let (inputs, outputs) = (describe(launch.inputs), describe(launch.outputs));
                Error::Driver(format!("{} from ({inputs}) to ({outputs}) on {}: {cause}", kernel.name(), self.name))
            }
            other => other,
        })
    }

    fn readback(&self) -> Option<&dyn Readback> {
        Some(self)
    }

    fn link(&self) -> Option<&dyn Link> {
        Some(self)
    }

    fn sync(&self) -> Result<()> {
        self.stream.make_current()?;
        self.stream.wait()
    }

    fn mark(&self) -> Result<()> {
        self.stream.make_current()?;
        self.clock.lock().mark(&self.stream)
    }

    fn take_marks(&self) -> Result<Vec<Duration>> {
        self.stream.make_current()?;
        self.clock.lock().take_marks(&self.stream)
    }

    fn has_bf16(&self) -> bool {
        self.arch >= FIRST_BF16_ARCH
    }

    fn has_wgmma(&self) -> bool {
        card::has_wgmma(self.arch)
    }

    fn preferred_dtype(&self) -> DType {
        card::preferred_dtype(&self.name, self.arch)
    }

    fn room(&self) -> Option<usize> {
        self.stream.make_current().and_then(|()| self.range.room()).ok()
    }

    fn used_by_process(&self) -> Option<usize> {
        self.process.as_ref()?.used()
    }

    fn used_on_card(&self) -> Option<usize> {
        self.stream.make_current().ok()?;
        result::mem_get_info().ok().map(|(free, total)| total - free)
    }
}

impl Readback for Cuda {
    unsafe fn start(&self, address: u64, slot: usize) -> Result<()> {
        self.stream.make_current()?;
        // SAFETY: the caller gives the same guarantees.
        unsafe { started(&self.slots, Slots::new)?.start(address, slot, &self.stream) }
    }

    fn finish(&self, slot: usize) -> Result<i32> {
        self.stream.make_current()?;
        started(&self.slots, Slots::new)?.finish(slot)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // The fields are dropped next: they need the context current, and no work still using what they free.
        let _ = self.sync();
    }
}
