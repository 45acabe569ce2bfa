//! Loads a library by its path. The system then answers cudarc's request for its bare name with that same copy.

use std::{
    ffi::{CStr, CString, OsStr, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::folders;

/// Loads the first of these files that the system finds, or else the first in the known folders. If none loads, it
/// says why the first that exists did not.
pub(super) fn first_of(names: &[String]) -> Result<(), Option<String>> {
    if names.iter().any(|name| load(Path::new(name)).is_ok()) {
        return Ok(());
    }
    let mut first_failure = None;
    let paths = folders::all().iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    for path in paths.filter(|path| path.exists()) {
        match load(&path) {
            Ok(()) => return Ok(()),
            Err(cause) => first_failure = first_failure.or(Some(cause)),
        }
    }
    Err(first_failure)
}

/// NVRTC opens its built-in functions by their bare name, and does not look in its own folder.
pub(super) fn nvrtc_builtins(folder: &Path) {
    // One that fails here may still be found by the system, and NVRTC says so if it is not.
    folders::children(folder, "libnvrtc-builtins.so.").iter().for_each(|path| drop(load(path)));
}

/// It stays loaded for good.
pub(super) fn load(path: &Path) -> Result<(), String> {
    let text = CString::new(path.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
    // SAFETY: the string ends in a zero, and NVIDIA's libraries may be loaded at any time.
    if !unsafe { libc::dlopen(text.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }.is_null() {
        return Ok(());
    }
    // SAFETY: after a failure there is a message, which lives until this thread's next call.
    Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned())
}

/// The file of the loaded library that holds this address.
pub(super) fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: any address may be asked about. On success `info` is filled, and its name lives as long as the library.
    let name = unsafe {
        let name = (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fname)?;
        (!name.is_null()).then(|| CStr::from_ptr(name))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
