//! Opens the devices of both back ends.

use std::collections::BTreeMap;

use ebbtide_device::{Device, Result};
use parking_lot::Mutex;

mod sealed {
    pub trait Sealed {}
    impl Sealed for ebbtide_device::Device {}
}

/// Opens the real devices, as in `Device::best()`. Each is opened once, so a whole process shares its allocator.
pub trait OpenDevice: sealed::Sealed {
    /// The first GPU, or the CPU on a machine with no NVIDIA driver or no card. A driver that does not start, or a
    /// missing library, is an error that says what to do.
    fn best() -> Result<Device>;

    /// The host's cores.
    fn cpu() -> Result<Device>;

    /// An NVIDIA card, counted from 0.
    fn cuda(ordinal: usize) -> Result<Device>;
}

impl OpenDevice for Device {
    fn best() -> Result<Device> {
        if ebbtide_cuda::device_count()? > 0 { Self::cuda(0) } else { Self::cpu() }
    }

    fn cpu() -> Result<Device> {
        open_once(None, ebbtide_cpu::device)
    }

    fn cuda(ordinal: usize) -> Result<Device> {
        open_once(Some(ordinal), || ebbtide_cuda::device(ordinal))
    }
}

fn open_once(card: Option<usize>, open: impl FnOnce() -> Result<Device>) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<Option<usize>, Device>> = Mutex::new(BTreeMap::new());
    let mut devices = OPEN.lock();
    if let Some(device) = devices.get(&card) {
        return Ok(device.clone());
    }
    let device = open()?;
    devices.insert(card, device.clone());
    Ok(device)
}
