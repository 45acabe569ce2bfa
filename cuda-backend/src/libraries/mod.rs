//! Finding NVIDIA's libraries, and checking that they suit the driver and the card. Each is asked for here before its use.

pub(crate) mod cublaslt;
pub(crate) mod cudnn;
mod driver;
mod folders;
mod load;
pub(crate) mod nccl;
pub(crate) mod nvrtc;
mod setup;

use std::{
    path::{Path, PathBuf},
    slice,
    sync::LazyLock,
};

pub use driver::device_count;
pub(crate) use driver::{driver, parameter_sizes};
use ebbtide_device::{Error, Result};
pub use setup::{CudaCard, CudaLibrary, CudaSetup};

/// The CUDA versions that ebbtide runs on, the preferred first.
const CUDA_MAJORS: [usize; 2] = [13, 12];
/// CUDA 13 and cuDNN 9.11 dropped the cards before it.
const TURING: u32 = 75;
const FIRST_CUDNN_FROM_TURING_ON: [usize; 2] = [9, 11];
/// Into a folder of ebbtide's own. The wheels for CUDA 12 and 13 share their paths, so in a Python environment they would
/// overwrite those that its PyTorch needs.
const PIP_INSTALL: &str = "pip install --ignore-installed --prefix ~/.local/share/ebbtide";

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

/// Loads all that a device needs, and checks that the driver and this card can run it.
pub(crate) fn for_card(ordinal: usize) -> Result<()> {
    let card = setup::card(ordinal);
    let check = |library: Library| library.usable(card.as_ref()).map(drop).map_err(|fault| library.error(fault));
    Library::ALL.into_iter().try_for_each(check)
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

    fn loaded(self) -> Result<Loaded, Fault> {
        static NVRTC: LazyLock<Result<Loaded, Fault>> = LazyLock::new(|| nvrtc::start(open_for_cuda("libnvrtc")?));
        static CUBLASLT: LazyLock<Result<Loaded, Fault>> =
            LazyLock::new(|| cublaslt::start(open_for_cuda("libcublasLt")?));
        static CUDNN: LazyLock<Result<Loaded, Fault>> =
            LazyLock::new(|| cudnn::start(load::first_of(&["libcudnn.so.9".into()])?));
        match self {
            Self::Nvrtc => NVRTC.clone(),
            Self::CublasLt => CUBLASLT.clone(),
            Self::Cudnn => CUDNN.clone(),
        }
    }

    fn require(self) -> Result<Loaded> {
        self.loaded().map_err(|fault| self.error(fault))
    }

    fn usable(self, card: Option<&CudaCard>) -> Result<Loaded, Fault> {
        let loaded = self.loaded()?;
        let (cuda, driver) = (loaded.cuda, driver().map_or(usize::MAX, |version| version as usize / 1000));
        let dropped = |card: &CudaCard| format!("no longer runs on {} (sm_{})", card.name, card.arch);
        let why = match card.filter(|card| card.arch < TURING) {
            _ if cuda < CUDA_MAJORS[1] => format!("is for CUDA {cuda}, older than 12"),
            _ if cuda > driver => format!("is for CUDA {cuda}, newer than the driver's {driver}"),
            Some(old) if cuda > CUDA_MAJORS[1] => format!("is for CUDA {cuda}, which {}", dropped(old)),
            Some(old) if self == Self::Cudnn && loaded.version[..] >= FIRST_CUDNN_FROM_TURING_ON[..] => {
                format!("is version 9.11 or later, which {}", dropped(old))
            }
            _ if self == Self::CublasLt && !suitable_cudas().contains(&cuda) => {
                format!("is for CUDA {cuda}, and cuDNN needs the one for CUDA {}", suitable_cudas()[0])
            }
            _ => return Ok(loaded),
        };
        Err(loaded.unfit(&why))
    }

    fn error(self, fault: Fault) -> Error {
        Error::Unavailable(format!(
            "{} {fault}. Install it with `{}`, or put the folder of a copy that suits first in LD_LIBRARY_PATH",
            self.name(),
            setup::pip_command(&[self])
        ))
    }
}

impl Loaded {
    fn unfit(&self, why: &str) -> Fault {
        format!("is unusable: {} {why}", self.path.as_deref().unwrap_or(Path::new("the copy found")).display())
    }
}

/// Opens a library that is numbered as CUDA is. One that does not suit comes last: it may still serve the newer of two
/// cards, and is otherwise named in the error.
fn open_for_cuda(stem: &str) -> Result<load::Opened, Fault> {
    let open = |majors: &[usize]| load::first_of(&Vec::from_iter(majors.iter().map(|it| format!("{stem}.so.{it}"))));
    open(suitable_cudas()).or_else(|fault| open(&CUDA_MAJORS).map_err(|_| fault))
}

/// The CUDA versions that the driver and every card can run. Without a driver, kernels can be compiled by any.
///
/// A cuDNN for one of them settles it. cuDNN asks for the cuBLASLt of its own CUDA by name, and aborts without it.
fn suitable_cudas() -> &'static [usize] {
    let is_old = driver().is_ok_and(|version| version < 13000) || has_old_card();
    let runnable = &CUDA_MAJORS[usize::from(is_old)..];
    let of_cudnn = Library::Cudnn.loaded().ok().and_then(|cudnn| runnable.iter().find(|&&cuda| cuda == cudnn.cuda));
    of_cudnn.map_or(runnable, slice::from_ref)
}

fn has_old_card() -> bool {
    setup::cards().iter().any(|card| card.arch < TURING)
}

fn version_parts(number: usize) -> Vec<usize> {
    vec![number / 10_000, number / 100 % 100, number % 100]
}
