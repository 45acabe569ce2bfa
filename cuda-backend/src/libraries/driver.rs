//! Starting the driver. cudarc is built for CUDA 12.0, the oldest that will do, so it has no function that a driver may
//! lack. A newer one is looked up here, and is optional.

use std::{ffi::c_void, path::Path, sync::LazyLock};

use cudarc::driver::{
    result::{self, DriverError},
    sys::{self, CUresult},
};
use ebbtide_device::{Error, Result};

use super::load;
use crate::stream::explain;

const FILE: &str = "libcuda.so.1";
const FIRST_VERSION: i32 = 12000;

#[derive(Clone, Copy)]
struct Driver {
    version: i32,
    cards: usize,
}

/// `None` where none is installed.
static DRIVER: LazyLock<Result<Option<Driver>>> = LazyLock::new(|| {
    let hint = "To do without the GPU, ask for the CPU: `Device::cpu()`, or `--device cpu`";
    start().map_err(|fault| Error::Unavailable(format!("the NVIDIA driver {fault}. {hint}")))
});

/// Starts the driver, and gives the CUDA version that it supports, such as 13000.
pub(crate) fn driver() -> Result<i32> {
    DRIVER.clone()?.map(|driver| driver.version).ok_or_else(|| {
        Error::Unavailable(format!(
            "the NVIDIA driver ({FILE}) was not found. Get it from nvidia.com/drivers, or add the folder that holds it \
             to LD_LIBRARY_PATH. A container needs to be started with access to the GPU"
        ))
    })
}

/// The number of cards, which is 0 where no driver is installed.
///
/// A driver that is broken or too old gives [`Error::Unavailable`], since there may well be cards behind it.
pub fn device_count() -> Result<usize> {
    Ok(DRIVER.clone()?.map_or(0, |driver| driver.cards))
}

fn start() -> Result<Option<Driver>, String> {
    if load::load(Path::new(FILE)).map_err(|cause| format!("does not load: {cause}"))?.is_none() {
        return Ok(None);
    }
    let cards = match result::init().and_then(|()| result::device::get_count()) {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        count => count.map_err(failed_start)? as usize,
    };
    let mut version = 0;
    // SAFETY: the library is present, and writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed_start)?;
    if cards > 0 && version < FIRST_VERSION {
        let major = version / 1000;
        return Err(format!("supports CUDA {major}, and 12 or later is needed. Get one from nvidia.com/drivers"));
    }
    Ok(Some(Driver { version, cards }))
}

fn failed_start(error: DriverError) -> String {
    let file = optional::<*const c_void>("cuInit").and_then(load::file_of).unwrap_or(FILE.into());
    let advice = match error.0 {
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "Its library and its kernel module differ in version. After an update, restart the machine"
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "That file hides the driver's own: take its folder out of LD_LIBRARY_PATH and ld.so.conf"
        }
        _ => "See whether `nvidia-smi` works",
    };
    format!("did not start: {} gives {}. {advice}", file.display(), explain(error))
}

/// The size of each parameter of a kernel. Empty before CUDA 12.4, whose drivers do not tell.
///
/// # Safety
/// The function is loaded.
pub(crate) unsafe fn parameter_sizes(function: sys::CUfunction) -> Vec<usize> {
    type ParameterInfo = unsafe extern "C" fn(sys::CUfunction, usize, *mut usize, *mut usize) -> CUresult;
    let Some(info) = optional::<ParameterInfo>("cuFuncGetParamInfo") else { return Vec::new() };
    let size = |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: it has the type that `cuda.h` gives it, and writes two sizes. Past the last parameter, it fails.
        unsafe { info(function, index, &mut offset, &mut size) }.result().ok().map(|()| size)
    };
    (0..).map_while(size).collect()
}

/// A function of the library that cudarc has loaded, as a raw pointer or an `unsafe fn`.
fn optional<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the library is present and stays loaded. Nothing is done with the address but in `unsafe` code.
    unsafe { sys::culib().get::<F>(name.as_bytes()) }.ok().map(|function| *function)
}
