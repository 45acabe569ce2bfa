//! Copies within the card whose ranges may overlap, which the driver's own copy does not allow.

use cudarc::driver::{result, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT};
use ebbtide_device::{CudaSource, Result};

use crate::{
    launcher::Launcher,
    stream::{During, Stream},
};

static SOURCE: CudaSource = CudaSource::new("move_down.cu", include_str!("move_down.cu"));
/// As in the source.
const THREADS: u32 = 1024;
const VECTOR_BYTES: usize = 16;

/// A copy this long takes several times as long as starting it.
const LONG_COPY: usize = 32 << 20;
const FEW_COPIES: usize = 4;

/// # Safety
/// As for [`ebbtide_device::Backend::move_bytes`].
pub(crate) unsafe fn move_bytes(from: u64, to: u64, bytes: usize, stream: &Stream, launcher: &Launcher) -> Result<()> {
    let shift = from.abs_diff(to) as usize;
    if shift == 0 {
        return Ok(());
    }
    if shift >= LONG_COPY || bytes <= FEW_COPIES * shift {
        return (0..bytes).step_by(shift).try_for_each(|done| {
            let (from, to) = (from + done as u64, to + done as u64);
            // SAFETY: a piece no longer than the shift does not overlap its target, which was copied away before.
            unsafe { result::memcpy_dtod_async(to, from, shift.min(bytes - done), stream.raw()) }
                .during("cuMemcpyDtoDAsync")
        });
    }
    assert!(to < from, "ranges overlap only in a move down");
    let function = launcher.function(&SOURCE, "move_down")?;
    let blocks = stream.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let mut values = [from, to, (bytes / VECTOR_BYTES) as u64];
    let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: the arguments match, and the ranges are mapped and whole vectors. Each device loads its own copy of the
    // module, so only launches on this stream share the barrier's counter.
    unsafe {
        result::launch_cooperative_kernel(function, (blocks, 1, 1), (THREADS, 1, 1), 0, stream.raw(), &mut arguments)
    }
    .during("cuLaunchCooperativeKernel of move_down")
}
