//! Attention of any size and float type, without tensor cores.

use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result, kernels::Attention};

use super::{
    attention_job::{Job, view},
    tiling::BLOCK_THREADS,
    words,
};

static SOURCE: CudaSource = source!("scoring.cuh", "attention.cu");

const TILE: usize = 64;

/// The function that a `FLOAT_KERNEL` of this name has for this dtype.
macro_rules! of_dtype {
    ($name:literal, $dtype:expr) => {
        match $dtype {
            DType::BF16 => concat!($name, "_bf16"),
            DType::F16 => concat!($name, "_f16"),
            _ => concat!($name, "_f32"),
        }
    };
}

/// Blocks loop over any further tasks.
fn grid(tasks: usize) -> CudaGrid {
    CudaGrid::new([tasks.min(1 << 24), 1, 1], BLOCK_THREADS)
}

/// For rows of an output, and so many columns.
fn tiles_of(output: &Array, columns: usize) -> CudaGrid {
    let [batch, heads, rows, _] = output.dims();
    grid(batch * heads * rows.div_ceil(TILE) * columns.div_ceil(TILE))
}

fn launch(function: &'static str, grid: CudaGrid, job: &Job, own: &[CudaArg], call: &CudaCall) -> Result<()> {
    let sizes = job.size_words();
    // SAFETY: a job's arrays have these sizes, the kernels clamp the key lengths, and backward's workspace has an `f32`
    // for each row.
    unsafe { call.launch(&SOURCE, function, grid, &[&[words(&sizes), job.sizes.scale.into()], own].concat()) }
}

pub(super) fn attention(job: &Job, call: &CudaCall) -> Result<()> {
    let Attention { dtype, head_size, value_size, .. } = job.sizes;
    let Some(gradients) = &job.gradients else {
        let [q, k, v, y] = [&job.q, &job.k, &job.v, &job.y].map(view);
        let arguments = [words(&q), words(&k), words(&v), words(&y), job.lse.address.into()];
        return launch(of_dtype!("forward", dtype), tiles_of(&job.y, value_size.max(1)), job, &arguments, call);
    };
    write_deltas(job, &gradients.dy, call)?;
    let (saved, [dq, dk, dv]) =
        (job.saved_words(&gradients.dy, call), [&gradients.dq, &gradients.dk, &gradients.dv].map(view));
    let [of_queries, of_keys] = [tiles_of(&job.q, head_size), tiles_of(&job.k, head_size.max(value_size))];
    launch(of_dtype!("query_gradient", dtype), of_queries, job, &[words(&saved), words(&dq)], call)?;
    launch(of_dtype!("key_gradients", dtype), of_keys, job, &[words(&saved), words(&dk), words(&dv)], call)
}

pub(super) fn bias_grad(job: &Job, call: &CudaCall) -> Result<()> {
    let (dbias, dy) = job.bias_gradient_and_dy(call);
    write_deltas(job, dy, call)?;
    let (saved, shape) = (job.saved_words(dy, call), dbias.dims::<4>().map(|size| size as u64));
    let arguments = [words(&saved), dbias.into(), words(&shape)];
    launch(of_dtype!("bias_gradient", job.sizes.dtype), tiles_of(dbias, dbias.shape[3]), job, &arguments, call)
}

/// Leaves each row's `Σ y · dy` in the workspace.
pub(super) fn write_deltas(job: &Job, dy: &Array, call: &CudaCall) -> Result<()> {
    let ([y, dy], rows) = ([&job.y, dy].map(view), job.lse.shape[..3].iter().product());
    let warps = grid(usize::div_ceil(rows, BLOCK_THREADS / 32));
    launch(of_dtype!("deltas", job.sizes.dtype), warps, job, &[words(&y), words(&dy), call.workspace.into()], call)
}
