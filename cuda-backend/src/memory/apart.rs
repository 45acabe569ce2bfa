//! Running a kernel on copies of its operands, each in a driver allocation of exactly its size.
//!
//! Tensors share one mapping, so compute-sanitizer cannot see a kernel stray from one into the next. Here it can.

use cudarc::driver::result;
use ebbtide_device::{Array, Kernel, Launch, Result};

use crate::stream::{During, Stream};

struct Allocation(u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and freeing waits for the work that uses it.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

/// # Safety
/// As for `Backend::launch`.
pub(crate) unsafe fn launch_apart(
    kernel: &dyn Kernel,
    launch: Launch<'_>,
    stream: &Stream,
    run: impl FnOnce(Launch<'_>) -> Result<()>,
) -> Result<()> {
    let mut allocations = Vec::new();
    let mut allocate = |bytes: usize| -> Result<u64> {
        // SAFETY: the context is current, and the memory is written before it is read.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }.during("cuMemAlloc")?;
        allocations.push(Allocation(address));
        Ok(address)
    };
    let bytes = |array: &Array| array.layout().span() * array.dtype.size();
    let copy = |from: &Array, to: &Array| {
        // SAFETY: one side is an operand that the caller vouches for, and the other was allocated to its size.
        unsafe { result::memcpy_dtod_async(to.address, from.address, bytes(from), stream.raw()) }.during("cuMemcpyDtoD")
    };

    let mut copies = Vec::new();
    for array in launch.inputs.iter().chain(launch.outputs) {
        // An unaligned operand stays unaligned, so that the kernel takes the same path.
        let (lead, mut apart) = (array.address % 16, *array);
        apart.address = allocate(lead as usize + bytes(array))? + lead;
        copy(array, &apart)?;
        copies.push(apart);
    }
    let (inputs, outputs) = copies.split_at(launch.inputs.len());
    run(Launch { inputs, outputs, workspace: allocate(kernel.workspace_bytes())? })?;
    outputs.iter().zip(launch.outputs).try_for_each(|(apart, array)| copy(apart, array))?;
    stream.wait()
}
