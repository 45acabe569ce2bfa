//! cuDNN's functions, all of which version 9.0 has.

use std::{
    ffi::{c_char, c_void},
    path::Path,
};

use cudarc::cudnn::sys::{
    cudaStream_t, cudnnBackendAttributeName_t as Attribute, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptor_t as Descriptor, cudnnBackendDescriptorType_t as Kind, cudnnHandle_t as Handle,
    cudnnStatus_t as Status,
};

use super::{
    Fault, Loaded,
    load::{self, Opened, functions},
    nvrtc, version_parts,
};

const FIRST_PART: &str = "libcudnn_graph.so.9";

functions! {
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetLastErrorString(message: *mut c_char, room: usize);
    fn cudnnCreate(handle: *mut Handle) -> Status;
    fn cudnnDestroy(handle: Handle) -> Status;
    fn cudnnSetStream(handle: Handle, stream: cudaStream_t) -> Status;
    fn cudnnBackendCreateDescriptor(kind: Kind, descriptor: *mut Descriptor) -> Status;
    fn cudnnBackendDestroyDescriptor(descriptor: Descriptor) -> Status;
    fn cudnnBackendSetAttribute(
        descriptor: Descriptor,
        name: Attribute,
        of_type: Type,
        count: i64,
        values: *const c_void,
    ) -> Status;
    fn cudnnBackendGetAttribute(
        descriptor: Descriptor,
        name: Attribute,
        of_type: Type,
        room: i64,
        count: *mut i64,
        values: *mut c_void,
    ) -> Status;
    fn cudnnBackendFinalize(descriptor: Descriptor) -> Status;
    fn cudnnBackendExecute(handle: Handle, plan: Descriptor, pack: Descriptor) -> Status;
}

pub(super) fn start(library: Opened) -> Result<Loaded, Fault> {
    bind(&library)?;
    // SAFETY: the call takes nothing.
    let version = version_parts(unsafe { cudnnGetVersion() });
    let mut loaded = Loaded { version, cuda: 0, path: library.file_with("cudnnGetVersion") };
    if let Some(folder) = loaded.path.as_deref().and_then(Path::parent) {
        // It opens its other parts from its own folder, and ends the process if the first of them does not load.
        let beside = load::load(&folder.join(FIRST_PART));
        if !matches!(beside, Ok(Some(_))) && !matches!(load::load(Path::new(FIRST_PART)), Ok(Some(_))) {
            let cause = beside.err().unwrap_or(format!("there is no {FIRST_PART}"));
            return Err(loaded.unfit(&format!("is incomplete ({cause})")));
        }
        // As pip installs it, it compiles kernels with the NVRTC beside it, which need not be the one in use here.
        for package in ["cu13", "cuda_nvrtc"] {
            nvrtc::load_builtins(&folder.join(format!("../../{package}/lib")));
        }
    }
    // SAFETY: the call takes nothing.
    loaded.cuda = unsafe { cudnnGetCudartVersion() } / 1000;
    Ok(loaded)
}
