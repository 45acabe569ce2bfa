//! Matrix products, through cuBLASLt. The context must be current.

mod plan;

use std::{num::NonZero, sync::Arc};

use ebbtide_device::{
    Array, CudaCall, DType, Error, Result,
    kernels::{MATMUL_WORKSPACE, MAX_UNROUNDED, MatMul},
};
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::{
    alignment,
    graphs::{self, Graphs},
    kernels::epilogue,
    libraries,
    stream::Stream,
};
use plan::{Arguments, Handle, Matrices, Plan, Problem};

const MAX_PLANS: NonZero<usize> = NonZero::new(4096).unwrap();
/// Enough for a token of a transformer of 36 layers.
const MAX_GRAPHS: NonZero<usize> = NonZero::new(256).unwrap();
/// What cuBLASLt assumes unless it is told less.
const ALIGNMENT: usize = 256;
/// Its kernels spread a batch along an axis of the grid that ends at 65,535.
const MAX_MATRICES: usize = 1 << 15;
const FIRST_TF32_ARCH: u32 = 80;
/// The part of the workspace that a rounded factor leaves to cuBLASLt.
const BEFORE_ROUNDED: usize = MATMUL_WORKSPACE - 2 * MAX_UNROUNDED;

pub(crate) struct MatMuls {
    graphs: Graphs<(Problem, Arguments)>,
    stream: Arc<Stream>,
    /// `None` where cuBLASLt has no algorithm.
    plans: LruCache<Problem, Option<Plan>, RandomState>,
    handle: Handle,
    has_tf32: bool,
}

impl MatMuls {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        libraries::cublaslt()?;
        let has_tf32 = stream.arch()? >= FIRST_TF32_ARCH;
        Ok(Self {
            graphs: Graphs::new(stream, MAX_GRAPHS)?,
            stream: stream.clone(),
            plans: LruCache::with_hasher(MAX_PLANS, RandomState::default()),
            handle: Handle::new()?,
            has_tf32,
        })
    }

    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
    }

    pub fn multiply(&mut self, kernel: &MatMul, call: &CudaCall<'_>) -> Result<()> {
        let (inputs, output) = (kernel.name_inputs(call.inputs), call.outputs[0]);
        let (addend, bias) = (inputs.addend.map_or(output, |addend| *addend), inputs.bias.copied());
        assert!(addend.dtype == output.dtype && addend.layout().matches(&output.layout()), "{addend:?} to {output:?}");
        let Some((scale, factors)) = inputs.adapter else {
            return self.multiply_batch(*kernel, inputs.factors, [addend, output], bias, call);
        };
        // The adapter goes first, since the deeper product's arithmetic hides the reading of a sum.
        let first = MatMul { scale, bias: false, relu: false, ..*kernel };
        self.multiply_batch(first, factors, [addend, output], None, call)?;
        let second = MatMul { addend: false, accumulate: true, ..*kernel };
        self.multiply_batch(second, inputs.factors, [output; 2], bias, call)
    }

    fn multiply_batch(
        &mut self,
        kernel: MatMul,
        &[a, b]: &[Array; 2],
        [addend, output]: [Array; 2],
        bias: Option<Array>,
        call: &CudaCall<'_>,
    ) -> Result<()> {
        let arrays = [a, rounded(b, a.dtype, call)?, addend, output];
        let kernel = MatMul { tf32: kernel.tf32 && self.has_tf32 && a.dtype == DType::F32, ..kernel };
        let batch = output.shape[0];
        (0..batch).step_by(MAX_MATRICES).try_for_each(|first| {
            let piece = arrays.map(|mut array| {
                array.address += (first * array.shape[1] * array.shape[2] * array.dtype.size()) as u64;
                array.shape[0] = MAX_MATRICES.min(batch - first);
                array
            });
            self.multiply_piece(kernel, &piece, bias, call)
        })
    }

    fn multiply_piece(
        &mut self,
        kernel: MatMul,
        arrays: &[Array; 4],
        bias: Option<Array>,
        call: &CudaCall<'_>,
    ) -> Result<()> {
        let [a, _, addend, output] = arrays;
        if a.count() == 0 {
            if kernel.addend {
                epilogue::copy(*addend, output, call)?;
            } else if !kernel.accumulate {
                epilogue::fill_with_zeros(output, call)?;
            }
        } else if self.try_run(kernel, arrays, bias, call)? {
            return Ok(());
        } else if !self.try_run(MatMul { bias: false, relu: false, ..kernel }, arrays, None, call)? {
            return Err(Error::Driver(format!(
                "cuBLASLt has no algorithm for {:?}",
                problem(kernel, arrays, None, call)
            )));
        }
        let bias = bias.map(|bias| epilogue::spread(bias, output, 2));
        epilogue::add_then_relu(output, bias.as_slice(), kernel.relu, call)
    }

    /// False if cuBLASLt has no algorithm for it.
    fn try_run(
        &mut self,
        kernel: MatMul,
        arrays: &[Array; 4],
        bias: Option<Array>,
        call: &CudaCall<'_>,
    ) -> Result<bool> {
        let bias = bias.map(|bias| bias.address);
        let problem = problem(kernel, arrays, bias, call);
        let [a, b, addend, output] = arrays.each_ref().map(|array| array.address);
        let scales = [kernel.scale, (kernel.addend || kernel.accumulate).into()].map(f32::to_bits);
        let arguments = Arguments { a, b, addend, output, bias, workspace: call.workspace, scales };
        let ran = match self.plans.get(&problem) {
            Some(None) => Ok(false),
            Some(Some(plan)) => {
                // SAFETY: the problem describes these arrays, and the workspace is the call's.
                let enqueue = |stream: &Stream| unsafe { plan.run(&self.handle, arguments, stream) };
                let [left, right, _, product] = arrays;
                let is_short = graphs::is_short(2 * product.count() * left.shape[2], [left, right, product]);
                if is_short { self.graphs.run((problem, arguments), enqueue) } else { enqueue(&self.stream) }
                    .map(|()| true)
            }
            // SAFETY: as above.
            None => unsafe { Plan::run_first(&problem, &self.handle, arguments, &self.stream) }.map(|plan| {
                if self.plans.len() == MAX_PLANS.get() {
                    self.graphs.clear();
                }
                let ran = plan.is_some();
                self.plans.put(problem, plan);
                ran
            }),
        };
        ran.map_err(|cause| Error::Driver(format!("{cause}, for {problem:?}")))
    }
}

/// A right factor in the left one's dtype. If it must be rounded, that is at the end of the workspace.
fn rounded(factor: Array, dtype: DType, call: &CudaCall<'_>) -> Result<Array> {
    if factor.dtype == dtype {
        return Ok(factor);
    }
    assert!(dtype.size() == 2 && factor.layout().span() <= MAX_UNROUNDED, "{factor:?} cannot be rounded to {dtype}");
    let mut rounded = factor;
    (rounded.address, rounded.dtype) = (call.workspace + BEFORE_ROUNDED as u64, dtype);
    epilogue::copy(factor, &rounded, call).map(|()| rounded)
}

fn problem(kernel: MatMul, arrays: &[Array; 4], bias: Option<u64>, call: &CudaCall<'_>) -> Problem {
    let is_rounded = arrays[1].address == call.workspace + BEFORE_ROUNDED as u64;
    let workspace_bytes = if is_rounded { BEFORE_ROUNDED } else { MATMUL_WORKSPACE };
    let [a, b, addend, output] = arrays.each_ref().map(|array| {
        let ([_, height, width], dtype) = (array.dims(), array.dtype);
        let transposed = !array.is_contiguous();
        let (rows, columns) = if transposed { (height, width) } else { (width, height) };
        let alignment = alignment([array.address, (rows * dtype.size()) as u64], ALIGNMENT);
        Matrices { dtype, rows, columns, transposed, alignment }
    });
    let output = Matrices { alignment: output.alignment.min(addend.alignment), ..output };
    let (MatMul { relu, tf32, .. }, bias_alignment) = (kernel, bias.map(|bias| alignment([bias], ALIGNMENT)));
    Problem { batch: arrays[3].shape[0], a, b, output, bias_alignment, relu, tf32, workspace_bytes }
}
