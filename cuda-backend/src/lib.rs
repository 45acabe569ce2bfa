//! The CUDA back end of ebbtide.
//!
//! Building it needs no CUDA. At run time it loads the NVIDIA driver, NVRTC and cuBLASLt of CUDA 12
//! or 13, and cuDNN 9. Its own kernels are compiled on first use and kept in `ebbtide/kernels` under the user's cache
//! folder (`$XDG_CACHE_HOME`, or `~/.cache`), which may be deleted at any time.

mod attention;
mod backend;
mod card;
mod clock;
mod compiler;
mod conv;
mod cudnn;
mod event;
mod graphs;
mod kernels;
mod launcher;
mod libraries;
mod matmul;
mod memory;
#[doc(hidden)]
pub mod nccl;
mod stream;

pub use attention::attention_refusal;
pub use compiler::compile;
use ebbtide_device::{Device, Error, Result};
#[doc(hidden)]
pub use kernels::chain_code::chain_code;
pub use libraries::{CudaCard, CudaLibrary, CudaSetup, device_count};

/// A new device on the card with this number, with its own allocator and stream.
///
/// A missing card, driver or library gives [`Error::Unavailable`], which says how to get it.
pub fn device(ordinal: usize) -> Result<Device> {
    open(ordinal).map(Device::with_backend)
}

/// A slow device that runs each kernel on copies of its operands, so that compute-sanitizer knows their bounds.
#[doc(hidden)]
pub fn device_for_memcheck(ordinal: usize) -> Result<Device> {
    let mut backend = open(ordinal)?;
    backend.operands_apart = true;
    Ok(Device::with_backend(backend))
}

fn open(ordinal: usize) -> Result<backend::Cuda> {
    libraries::driver()?;
    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::Unavailable(format!("there is no CUDA card {ordinal}: the driver sees {count}")));
    }
    libraries::for_card(ordinal)?;
    backend::Cuda::new(ordinal as i32)
}

/// The greatest power of two, up to `most`, that divides all of `offsets`.
fn alignment(offsets: impl IntoIterator<Item = u64>, most: usize) -> usize {
    1 << offsets.into_iter().fold(most as u64, |bits, offset| bits | offset).trailing_zeros()
}
