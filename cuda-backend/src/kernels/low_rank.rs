//! Our own 16-bit products whose result has a side of at most 16. cuBLASLt's take the card about as long, but need a cast
//! before them or a reduction after, and cost the host several times as much.

use bytemuck::{Pod, Zeroable, bytes_of};
use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{MATMUL_WORKSPACE, MatMul, has_low_rank},
};

use super::{
    check,
    factors::{self, Matrix, SLICE, Small},
};
use crate::card::FIRST_BF16_ARCH;

static SOURCE: CudaSource = source!("warpgroup.cuh", "factors.cuh", "splits.cuh", "low_rank.cu");

/// The rows of a projecting block, and the columns of a contracting one.
const SIDE: usize = 64;
/// Few rows make few blocks, which must not be left alone with a longer sum than this.
const MAX_DEPTH_OF_FEW_ROWS: usize = 2048;
/// `PROJECTING_WARPS` and `CONTRACTING_WARPS` of the kernels.
const PROJECTING_WARPS: usize = 8;
const CONTRACTING_WARPS: usize = 16;
/// One for each multiprocessor of an H100. It is fixed, so that a sum adds in the same order on every card.
const CONTRACTING_BLOCKS: usize = 132;
const ROWS_WORTH_A_SPLIT: usize = 512;
const BLOCK_SUMS_BYTES: usize = SLICE * SIDE * size_of::<f32>();
const _: () = assert!(CONTRACTING_BLOCKS * BLOCK_SUMS_BYTES <= MATMUL_WORKSPACE);

/// The kernels' `Outcome`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Outcome {
    target: [u64; 2],
    addend: [u64; 2],
    scale: f32,
    padding: u32,
}

/// Gives `None`, and enqueues nothing, for a product that it leaves to others.
pub(crate) fn multiply(kernel: &MatMul, call: &CudaCall, arch: u32) -> Option<Result<()>> {
    let (inputs, [target]) = (kernel.name_inputs(call.inputs), check::exactly(call.outputs));
    let ([a, b], [batch, m, n]) = (inputs.factors, check::floats(target));
    if arch < FIRST_BF16_ARCH || kernel.bias || kernel.relu || kernel.adapter.is_some() || m.min(n) > SLICE {
        return None;
    }
    assert!(a.shape == [batch, m, b.shape[1]] && b.shape == [batch, a.shape[2], n], "{a:?} by {b:?} to {target:?}");
    let addend = factors::addend(kernel, &inputs, target);
    let [target, addend] = [Some(target), addend].map(|array| array.map_or([0; 2], |it| [it.address, it.dtype.code()]));
    let outcome = Outcome { target, addend, scale: kernel.scale, padding: 0 };
    project(a, b, outcome, call).or_else(|| contract(a, b, outcome, call))
}

/// An activation, times a weight that narrows it.
fn project(a: &Array, b: &Array, outcome: Outcome, call: &CudaCall) -> Option<Result<()>> {
    let (x, small) = (Matrix::of(a, a.dtype)?, Small::of(b, a.dtype)?);
    let ([rows, depth], rank) = (x.shape(), small.width as usize);
    if rank > SLICE || depth > MAX_DEPTH_OF_FEW_ROWS.max(2 * rows) {
        return None;
    }
    let grid = CudaGrid::new([rows.div_ceil(SIDE), 1, 1], 32 * PROJECTING_WARPS);
    let name = if a.dtype == DType::BF16 { "project_bf16" } else { "project_f16" };
    let arguments = [bytes_of(&x), bytes_of(&small), bytes_of(&outcome)].map(CudaArg::Struct);
    // SAFETY: the structs describe arrays whose shapes agree, and the kernel keeps within those.
    Some(unsafe { call.launch(&SOURCE, name, grid, &arguments) })
}

/// A sum over the rows of two activations, one of them narrow: the gradient of a low-rank weight.
fn contract(a: &Array, b: &Array, outcome: Outcome, call: &CudaCall) -> Option<Result<()>> {
    let (left, right) = (Matrix::of_transpose(a, a.dtype)?, Matrix::of(b, a.dtype)?);
    let transposes = right.width < left.width;
    let (low, x) = if transposes { (right, left) } else { (left, right) };
    let ([rows, rank], [_, width]) = (low.shape(), x.shape());
    if !has_low_rank(rank, width) {
        return None;
    }
    let blocks = width.div_ceil(SIDE);
    let splits = (CONTRACTING_BLOCKS / blocks).min(rows / ROWS_WORTH_A_SPLIT).max(1);
    let grid =
        CudaGrid::new([blocks, splits, 1], 32 * CONTRACTING_WARPS).shared_bytes(CONTRACTING_WARPS * BLOCK_SUMS_BYTES);
    let name = if a.dtype == DType::BF16 { "contract_bf16" } else { "contract_f16" };
    let [low, x, outcome] = [bytes_of(&low), bytes_of(&x), bytes_of(&outcome)].map(CudaArg::Struct);
    // SAFETY: as in `project`. If there are splits, the workspace has room for each block's sums, and there are fewer
    // blocks than the kernel has counters.
    Some(unsafe { call.launch(&SOURCE, name, grid, &[low, x, outcome, transposes.into(), call.workspace.into()]) })
}
