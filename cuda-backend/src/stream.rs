//! A card's primary context, and a stream on it.

use std::sync::Arc;

use cudarc::driver::{
    result::{self, DriverError},
    sys::{self, CUdevice_attribute::*},
};
use ebbtide_device::{Error, Result};

/// Turns the driver's failure into an [`Error`] that names the call.
pub(crate) trait During<T> {
    fn during(self, call: &str) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, call: &str) -> Result<T> {
        self.map_err(|error| Error::Driver(format!("{call} failed with {}", explain(error))))
    }
}

impl During<()> for sys::CUresult {
    fn during(self, call: &str) -> Result<()> {
        self.result().during(call)
    }
}

/// In the driver's own words, since a new one has errors that the bindings lack.
pub(crate) fn explain(error: DriverError) -> String {
    let [name, meaning] = [error.error_name(), error.error_string()].map(|it| it.unwrap_or(c"?").to_string_lossy());
    format!("error {} ({name}): {meaning}", error.0 as u32)
}

/// Holds a card's primary context alive.
struct Context {
    card: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    fn make_current(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { result::ctx::set_current(self.raw) }.during("cuCtxSetCurrent")
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this ends the one retention that made `self`.
        let _ = unsafe { result::primary_ctx::release(self.card) };
    }
}

/// A queue of a device's work.
pub(crate) struct Stream {
    raw: sys::CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

impl Stream {
    /// Leaves the context current.
    pub fn new(ordinal: i32) -> Result<Self> {
        let card = result::device::get(ordinal).during("cuDeviceGet")?;
        let (mut flags, mut was_active) = (0, 0);
        // SAFETY: the driver has just named the card, and writes two integers.
        unsafe { sys::cuDevicePrimaryCtxGetState(card, &mut flags, &mut was_active) }
            .during("cuDevicePrimaryCtxGetState")?;
        // SAFETY: the driver has just named the card.
        let raw = unsafe { result::primary_ctx::retain(card) }.during("cuDevicePrimaryCtxRetain")?;
        let context = Context { card, raw };
        context.make_current()?;
        // The default stack for every thread that could be resident is 264 MiB of an H100. The driver raises the limit
        // again for a kernel that needs one, so a refusal here costs only memory. A context that is in use keeps its
        // limit, on which another device's graphs may count.
        if was_active == 0 {
            let _ = result::ctx::set_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0);
        }
        Self::within(Arc::new(context))
    }

    /// Another stream in its context, which is current.
    pub fn sibling(&self) -> Result<Self> {
        Self::within(self.context.clone())
    }

    fn within(context: Arc<Context>) -> Result<Self> {
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking).during("cuStreamCreate")?;
        Ok(Self { raw, context })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    pub fn card(&self) -> sys::CUdevice {
        self.context.card
    }

    /// Points this thread's calls to the driver and its libraries at the card.
    pub fn make_current(&self) -> Result<()> {
        self.context.make_current()
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { result::stream::synchronize(self.raw) }.during("cuStreamSynchronize")
    }

    pub fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<u32> {
        // SAFETY: the driver named the card.
        let value = unsafe { result::device::get_attribute(self.card(), attribute) };
        Ok(value.during("cuDeviceGetAttribute")? as u32)
    }

    /// The compute capability, such as 90 for `sm_90`.
    pub fn arch(&self) -> Result<u32> {
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and its context is dropped after it.
        let _ = unsafe { result::stream::destroy(self.raw) };
    }
}
