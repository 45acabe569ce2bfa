//! The CPU back end of ebbtide.
//!
//! Large kernels run on every core, or on `RAYON_NUM_THREADS` threads. How work is cut up depends on shapes alone, so
//! one machine gives the same bits on every run, with any number of threads.

mod attention;
mod backend;
mod check;
mod compact_adamw;
mod conv;
mod cross_entropy;
mod ctc;
mod cuboid;
mod dispatch;
mod group_norm;
mod map;
mod matmul;
mod matrix;
mod norm;
mod number;
mod optimizer;
mod order;
mod parallel;
mod pool;
mod random;
mod recurrent;
mod resize;
mod row_norm;
mod rows;
mod scan;
mod signs;
mod softmax;
mod sum;

#[doc(hidden)]
pub use backend::run;
use ebbtide_device::{Device, Result};

/// A new CPU device with its own allocator. It reserves addresses for all physical memory, and takes pages on use.
pub fn device() -> Result<Device> {
    Ok(Device::with_backend(backend::Cpu::new()?))
}
