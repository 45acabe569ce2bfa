//! A report of the cards, the driver and the libraries on this machine.

use std::path::PathBuf;

use cudarc::driver::{result::device, sys::CUdevice_attribute::*};
use ebbtide_device::{Bytes, Result};

use super::{Library, PIP_INSTALL, driver, folders, has_old_card, nccl, suitable_cudas};

/// What this machine has of all that a CUDA device needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaSetup {
    /// The newest CUDA that the driver supports, such as `13.0`, or why there is no working driver.
    pub driver: Result<String>,
    /// The cards that the driver shows, by their number.
    pub cards: Vec<CudaCard>,
    /// NVRTC, cuBLASLt and cuDNN, as they suit the first card.
    pub libraries: Vec<CudaLibrary>,
    /// NCCL, which only training on several cards needs.
    pub nccl: CudaLibrary,
    /// Where the libraries are looked for, beside `LD_LIBRARY_PATH` and the system's own folders.
    pub folders: Vec<PathBuf>,
    /// The pip command that installs what is missing, in the versions that suit the driver and the cards. It
    /// changes no Python environment.
    pub pip_command: Option<String>,
    /// The same for conda.
    pub conda_command: Option<String>,
}

/// An NVIDIA card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaCard {
    /// As the driver gives it.
    pub name: String,
    /// The compute capability, such as 90 for `sm_90`.
    pub arch: u32,
    /// All of its memory.
    pub memory: Bytes,
}

/// One of NVIDIA's libraries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaLibrary {
    /// Such as `cuDNN`.
    pub name: &'static str,
    /// Its version, or what is wrong with it, such as `was not found`.
    pub version: Result<String, String>,
    /// The file that was loaded.
    pub path: Option<PathBuf>,
}

impl CudaSetup {
    /// Starts the driver and loads the libraries, as opening a device does. It takes no memory on any card.
    pub fn find() -> Self {
        let cards = cards();
        let describe = |library: Library| CudaLibrary {
            name: library.name(),
            version: library
                .usable(cards.first())
                .map(|it| Vec::from_iter(it.version.iter().map(usize::to_string)).join(".")),
            path: library.loaded().ok().and_then(|loaded| loaded.path),
        };
        let missing: Vec<_> =
            Library::ALL.into_iter().filter(|library| library.usable(cards.first()).is_err()).collect();
        Self {
            driver: driver().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10)),
            libraries: Library::ALL.map(describe).into(),
            nccl: CudaLibrary { name: "NCCL", version: nccl::version(), path: nccl::path() },
            folders: folders::all().to_vec(),
            pip_command: (!missing.is_empty()).then(|| pip_command(&missing)),
            conda_command: (!missing.is_empty()).then(|| conda_command(&missing)),
            cards,
        }
    }
}

pub(super) fn cards() -> Vec<CudaCard> {
    (0..crate::device_count().unwrap_or(0)).filter_map(card).collect()
}

pub(super) fn card(ordinal: usize) -> Option<CudaCard> {
    let card = device::get(ordinal as i32).ok()?;
    // SAFETY: the driver has just named the card.
    let (major, minor, memory) = unsafe {
        let major = device::get_attribute(card, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).ok()?;
        let minor = device::get_attribute(card, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR).ok()?;
        (major, minor, device::total_mem(card).ok()?)
    };
    Some(CudaCard { name: device::get_name(card).ok()?, arch: (10 * major + minor) as u32, memory: Bytes(memory) })
}

pub(super) fn pip_command(libraries: &[Library]) -> String {
    let package = |library: &Library| match (library, suitable_cudas()[0]) {
        (Library::Nvrtc, 12) => "nvidia-cuda-nvrtc-cu12",
        (Library::CublasLt, 12) => "nvidia-cublas-cu12",
        (Library::Cudnn, 12) if has_old_card() => "'nvidia-cudnn-cu12>=9,<9.11'",
        (Library::Cudnn, 12) => "'nvidia-cudnn-cu12==9.*'",
        (Library::Nvrtc, _) => "'nvidia-cuda-nvrtc==13.*'",
        (Library::CublasLt, _) => "'nvidia-cublas==13.*'",
        (Library::Cudnn, _) => "'nvidia-cudnn-cu13==9.*'",
    };
    format!("{PIP_INSTALL} {}", Vec::from_iter(libraries.iter().map(package)).join(" "))
}

fn conda_command(libraries: &[Library]) -> String {
    let package = |library: &Library| match library {
        Library::Nvrtc => "cuda-nvrtc",
        Library::CublasLt => "libcublas",
        Library::Cudnn if has_old_card() => "'cudnn>=9,<9.11'",
        Library::Cudnn => "cudnn=9",
    };
    let packages = Vec::from_iter(libraries.iter().map(package)).join(" ");
    format!("conda install -c conda-forge cuda-version={} {packages}", suitable_cudas()[0])
}
