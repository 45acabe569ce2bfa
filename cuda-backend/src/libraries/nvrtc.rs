//! NVRTC's functions, all of which CUDA 12.0 has.

use std::{
    ffi::{c_char, c_int},
    path::Path,
};

use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult as Status};

use super::{
    Fault, Loaded, folders,
    load::{self, Opened, functions},
};

functions! {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> Status;
    fn nvrtcCreateProgram(
        program: *mut Program,
        source: *const c_char,
        name: *const c_char,
        header_count: c_int,
        headers: *const *const c_char,
        header_names: *const *const c_char,
    ) -> Status;
    fn nvrtcDestroyProgram(program: *mut Program) -> Status;
    fn nvrtcCompileProgram(program: Program, option_count: c_int, options: *const *const c_char) -> Status;
    fn nvrtcGetCUBINSize(program: Program, size: *mut usize) -> Status;
    fn nvrtcGetCUBIN(program: Program, cubin: *mut c_char) -> Status;
    fn nvrtcGetProgramLogSize(program: Program, size: *mut usize) -> Status;
    fn nvrtcGetProgramLog(program: Program, log: *mut c_char) -> Status;
}

pub(super) fn start(library: Opened) -> Result<Loaded, Fault> {
    bind(&library)?;
    let (mut major, mut minor, path) = (0, 0, library.file_with("nvrtcVersion"));
    // SAFETY: it writes two integers, and fails only on a null pointer.
    unsafe { nvrtcVersion(&mut major, &mut minor) };
    path.iter().filter_map(|path| path.parent()).for_each(load_builtins);
    Ok(Loaded { version: vec![major as usize, minor as usize], cuda: major as usize, path })
}

/// NVRTC opens its built-in functions by their bare name, and does not look in its own folder.
pub(super) fn load_builtins(folder: &Path) {
    // One that fails here may still be found by the system, and NVRTC says so if it is not.
    folders::children(folder, "libnvrtc-builtins.so.").iter().for_each(|path| drop(load::load(path)));
}
