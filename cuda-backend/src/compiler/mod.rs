//! CUDA C++ to machine code, through NVRTC.

mod cache;

use std::{
    ffi::{CString, c_char},
    ptr,
};

use cudarc::nvrtc::sys::{self, nvrtcResult};
use ebbtide_device::{Error, Result};

use crate::libraries::{self, nvrtc};
use cache::Cache;

const PRELUDE: &str = include_str!("../../kernels/prelude.cuh");
/// In code that has this line, a product is never fused with a later sum. Rounding then cannot depend on what else a
/// kernel computes.
pub(crate) const NO_CONTRACTION: &str = "#define EBBTIDE_NO_CONTRACTION\n";

/// Compiles CUDA C++, after the prelude that [`CudaSource`](ebbtide_device::CudaSource) describes, to a cubin for
/// `arch`, such as 90 for `sm_90`. It needs NVRTC and no GPU, so a test can check a kernel on any machine.
///
/// A mistake in the code gives [`Error::Invalid`] with the compiler's messages, where the file is called `name`.
pub fn compile(name: &str, code: &str, arch: u32) -> Result<Vec<u8>> {
    let [major, minor] = libraries::nvrtc()?;
    let program = Program::new(name, code)?;
    let options = options(code, arch).map(|option| CString::new(option).expect("an option has no zero byte"));
    let options = options.each_ref().map(|option| option.as_ptr());
    // SAFETY: the program and the options' strings are alive.
    let status = unsafe { nvrtc::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr()) };
    if status == nvrtcResult::NVRTC_SUCCESS {
        return program.read(nvrtc::nvrtcGetCUBINSize, nvrtc::nvrtcGetCUBIN);
    }
    let log = program.read(nvrtc::nvrtcGetProgramLogSize, nvrtc::nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log);
    let log = log.trim_end_matches(['\0', '\n']);
    Err(match status {
        nvrtcResult::NVRTC_ERROR_COMPILATION => {
            Error::Invalid(format!("{name} does not compile for sm_{arch}:\n{log}"))
        }
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION => Error::Unavailable(format!(
            "NVRTC {major}.{minor} cannot compile for sm_{arch}: a card before sm_75 needs CUDA 12, and a new card \
             needs a newer NVRTC ({log})"
        )),
        _ => Error::Driver(format!("nvrtcCompileProgram of {name} failed with {status:?}: {log}")),
    })
}

/// [`compile`], unless an earlier run left the result on disk.
pub(crate) fn compile_cached(name: &str, code: &str, arch: u32) -> Result<Vec<u8>> {
    let Some(cache) = Cache::of_user() else { return compile(name, code, arch) };
    let compiler = format!("{:?} {:?}", libraries::nvrtc()?, options(code, arch));
    cache.get_or_make(&[&compiler, PRELUDE, name, code], || compile(name, code, arch))
}

fn options(code: &str, arch: u32) -> [String; 4] {
    // Hopper's tensor cores need its own target.
    let suffix = if arch == 90 { "a" } else { "" };
    let fmad = format!("--fmad={}", !code.contains(NO_CONTRACTION));
    // Without the last, NVRTC takes a generic lambda for host code.
    [
        format!("--gpu-architecture=sm_{arch}{suffix}"),
        fmad,
        "--std=c++17".into(),
        "--device-as-default-execution-space".into(),
    ]
}

fn check(status: nvrtcResult, doing: &str) -> Result<()> {
    status.result().map_err(|_| Error::Driver(format!("NVRTC failed to {doing}: {status:?}")))
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn new(name: &str, code: &str) -> Result<Self> {
        let text = |text: &str| CString::new(text).map_err(|_| Error::invalid(format!("{name:?} holds a zero byte")));
        // The directive makes the compiler count lines as the author's file does.
        let (source, name) = (text(&format!("{PRELUDE}\n#line 1\n{code}"))?, text(name)?);
        let mut raw = ptr::null_mut();
        // SAFETY: NVRTC is loaded, and copies both strings. There are no headers.
        let status =
            unsafe { nvrtc::nvrtcCreateProgram(&mut raw, source.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null()) };
        check(status, "create a program").map(|()| Self(raw))
    }

    /// One of its results, by the pair of calls that give the size and the bytes.
    fn read(
        &self,
        size: unsafe fn(sys::nvrtcProgram, *mut usize) -> nvrtcResult,
        copy: unsafe fn(sys::nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive.
        check(unsafe { size(self.0, &mut length) }, "measure its output")?;
        let mut bytes = vec![0_u8; length];
        // SAFETY: there is as much room as it asked for.
        check(unsafe { copy(self.0, bytes.as_mut_ptr().cast()) }, "give its output")?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { nvrtc::nvrtcDestroyProgram(&mut self.0) };
    }
}
