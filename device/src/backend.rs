use std::time::Duration;

use crate::{Array, DType, DeviceKind, Kernel, Link, Result};

/// The resolved operands of one kernel. Each array lies in mapped memory, and no output overlaps anything else.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub inputs: &'a [Array],
    pub outputs: &'a [Array],
    /// The address of the kernel's workspace. The CPU gets none.
    pub workspace: u64,
}

/// How many numbers can be on their way to the host at once.
pub const READ_SLOTS: usize = 64;

/// Copies of single numbers to the host, which do not wait for the device.
pub trait Readback {
    /// Enqueues a copy of the `i32` at `address` into one of [`READ_SLOTS`] slots.
    ///
    /// # Safety
    /// The four bytes are mapped, and the slot's last copy has been finished.
    unsafe fn start(&self, address: u64, slot: usize) -> Result<()>;

    /// Waits for the slot's copy, and for no later work.
    fn finish(&self, slot: usize) -> Result<i32>;
}

/// Raw memory and kernels. A back end reserves one range of addresses, and the allocator maps it from the bottom up.
///
/// Any thread may call any method. Work takes effect in the order of the calls, though perhaps after they return.
///
/// # Safety
/// The range from `base` must be `capacity` bytes long, 256-byte aligned and used by nothing else, and what `map`
/// reports as mapped must stay usable until it is unmapped.
pub unsafe trait Backend: Send + Sync + 'static {
    fn kind(&self) -> DeviceKind;

    /// A name for people, such as the card's model.
    fn name(&self) -> String;

    /// Whether it has convolutions and matrix products in `bf16`.
    fn has_bf16(&self) -> bool {
        true
    }

    /// Whether kernels can use Hopper's `wgmma`.
    fn has_wgmma(&self) -> bool {
        false
    }

    /// See [`Device::preferred_dtype`](crate::Device::preferred_dtype).
    fn preferred_dtype(&self) -> DType {
        DType::F32
    }

    /// The first address of the range.
    fn base(&self) -> u64;

    /// The length of the range: the device's whole memory.
    fn capacity(&self) -> usize;

    /// Backs the chunk just above those mapped so far, a multiple of 2 MiB. False if there is no memory for it.
    fn map(&self, address: u64, bytes: usize) -> Result<bool>;

    /// Gives back the topmost chunk, once the work that was enqueued has ended.
    ///
    /// # Safety
    /// It is one whole chunk from `map`, and nothing will use it again.
    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()>;

    /// Moves bytes. The ranges may overlap if the target is the lower one, and all three numbers are multiples of 256.
    ///
    /// # Safety
    /// Both ranges are mapped, and no other thread is using them.
    unsafe fn move_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()>;

    /// Copies from the host. `data` is free again on return.
    ///
    /// # Safety
    /// The range is mapped, and no other thread is using it.
    unsafe fn upload(&self, address: u64, data: &[u8]) -> Result<()>;

    /// Copies to the host, and waits for it.
    ///
    /// # Safety
    /// The range is mapped, and no other thread is writing it.
    unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()>;

    /// Runs a built-in kernel with the back end's own code, and any other through [`Kernel::cpu`] or [`Kernel::cuda`].
    ///
    /// # Safety
    /// The launch is as [`Launch`] describes, and no other thread writes its inputs or uses its outputs.
    unsafe fn launch(&self, kernel: &dyn Kernel, launch: Launch<'_>) -> Result<()>;

    /// `None` if it holds no values.
    fn readback(&self) -> Option<&dyn Readback> {
        None
    }

    /// `None` if blocks cannot move to the host.
    fn link(&self) -> Option<&dyn Link> {
        None
    }

    /// Waits for all work.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// Notes when the device gets this far, if it runs apart from the host.
    fn mark(&self) -> Result<()> {
        Ok(())
    }

    /// Each mark's time from the first. It waits for them, and forgets them.
    fn take_marks(&self) -> Result<Vec<Duration>> {
        Ok(Vec::new())
    }

    /// How many more bytes `map` can be counted on for, if the device is shared.
    fn room(&self) -> Option<usize> {
        None
    }

    /// Bytes that this process holds on the device, if a driver tells.
    fn used_by_process(&self) -> Option<usize> {
        None
    }

    /// Bytes that all processes hold on the device, if a driver tells.
    fn used_on_card(&self) -> Option<usize> {
        None
    }
}
