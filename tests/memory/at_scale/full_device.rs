//! With no budget, a device that is full evicts rather than fails.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use ebbtide::{Error, Result, op::Kernel, prelude::*};
use ebbtide_device::{Backend, Launch};

use crate::standard_step::{GIB, PLAIN};

/// A dry card of 24 GiB, of which other programs leave only `available`.
struct SharedCard {
    available: Arc<AtomicUsize>,
}

// SAFETY: no address is ever dereferenced.
unsafe impl Backend for SharedCard {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Dry
    }

    fn name(&self) -> String {
        "a shared card".into()
    }

    fn base(&self) -> u64 {
        0
    }

    fn capacity(&self) -> usize {
        24 * GIB
    }

    fn map(&self, address: u64, bytes: usize) -> Result<bool> {
        Ok(address as usize + bytes <= self.available.load(Ordering::Relaxed))
    }

    unsafe fn unmap(&self, _: u64, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn move_bytes(&self, _: u64, _: u64, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn upload(&self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: u64, _: &mut [u8]) -> Result<()> {
        Err(Error::NoData)
    }

    unsafe fn launch(&self, _: &dyn Kernel, _: Launch<'_>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_step_follows_what_other_programs_leave() {
    let available = Arc::new(AtomicUsize::new(24 * GIB));
    let device = Device::with_backend(SharedCard { available: available.clone() });
    let mut step = PLAIN.prepare(&device);
    step().unwrap();
    // The GiB available, whether the step passes, and whether it evicts.
    for (gib, expected) in [(6, (true, true)), (2, (false, false)), (5, (true, true)), (12, (true, false))] {
        device.empty_cache().unwrap();
        device.reset_peak();
        available.store(gib * GIB, Ordering::Relaxed);
        let (before, result, after) = (device.memory_stats(), step(), device.memory_stats());
        assert!(matches!(result, Ok(()) | Err(Error::OutOfMemory(_))));
        assert_eq!((result.is_ok(), after.evicted > before.evicted), expected, "in {gib} GiB");
        assert!(after.peak_reserved.0 <= gib * GIB && after.allocated == before.allocated, "{after}");
    }
}
