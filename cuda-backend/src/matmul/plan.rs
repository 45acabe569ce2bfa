//! One product as cuBLASLt sees it, and the algorithm for it. cuBLASLt must have been loaded.
//!
//! cuBLASLt is column-major, where a row-major matrix reads as its transpose. So it is asked for `outᵀ = bᵀ · aᵀ`:
//! its A is our `b`, and its bias, which runs down a column, runs along our rows.

use std::{ffi::c_void, mem::MaybeUninit, ptr};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtEpilogue_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatmulPreferenceAttributes_t::*, cublasLtMatrixLayoutAttribute_t::*, cublasLtReductionScheme_t::*,
    cublasStatus_t as Status, cudaDataType_t::*,
};
use ebbtide_device::{DType, Error, Result};

use crate::{libraries::cublaslt, stream::Stream};

/// Algorithms to ask for, in case the best declines to run.
const CANDIDATES: usize = 4;

/// A batch of dense column-major matrices, as they lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Matrices {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub transposed: bool,
    /// Of every column.
    pub alignment: usize,
}

/// Everything that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub batch: usize,
    pub a: Matrices,
    pub b: Matrices,
    pub output: Matrices,
    /// `None` without a bias.
    pub bias_alignment: Option<usize>,
    pub relu: bool,
    pub tf32: bool,
    pub workspace_bytes: usize,
}

/// What changes from run to run of a plan. All but the scales are addresses.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Arguments {
    /// The bits of an `f32` for the product and one for the addend, which is not read if its scale is 0.
    pub scales: [u32; 2],
    pub a: u64,
    pub b: u64,
    pub addend: u64,
    pub output: u64,
    pub bias: Option<u64>,
    pub workspace: u64,
}

fn check(status: Status, call: &str) -> Result<()> {
    status.result().map_err(|_| Error::Driver(format!("{call} failed with {status:?}")))
}

/// Any of cuBLASLt's objects, with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Status);

// SAFETY: they are host memory that belongs to no thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    fn new(
        call: &str,
        create: impl FnOnce(&mut *mut T) -> Status,
        destroy: unsafe fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        check(create(&mut raw), call).map(|()| Self(raw, destroy))
    }

    fn set<A, V>(&self, set: unsafe fn(*mut T, A, *const c_void, usize) -> Status, name: A, value: V) -> Result<()>
    where
        A: Copy + std::fmt::Debug,
    {
        // SAFETY: the object is alive, and cuBLASLt refuses a value of another size than the attribute's.
        let status = unsafe { set(self.0, name, ptr::from_ref(&value).cast(), size_of::<V>()) };
        status.result().or_else(|_| check(status, &format!("setting {name:?}")))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours.
        unsafe { self.1(self.0) };
    }
}

/// cuBLASLt's state.
pub(super) struct Handle {
    library: Owned<sys::cublasLtContext>,
}

// SAFETY: any thread may use a handle.
unsafe impl Send for Handle {}

impl Handle {
    pub fn new() -> Result<Self> {
        // SAFETY: it writes one pointer.
        let library =
            Owned::new("cublasLtCreate", |raw| unsafe { cublaslt::cublasLtCreate(raw) }, cublaslt::cublasLtDestroy)?;
        Ok(Self { library })
    }
}

pub(super) struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of `b`, `a` and the output.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
}

impl Plan {
    /// Runs the best algorithm that agrees to, and keeps it. `None` if there is none.
    ///
    /// # Safety
    /// The addresses are of arrays as the problem describes them, and of a workspace of its size.
    pub unsafe fn run_first(
        problem: &Problem,
        handle: &Handle,
        arguments: Arguments,
        stream: &Stream,
    ) -> Result<Option<Self>> {
        let mut plan = Self::describe(problem)?;
        // The heuristic looks at the bias's alignment.
        plan.set_bias(arguments)?;
        for algorithm in plan.rank(problem, handle)? {
            plan.algorithm = algorithm;
            // SAFETY: the caller vouches for the addresses.
            match unsafe { plan.enqueue(handle, arguments, stream) } {
                Status::CUBLAS_STATUS_NOT_SUPPORTED => {}
                status => return check(status, "cublasLtMatmul").map(|()| Some(plan)),
            }
        }
        Ok(None)
    }

    /// # Safety
    /// As for [`run_first`](Self::run_first), with the problem that this plan was made for.
    pub unsafe fn run(&self, handle: &Handle, arguments: Arguments, stream: &Stream) -> Result<()> {
        self.set_bias(arguments)?;
        // SAFETY: the caller vouches for the addresses.
        check(unsafe { self.enqueue(handle, arguments, stream) }, "cublasLtMatmul")
    }

    fn describe(problem: &Problem) -> Result<Self> {
        let &Problem { batch, a, b, output, bias_alignment, relu, tf32, workspace_bytes } = problem;
        let compute = if tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
        // SAFETY: it writes one pointer.
        let create = |raw: &mut _| unsafe { cublaslt::cublasLtMatmulDescCreate(raw, compute, CUDA_R_32F) };
        let operation = Owned::new("cublasLtMatmulDescCreate", create, cublaslt::cublasLtMatmulDescDestroy)?;
        let epilogue = match (bias_alignment.is_some(), relu) {
            (false, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (false, true) => CUBLASLT_EPILOGUE_RELU,
            (true, false) => CUBLASLT_EPILOGUE_BIAS,
            (true, true) => CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        let set = cublaslt::cublasLtMatmulDescSetAttribute;
        // `CUBLAS_OP_N` is 0 and `CUBLAS_OP_T` is 1.
        operation.set(set, CUBLASLT_MATMUL_DESC_TRANSA, u32::from(b.transposed))?;
        operation.set(set, CUBLASLT_MATMUL_DESC_TRANSB, u32::from(a.transposed))?;
        operation.set(set, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
        Ok(Self {
            operation,
            layouts: [b.layout(batch)?, a.layout(batch)?, output.layout(batch)?],
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
            workspace_bytes,
        })
    }

    fn set_bias(&self, arguments: Arguments) -> Result<()> {
        let set = |bias| {
            self.operation.set(cublaslt::cublasLtMatmulDescSetAttribute, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)
        };
        arguments.bias.map_or(Ok(()), set)
    }

    fn rank(&self, problem: &Problem, handle: &Handle) -> Result<Vec<sys::cublasLtMatmulAlgo_t>> {
        let preference = problem.preference()?;
        let [b, a, output] = self.layouts.each_ref().map(|layout| layout.0);
        let mut found = [MaybeUninit::<sys::cublasLtMatmulHeuristicResult_t>::zeroed(); CANDIDATES];
        let mut count = 0;
        // SAFETY: every object is alive, and there is room for the results.
        let status = unsafe {
            cublaslt::cublasLtMatmulAlgoGetHeuristic(
                handle.library.0,
                self.operation.0,
                b,
                a,
                output,
                output,
                preference.0,
                CANDIDATES as i32,
                found.as_mut_ptr().cast(),
                &mut count,
            )
        };
        if status == Status::CUBLAS_STATUS_NOT_SUPPORTED {
            return Ok(Vec::new());
        }
        check(status, "cublasLtMatmulAlgoGetHeuristic")?;
        // SAFETY: it has written the first `count`.
        let found = found.iter().take(count as usize).map(|result| unsafe { result.assume_init() });
        Ok(found.filter(|result| result.state == Status::CUBLAS_STATUS_SUCCESS).map(|result| result.algo).collect())
    }

    /// # Safety
    /// As for [`run`](Self::run), with the bias set.
    unsafe fn enqueue(&self, handle: &Handle, arguments: Arguments, stream: &Stream) -> Status {
        let [b, a, output] = self.layouts.each_ref().map(|layout| layout.0);
        let [alpha, beta] = arguments.scales.map(f32::from_bits);
        // SAFETY: the caller vouches for the addresses. The output may be both C and D, and the scales are read at once.
        unsafe {
            cublaslt::cublasLtMatmul(
                handle.library.0,
                self.operation.0,
                ptr::from_ref(&alpha).cast(),
                arguments.b as _,
                b,
                arguments.a as _,
                a,
                ptr::from_ref(&beta).cast(),
                arguments.addend as _,
                output,
                arguments.output as _,
                output,
                &self.algorithm,
                arguments.workspace as _,
                self.workspace_bytes,
                stream.raw().cast(),
            )
        }
    }
}

impl Problem {
    /// What an algorithm may assume and use.
    fn preference(&self) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
        // SAFETY: it writes one pointer.
        let create = |raw: &mut _| unsafe { cublaslt::cublasLtMatmulPreferenceCreate(raw) };
        let preference =
            Owned::new("cublasLtMatmulPreferenceCreate", create, cublaslt::cublasLtMatmulPreferenceDestroy)?;
        let set = cublaslt::cublasLtMatmulPreferenceSetAttribute;
        preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, self.workspace_bytes as u64)?;
        if self.output.dtype != DType::F32 {
            // The other schemes round the partial sums of a split K to the output's dtype.
            preference.set(
                set,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            )?;
        }
        preference.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, self.b.alignment as u32)?;
        preference.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, self.a.alignment as u32)?;
        preference.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, self.output.alignment as u32)?;
        preference.set(set, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, self.output.alignment as u32)?;
        Ok(preference)
    }
}

impl Matrices {
    fn layout(&self, batch: usize) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let dtype = match self.dtype {
            DType::BF16 => CUDA_R_16BF,
            DType::F16 => CUDA_R_16F,
            _ => CUDA_R_32F,
        };
        let (rows, columns) = (self.rows as u64, self.columns as u64);
        // SAFETY: it writes one pointer.
        let create =
            |raw: &mut _| unsafe { cublaslt::cublasLtMatrixLayoutCreate(raw, dtype, rows, columns, rows as i64) };
        let layout = Owned::new("cublasLtMatrixLayoutCreate", create, cublaslt::cublasLtMatrixLayoutDestroy)?;
        if batch > 1 {
            let set = cublaslt::cublasLtMatrixLayoutSetAttribute;
            layout.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
            layout.set(set, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, (rows * columns) as i64)?;
        }
        Ok(layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Descriptors are host memory, so this needs the library and no GPU.
    #[test]
    #[ignore = "needs cuBLASLt"]
    fn cublaslt_accepts_every_attribute() {
        crate::libraries::cublaslt().unwrap();
        let matrices = Matrices { dtype: DType::BF16, rows: 3, columns: 3, transposed: true, alignment: 2 };
        let (a, b, output) = (matrices, matrices, matrices);
        let problem =
            Problem { batch: 2, a, b, output, bias_alignment: Some(256), relu: true, tf32: false, workspace_bytes: 0 };
        let plan = Plan::describe(&problem).unwrap();
        plan.set_bias(Arguments { bias: Some(256), ..Arguments::default() }).unwrap();
        problem.preference().unwrap();
    }
}
