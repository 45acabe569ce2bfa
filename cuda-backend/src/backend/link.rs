//! Copies to and from the host, and updates on its cores, each on a stream beside the kernels'.

use std::{
    ffi::c_void,
    ptr,
    sync::{Arc, atomic::Ordering},
};

use cudarc::driver::sys;
use ebbtide_device::{Array, HostRange, Kernel, Link, Result, Stream as Which};

use super::{Cuda, started};
use crate::{
    event::Event,
    stream::{During, Stream},
};

pub(super) struct Streams {
    kernels: Arc<Stream>,
    to_host: Stream,
    to_card: Stream,
    host: Stream,
}

impl Streams {
    fn new(kernels: &Arc<Stream>) -> Result<Self> {
        let sibling = || kernels.sibling();
        Ok(Self { kernels: kernels.clone(), to_host: sibling()?, to_card: sibling()?, host: sibling()? })
    }

    fn get(&self, which: Which) -> &Stream {
        match which {
            Which::Kernels => &self.kernels,
            Which::ToHost => &self.to_host,
            Which::ToCard => &self.to_card,
            Which::Host => &self.host,
        }
    }
}

struct Point {
    event: Event,
    /// They keep the context alive.
    streams: Arc<Streams>,
}

impl ebbtide_device::Event for Point {
    fn delay(&self, stream: Which) -> Result<()> {
        self.streams.kernels.make_current()?;
        self.event.delay(self.streams.get(stream))
    }

    fn wait(&self) -> Result<()> {
        self.streams.kernels.make_current()?;
        self.event.wait()
    }
}

struct HostLaunch {
    kernel: Box<dyn Kernel>,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
}

/// The driver calls it on a thread of its own, where nothing may call the driver.
///
/// # Safety
/// `launch` is a boxed [`HostLaunch`] that is ours, and its arrays are as [`Link::launch_on_host`] asks.
unsafe extern "C" fn run_on_host(launch: *mut c_void) {
    // SAFETY: the caller vouches for the box and its arrays.
    let outcome = unsafe {
        let launch = Box::from_raw(launch.cast::<HostLaunch>());
        ebbtide_cpu::run(&*launch.kernel, &launch.inputs, &launch.outputs)
    };
    outcome.expect("a built-in kernel does not fail on the host");
}

impl Cuda {
    /// Leaves the context current.
    fn streams(&self) -> Result<Arc<Streams>> {
        self.stream.make_current()?;
        Ok(started(&self.streams, || Streams::new(&self.stream).map(Arc::new))?.clone())
    }
}

impl Link for Cuda {
    fn record(&self, stream: Which) -> Result<Option<Arc<dyn ebbtide_device::Event>>> {
        let streams = self.streams()?;
        Ok(Some(Arc::new(Point { event: Event::after(streams.get(stream))?, streams })))
    }

    unsafe fn copy(&self, which: Which, card: u64, host: HostRange) -> Result<()> {
        let streams = self.streams()?;
        let (stream, outside) = (streams.get(which), ptr::with_exposed_provenance_mut(host.address as usize));
        // The driver stages pageable memory at a time of its own choosing, so the stream is idle before and after.
        let settle = || if host.is_page_locked { Ok(()) } else { stream.wait() };
        settle()?;
        if which == Which::ToHost {
            // SAFETY: the caller vouches for both ranges.
            unsafe { sys::cuMemcpyDtoHAsync_v2(outside, card, host.bytes, stream.raw()) }
                .during("cuMemcpyDtoHAsync")?;
        } else {
            self.moves.fetch_add(1, Ordering::Relaxed);
            // SAFETY: the caller vouches for both ranges.
            unsafe { sys::cuMemcpyHtoDAsync_v2(card, outside, host.bytes, stream.raw()) }
                .during("cuMemcpyHtoDAsync")?;
        }
        settle()
    }

    unsafe fn launch_on_host(&self, kernel: Box<dyn Kernel>, inputs: Vec<Array>, outputs: Vec<Array>) -> Result<()> {
        let streams = self.streams()?;
        let launch = Box::into_raw(Box::new(HostLaunch { kernel, inputs, outputs }));
        // SAFETY: the function gets the box, and the caller vouches for its arrays. After a failure the box leaks.
        unsafe { sys::cuLaunchHostFunc(streams.host.raw(), Some(run_on_host), launch.cast()) }
            .during("cuLaunchHostFunc")
    }

    unsafe fn lock_pages(&self, address: u64, bytes: usize) -> bool {
        let start = ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the memory stays mapped until it is unlocked.
        self.stream.make_current().is_ok() && unsafe { sys::cuMemHostRegister_v2(start, bytes, 0) }.result().is_ok()
    }

    unsafe fn unlock_pages(&self, address: u64) {
        if self.stream.make_current().is_ok() {
            // SAFETY: it was registered, and no copy uses it.
            unsafe { sys::cuMemHostUnregister(ptr::with_exposed_provenance_mut(address as usize)) };
        }
    }
}
