//! Attention of any size and float type, without tensor cores.

use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result, kernels::Attention};

use super::{
    attention_job::{Job, view},
    tiling::BLOCK_THREADS,
    words,
};

static SOURCE: CudaSource = source!("attention.cu");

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

fn tiles_of(output: &Array) -> CudaGrid {
    let [batch, heads, rows, size] = output.dims();
    grid(batch * heads * rows.div_ceil(TILE) * size.div_ceil(TILE))
}

pub(crate) fn attention(job: &Job, call: &CudaCall) -> Result<()> {
    let (Attention { dtype, scale, .. }, sizes) = (job.sizes, job.size_words());
    let (sizes, scale, [q, k, v, y]) = (words(&sizes), scale.into(), [&job.q, &job.k, &job.v, &job.y].map(view));
    // SAFETY: a job's arrays have these sizes, the kernels clamp the key lengths, and backward's workspace has an `f32`
    // for each row.
    let launch = |function, grid, arguments: &[CudaArg]| unsafe { call.launch(&SOURCE, function, grid, arguments) };

    let Some(gradients) = &job.gradients else {
        let arguments = [sizes, scale, words(&q), words(&k), words(&v), words(&y), job.lse.address.into()];
        return launch(of_dtype!("forward", dtype), tiles_of(&job.y), &arguments);
    };
    let [dy, dq, dk, dv] = [&gradients.dy, &gradients.dq, &gradients.dk, &gradients.dv].map(view);
    let warps = grid(job.lse.count().div_ceil(BLOCK_THREADS / 32));
    launch(of_dtype!("deltas", dtype), warps, &[sizes, words(&y), words(&dy), call.workspace.into()])?;
    let saved = [[q, k, v, dy].as_flattened(), &[job.lse.address, call.workspace]].concat();
    let saved = words(&saved);
    launch(of_dtype!("query_gradient", dtype), tiles_of(&gradients.dq), &[sizes, scale, saved, words(&dq)])?;
    launch(of_dtype!("key_gradients", dtype), tiles_of(&gradients.dk), &[sizes, scale, saved, words(&dk), words(&dv)])
}
