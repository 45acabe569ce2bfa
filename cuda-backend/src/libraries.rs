//! Finding NVIDIA's libraries. cudarc panics on the first call into a missing one, so each is asked for here first.

use std::sync::LazyLock;

use cudarc::{cublaslt, cudnn, driver, nvrtc};
use ebbtide_device::{Error, Result};

const FIRST_CUDNN: usize = 90000;
const FIRST_DRIVER: i32 = 12000;

fn missing(library: &str, for_cuda_13: &str, for_cuda_12: &str) -> Error {
    Error::Unavailable(format!(
        "{library} was not found. Get it from developer.nvidia.com, or with `pip install {for_cuda_13}` \
         (`{for_cuda_12}` for CUDA 12), and add the folder that holds it to LD_LIBRARY_PATH"
    ))
}

/// Starts the driver, and gives the CUDA version that it supports, such as 13000.
pub(crate) fn driver() -> Result<i32> {
    static VERSION: LazyLock<Result<i32>> = LazyLock::new(|| {
        // SAFETY: NVIDIA's libraries may be loaded at any time.
        if !unsafe { driver::sys::is_culib_present() } {
            return Err(Error::Unavailable(
                "the NVIDIA driver (libcuda) was not found. Get it from nvidia.com/drivers, or add the folder that \
                 holds it to LD_LIBRARY_PATH. A container needs to be started with access to the GPU"
                    .into(),
            ));
        }
        let mut version = 0;
        driver::result::init()
            // SAFETY: the library is present, and writes one integer.
            .and_then(|()| unsafe { driver::sys::cuDriverGetVersion(&mut version) }.result())
            .map_err(|error| Error::Unavailable(format!("the NVIDIA driver did not start: {:?}", error.0)))?;
        if version < FIRST_DRIVER {
            return Err(Error::Unavailable(format!(
                "the NVIDIA driver supports CUDA {}, and 12 or later is needed. Get one from nvidia.com/drivers",
                version / 1000
            )));
        }
        Ok(version)
    });
    VERSION.clone()
}

/// Loads NVRTC, and gives its major and minor version.
pub(crate) fn nvrtc() -> Result<[i32; 2]> {
    static VERSION: LazyLock<Result<[i32; 2]>> = LazyLock::new(|| {
        // SAFETY: NVIDIA's libraries may be loaded at any time.
        if !unsafe { nvrtc::sys::is_culib_present() } {
            return Err(missing("NVRTC (libnvrtc)", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is present, and writes two integers. It fails only on a null pointer.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        Ok([major, minor])
    });
    VERSION.clone()
}

/// Loads cuDNN, and gives its version, such as 91400.
pub(crate) fn cudnn() -> Result<usize> {
    static VERSION: LazyLock<Result<usize>> = LazyLock::new(|| {
        // SAFETY: NVIDIA's libraries may be loaded at any time, and this one is called only if it is present.
        let version = unsafe { cudnn::sys::is_culib_present().then(|| cudnn::sys::cudnnGetVersion()) };
        version
            .filter(|&version| version >= FIRST_CUDNN)
            .ok_or_else(|| missing("cuDNN 9 (libcudnn.so.9)", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12"))
    });
    VERSION.clone()
}

/// Loads cuBLASLt.
pub(crate) fn cublaslt() -> Result<()> {
    // SAFETY: NVIDIA's libraries may be loaded at any time.
    static PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { cublaslt::sys::is_culib_present() });
    if *PRESENT { Ok(()) } else { Err(missing("cuBLASLt (libcublasLt)", "nvidia-cublas", "nvidia-cublas-cu12")) }
}
