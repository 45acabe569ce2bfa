use crate::{Array, Backend, DeviceKind, Error, HostRange, Kernel, Launch, Link, Result, Stream};

/// Has addresses and no memory: the allocator runs, and no kernel does.
pub(crate) struct Dry;

// SAFETY: no address is ever dereferenced.
unsafe impl Backend for Dry {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Dry
    }

    fn name(&self) -> String {
        "dry".into()
    }

    fn base(&self) -> u64 {
        0
    }

    fn capacity(&self) -> usize {
        1 << 42
    }

    fn map(&self, _: u64, _: usize) -> Result<bool> {
        Ok(true)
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

    fn link(&self) -> Option<&dyn Link> {
        Some(self)
    }
}

impl Link for Dry {
    unsafe fn copy(&self, _: Stream, _: u64, _: HostRange) -> Result<()> {
        Ok(())
    }

    unsafe fn launch_on_host(&self, _: Box<dyn Kernel>, _: Vec<Array>, _: Vec<Array>) -> Result<()> {
        Ok(())
    }

    /// So that it predicts the same on any machine.
    fn host_cores(&self) -> usize {
        16
    }
}
