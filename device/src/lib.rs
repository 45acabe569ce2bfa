//! Devices and their memory: shapes, dtypes, errors, the caching allocator, and the interface between kernels and
//! back ends. One allocator serves every device, so the CPU and the dry device test the code that runs on the card.

mod allocate;
mod arena;
mod atomic_file;
mod axis;
#[allow(missing_docs, reason = "hidden from the manual")]
mod backend;
#[allow(missing_docs, reason = "hidden from the manual")]
mod buffer;
mod bytes;
mod checks;
#[allow(missing_docs, reason = "hidden from the manual")]
mod compose;
mod cuda_call;
mod device;
mod dry;
mod dtype;
mod error;
mod failing;
mod host;
mod kernel;
#[doc(hidden)]
pub mod kernels;
#[allow(missing_docs, reason = "hidden from the manual")]
mod layout;
mod observe;
#[allow(missing_docs, reason = "hidden from the manual")]
mod offload;
mod shape;
mod stats;
mod unread;
#[allow(missing_docs, reason = "hidden from the manual")]
mod work;

#[doc(hidden)]
pub use allocate::{Need, Reclaim};
#[doc(hidden)]
pub use arena::{block_size, next_budget};
#[doc(hidden)]
pub use atomic_file::AtomicFile;
pub use axis::{Axes, Axis};
#[doc(hidden)]
pub use backend::{Backend, Launch, READ_SLOTS, Readback};
#[doc(hidden)]
pub use buffer::{Buffer, Operand};
pub use bytes::Bytes;
#[doc(hidden)]
pub use checks::Checks;
#[doc(hidden)]
pub use compose::Obstacle;
pub use cuda_call::{CudaArg, CudaCall, CudaGrid, CudaLauncher, CudaSource};
pub use device::{Device, DeviceKind};
pub use dtype::{DType, Element};
#[doc(hidden)]
pub use error::warn;
pub use error::{Error, OutOfMemory, Result};
pub use half::{bf16, f16};
pub use host::{HostInput, HostOutput};
pub use kernel::{Array, Kernel};
#[doc(hidden)]
pub use layout::Layout;
#[doc(hidden)]
pub use observe::Place;
pub use observe::{
    Category, Ceilings, Holder, MemoryReport, Phase, Profile, ProfileRow, Timeline, TimelinePoint, scope,
};
#[doc(hidden)]
pub use offload::{Event, HostRange, Link, Secured, Stream};
pub use shape::Shape;
pub use stats::MemoryStats;
#[doc(hidden)]
pub use work::Work;
