//! NCCL, which only training on several cards needs.
//!
//! cudarc opens it under names that leave out `libnccl.so.2`, the only one that pip and most distributions install. So
//! its few functions are looked up here.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem,
    path::PathBuf,
    sync::LazyLock,
};

use cudarc::driver::sys::CUstream;
use ebbtide_device::{Error, Result};

use super::{CudaLibrary, Fault, load, suitable_cudas, version_parts};

const FILE: &CStr = c"libnccl.so.2";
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
            "NCCL {fault}. Install it with `pip install nvidia-nccl-cu{}`, or add the folder that holds it to \
             LD_LIBRARY_PATH",
            suitable_cudas()[0]
        ))
    })
}

pub(super) fn describe() -> CudaLibrary {
    let dotted =
        |nccl: &Nccl| Vec::from_iter(version_parts(nccl.version as usize).iter().map(usize::to_string)).join(".");
    let path = LOADED.as_ref().ok().and_then(|nccl| nccl.path.clone());
    CudaLibrary { name: "NCCL", version: LOADED.as_ref().map(dotted).map_err(Clone::clone), path }
}

fn open() -> Result<Nccl, Fault> {
    let file = FILE.to_string_lossy();
    let fault = |cause: Option<_>| cause.map_or(format!("was not found ({file})"), |it| format!("does not load: {it}"));
    load::first_of(&[file.to_string()]).map_err(fault)?;
    // SAFETY: the name ends in a zero, and the system answers it with the copy that has just been loaded.
    let library = unsafe { libc::dlopen(FILE.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return Err(format!("is unusable: the file named {file} is another library"));
    }
    // SAFETY: each function is given the type that `nccl.h` declares, and the first writes one integer.
    unsafe {
        let (get_version, mut version): (unsafe extern "C" fn(*mut c_int) -> Status, _) =
            (function(library, c"ncclGetVersion")?, 0);
        get_version(&mut version);
        if version < FIRST_VERSION {
            return Err("is older than version 2.17".into());
        }
        Ok(Nccl {
            unique_id: function(library, c"ncclGetUniqueId")?,
            init: function(library, c"ncclCommInitRankConfig")?,
            state: function(library, c"ncclCommGetAsyncError")?,
            abort: function(library, c"ncclCommAbort")?,
            all_reduce: function(library, c"ncclAllReduce")?,
            broadcast: function(library, c"ncclBroadcast")?,
            meaning: function(library, c"ncclGetErrorString")?,
            last_error: function(library, c"ncclGetLastError")?,
            version,
            path: load::file_of(get_version as *const c_void),
        })
    }
}

/// # Safety
/// The library stays loaded, and `F` is a pointer to a function of this one's type.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F, Fault> {
    // SAFETY: the caller vouches for the library.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    if address.is_null() {
        return Err(format!("is unusable: it has no {}", name.to_string_lossy()));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}
