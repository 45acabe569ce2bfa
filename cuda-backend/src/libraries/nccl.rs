//! NCCL, which only training on several cards needs.

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    path::PathBuf,
    sync::LazyLock,
};

use cudarc::driver::sys::CUstream;
use ebbtide_device::{Error, Result};

use super::{Fault, PIP_INSTALL, load, suitable_cudas, version_parts};

/// The version whose `ncclConfig_t` is [`Config`]. Later ones add fields at the end, and fill in those themselves.
const FIRST_VERSION: c_int = 21700;

/// `ncclResult_t`.
pub(crate) type Status = c_int;
/// `ncclComm_t`.
pub(crate) type Handle = *mut c_void;

/// `ncclUniqueId`.
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t`.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size_and_block_limits: [c_int; 3],
    network: *const c_char,
}

impl Config {
    /// Calls return at once, and a communicator can be aborted at any time.
    pub const NOT_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: FIRST_VERSION as c_uint,
        blocking: 0,
        cluster_size_and_block_limits: [c_int::MIN; 3],
        network: std::ptr::null(),
    };
}

/// From, to, count, type, and the operation or the root.
type Collective = unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Handle, CUstream) -> Status;

pub(crate) struct Nccl {
    pub unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status,
    pub state: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    pub abort: unsafe extern "C" fn(Handle) -> Status,
    pub all_reduce: Collective,
    pub broadcast: Collective,
    pub meaning: unsafe extern "C" fn(Status) -> *const c_char,
    pub last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    version: c_int,
    path: Option<PathBuf>,
}

static LOADED: LazyLock<Result<Nccl, Fault>> = LazyLock::new(open);

pub(crate) fn require() -> Result<&'static Nccl> {
    LOADED.as_ref().map_err(|fault| {
        Error::Unavailable(format!(
            "NCCL {fault}. Install it with `{PIP_INSTALL} nvidia-nccl-cu{}`, or add the folder that \
             holds it to LD_LIBRARY_PATH",
            suitable_cudas()[0]
        ))
    })
}

pub(super) fn version() -> Result<String, Fault> {
    let dotted =
        |nccl: &Nccl| Vec::from_iter(version_parts(nccl.version as usize).iter().map(usize::to_string)).join(".");
    LOADED.as_ref().map(dotted).map_err(Clone::clone)
}

pub(super) fn path() -> Option<PathBuf> {
    LOADED.as_ref().ok()?.path.clone()
}

fn open() -> Result<Nccl, Fault> {
    let library = load::first_of(&["libnccl.so.2".into()])?;
    // SAFETY: each function is given the type that `nccl.h` declares, and the first writes one integer.
    unsafe {
        let (get_version, mut version): (unsafe extern "C" fn(*mut c_int) -> Status, _) =
            (library.function("ncclGetVersion")?, 0);
        get_version(&mut version);
        if version < FIRST_VERSION {
            return Err("is older than version 2.17".into());
        }
        Ok(Nccl {
            unique_id: library.function("ncclGetUniqueId")?,
            init: library.function("ncclCommInitRankConfig")?,
            state: library.function("ncclCommGetAsyncError")?,
            abort: library.function("ncclCommAbort")?,
            all_reduce: library.function("ncclAllReduce")?,
            broadcast: library.function("ncclBroadcast")?,
            meaning: library.function("ncclGetErrorString")?,
            last_error: library.function("ncclGetLastError")?,
            version,
            path: library.file_with("ncclGetVersion"),
        })
    }
}
