//! Finding NVIDIA's libraries. cudarc panics on the first call into a missing one, so each is asked for here first.

mod folders;
mod load;
pub(crate) mod nccl;
mod setup;

use std::{
    ffi::c_void,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use cudarc::{cublaslt, cudnn, driver, nvrtc};
use ebbtide_device::{Error, Result};
pub use setup::{CudaCard, CudaLibrary, CudaSetup};

const FIRST_CUDNN: usize = 90000;
const FIRST_DRIVER: i32 = 12000;
/// The CUDA versions that ebbtide runs on, the preferred first.
const CUDA_MAJORS: [usize; 2] = [13, 12];
const FIRST_ARCH_OF_CUDA_13: u32 = 75;

/// The address of a function in the library that cudarc has loaded, which is a `libloading::Library`.
macro_rules! address {
    ($library:expr, $function:literal) => {
        $library.get::<*const c_void>($function).map_or(std::ptr::null(), |address| *address)
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Library {
    Nvrtc,
    CublasLt,
    Cudnn,
}

/// What is wrong with a library, as words that follow its name.
type Fault = String;

/// A library that has loaded.
#[derive(Clone)]
struct Loaded {
    /// Major, minor and patch, as far as it tells them.
    version: Vec<usize>,
    /// The major version of the CUDA that it was built for.
    cuda: usize,
    path: Option<PathBuf>,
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
    Library::Nvrtc.require().map(|loaded| [0, 1].map(|part| loaded.version[part] as i32))
}

/// Loads cuDNN, and gives its version, such as 91400.
pub(crate) fn cudnn() -> Result<usize> {
    Library::Cudnn.require().map(|loaded| loaded.version.iter().fold(0, |number, part| 100 * number + part))
}

/// Loads cuBLASLt.
pub(crate) fn cublaslt() -> Result<()> {
    Library::CublasLt.require().map(drop)
}

/// Loads all that a device needs, and checks that the driver can run it.
pub(crate) fn for_a_device() -> Result<()> {
    Library::ALL.into_iter().try_for_each(|library| library.usable().map(drop).map_err(|fault| library.error(fault)))
}

impl Library {
    const ALL: [Self; 3] = [Self::Nvrtc, Self::CublasLt, Self::Cudnn];

    fn name(self) -> &'static str {
        match self {
            Self::Nvrtc => "NVRTC",
            Self::CublasLt => "cuBLASLt",
            Self::Cudnn => "cuDNN",
        }
    }

    /// The files that would do, the preferred first.
    fn files(self) -> Vec<String> {
        let for_each_cuda = |stem| suitable_cudas().iter().map(|major| format!("{stem}.so.{major}")).collect();
        match self {
            Self::Nvrtc => for_each_cuda("libnvrtc"),
            Self::CublasLt => for_each_cuda("libcublasLt"),
            Self::Cudnn => vec!["libcudnn.so.9".into()],
        }
    }

    fn loaded(self) -> Result<Loaded, Fault> {
        static NVRTC: LazyLock<Result<Loaded, Fault>> = LazyLock::new(load_nvrtc);
        static CUBLASLT: LazyLock<Result<Loaded, Fault>> = LazyLock::new(load_cublaslt);
        static CUDNN: LazyLock<Result<Loaded, Fault>> = LazyLock::new(load_cudnn);
        match self {
            Self::Nvrtc => NVRTC.clone(),
            Self::CublasLt => CUBLASLT.clone(),
            Self::Cudnn => CUDNN.clone(),
        }
    }

    fn require(self) -> Result<Loaded> {
        self.loaded().map_err(|fault| self.error(fault))
    }

    fn usable(self) -> Result<Loaded, Fault> {
        let loaded = self.loaded()?;
        let driver = driver().map_or(usize::MAX, |version| version as usize / 1000);
        if loaded.cuda < CUDA_MAJORS[1] {
            Err(loaded.unfit(&format!("is for CUDA {}, older than 12", loaded.cuda)))
        } else if loaded.cuda > driver {
            Err(loaded.unfit(&format!("is for CUDA {}, newer than the driver's {driver}", loaded.cuda)))
        } else {
            Ok(loaded)
        }
    }

    /// After this succeeds, cudarc finds the library too.
    fn open(self, is_present: unsafe fn() -> bool) -> Result<(), Fault> {
        let files = self.files();
        let failure = load::first_of(&files).err().flatten();
        match failure {
            // SAFETY: NVIDIA's libraries may be loaded at any time.
            _ if unsafe { is_present() } => Ok(()),
            Some(cause) => Err(format!("does not load: {cause}")),
            None => Err(format!("was not found ({})", files.join(" or "))),
        }
    }

    fn error(self, fault: Fault) -> Error {
        Error::Unavailable(format!(
            "{} {fault}. Install it with `{}`, or add the folder that holds it to LD_LIBRARY_PATH",
            self.name(),
            setup::pip_command(&[self])
        ))
    }
}

impl Loaded {
    fn unfit(&self, why: &str) -> Fault {
        let path = self.path.as_deref().unwrap_or(Path::new("a copy"));
        format!("is unusable: {} {why}, and hides any other copy", path.display())
    }
}

/// The CUDA versions that the driver and every card can run. Without a driver, kernels can be compiled by any.
fn suitable_cudas() -> &'static [usize] {
    let is_old = driver().is_ok_and(|version| version < 13000) || has_old_card();
    &CUDA_MAJORS[usize::from(is_old)..]
}

fn has_old_card() -> bool {
    setup::cards().iter().any(|card| card.arch < FIRST_ARCH_OF_CUDA_13)
}

fn load_nvrtc() -> Result<Loaded, Fault> {
    Library::Nvrtc.open(nvrtc::sys::is_culib_present)?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is present, and writes two integers. It fails only on a null pointer.
    let path = unsafe {
        nvrtc::sys::nvrtcVersion(&mut major, &mut minor);
        load::file_of(address!(nvrtc::sys::culib(), "nvrtcVersion"))
    };
    path.iter().filter_map(|path| path.parent()).for_each(load::nvrtc_builtins);
    Ok(Loaded { version: vec![major as usize, minor as usize], cuda: major as usize, path })
}

fn load_cublaslt() -> Result<Loaded, Fault> {
    Library::CublasLt.open(cublaslt::sys::is_culib_present)?;
    // SAFETY: the library is present, and these calls take nothing.
    let (version, cuda, path) = unsafe {
        let path = load::file_of(address!(cublaslt::sys::culib(), "cublasLtGetVersion"));
        (cublaslt::sys::cublasLtGetVersion(), cublaslt::sys::cublasLtGetCudartVersion(), path)
    };
    Ok(Loaded { version: version_parts(version), cuda: cuda / 1000, path })
}

fn load_cudnn() -> Result<Loaded, Fault> {
    Library::Cudnn.open(cudnn::sys::is_culib_present)?;
    // SAFETY: the library is present, and the call takes nothing.
    let (version, path) =
        unsafe { (cudnn::sys::cudnnGetVersion(), load::file_of(address!(cudnn::sys::culib(), "cudnnGetVersion"))) };
    let mut loaded = Loaded { version: version_parts(version), cuda: 0, path };
    if version < FIRST_CUDNN {
        return Err(loaded.unfit("is older than version 9"));
    }
    if let Some(folder) = loaded.path.as_deref().and_then(Path::parent) {
        // It opens its other parts from its own folder, and ends the process if the first of them does not load.
        let first_part = format!("libcudnn_graph.so.{}", loaded.version[0]);
        load::load(&folder.join(&first_part))
            .or_else(|cause| load::load(Path::new(&first_part)).map_err(|_| cause))
            .map_err(|cause| loaded.unfit(&format!("is incomplete ({cause})")))?;
        // As pip installs it, it compiles kernels with the NVRTC beside it, which need not be the one in use here.
        ["cu13", "cuda_nvrtc"]
            .iter()
            .for_each(|package| load::nvrtc_builtins(&folder.join(format!("../../{package}/lib"))));
    }
    // SAFETY: as above.
    loaded.cuda = unsafe { cudnn::sys::cudnnGetCudartVersion() } / 1000;
    Ok(loaded)
}

fn version_parts(number: usize) -> Vec<usize> {
    vec![number / 10_000, number / 100 % 100, number % 100]
}
