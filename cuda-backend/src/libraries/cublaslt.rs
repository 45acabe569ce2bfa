//! cuBLASLt's functions, all of which CUDA 12.0 has.

use std::ffi::{c_int, c_void};

use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as Handle, cublasLtMatmulDesc_t as Operation, cublasLtMatmulPreference_t as Preference,
    cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status, cudaDataType_t as DataType,
};

use super::{
    Fault, Loaded,
    load::{Opened, functions},
    version_parts,
};

functions! {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetCudartVersion() -> usize;
    fn cublasLtCreate(handle: *mut Handle) -> Status;
    fn cublasLtDestroy(handle: Handle) -> Status;
    fn cublasLtMatmulDescCreate(operation: *mut Operation, compute: sys::cublasComputeType_t, scale: DataType) -> Status;
    fn cublasLtMatmulDescDestroy(operation: Operation) -> Status;
    fn cublasLtMatmulDescSetAttribute(
        operation: Operation,
        name: sys::cublasLtMatmulDescAttributes_t,
        value: *const c_void,
        bytes: usize,
    ) -> Status;
    fn cublasLtMatrixLayoutCreate(layout: *mut Layout, dtype: DataType, rows: u64, columns: u64, stride: i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(layout: Layout) -> Status;
    fn cublasLtMatrixLayoutSetAttribute(
        layout: Layout,
        name: sys::cublasLtMatrixLayoutAttribute_t,
        value: *const c_void,
        bytes: usize,
    ) -> Status;
    fn cublasLtMatmulPreferenceCreate(preference: *mut Preference) -> Status;
    fn cublasLtMatmulPreferenceDestroy(preference: Preference) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(
        preference: Preference,
        name: sys::cublasLtMatmulPreferenceAttributes_t,
        value: *const c_void,
        bytes: usize,
    ) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Handle,
        operation: Operation,
        a: Layout,
        b: Layout,
        c: Layout,
        d: Layout,
        preference: Preference,
        room: c_int,
        results: *mut sys::cublasLtMatmulHeuristicResult_t,
        count: *mut c_int,
    ) -> Status;
    fn cublasLtMatmul(
        handle: Handle,
        operation: Operation,
        alpha: *const c_void,
        a: *const c_void,
        a_layout: Layout,
        b: *const c_void,
        b_layout: Layout,
        beta: *const c_void,
        c: *const c_void,
        c_layout: Layout,
        d: *mut c_void,
        d_layout: Layout,
        algorithm: *const sys::cublasLtMatmulAlgo_t,
        workspace: *mut c_void,
        workspace_bytes: usize,
        stream: sys::cudaStream_t,
    ) -> Status;
}

pub(super) fn start(library: Opened) -> Result<Loaded, Fault> {
    bind(&library)?;
    // SAFETY: these calls take nothing.
    let (version, cuda) = unsafe { (cublasLtGetVersion(), cublasLtGetCudartVersion()) };
    Ok(Loaded { version: version_parts(version), cuda: cuda / 1000, path: library.file_with("cublasLtGetVersion") })
}
