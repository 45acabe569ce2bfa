//! Our own 16-bit product with an adapter, for Hopper. It spares cuBLASLt's two products a pass over their result.

use std::mem::MaybeUninit;

use bytemuck::{Pod, Zeroable, bytes_of};
use cudarc::driver::sys;
use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{MAX_LOW_RANK, MatMul},
};

use super::{
    check,
    factors::{self, Matrix, SLICE, Small},
};
use crate::{card::has_wgmma, stream::During};

static SOURCE: CudaSource = source!("warpgroup.cuh", "copy_engine.cuh", "factors.cuh", "adapted.cu");

/// `ROWS`, `COLUMNS`, `STAGES` and `CLUSTER` of the kernel, and the depth of a stage.
const ROWS: usize = 128;
const COLUMNS: usize = 192;
const STAGES: usize = 4;
const CLUSTER: usize = 2;
const DEPTH: usize = 64;
const THREADS: usize = 384;
/// The kernel's `Shared` up to its slices, and each of those.
const RING_BYTES: usize = STAGES * (ROWS + COLUMNS) * DEPTH * 2 + 128;
const SLICE_BYTES: usize = 2 * SLICE * COLUMNS * 2;
/// In a deeper product the pass counts for less than cuBLASLt's better tiles.
const MAX_DEPTH: usize = 2048;
/// The kernel divides its sums by the adapter's scale for a while, which must leave them in the range of `f32`.
const MAX_SCALE: f32 = 1024.0;

/// The kernel's `Terms`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Terms {
    target: Matrix,
    addend: Matrix,
    low: Matrix,
    small: Small,
    bias: u64,
    scale: f32,
    steps: i32,
}

/// Gives `None`, and enqueues nothing, for a product that it leaves to others.
pub(crate) fn multiply(kernel: &MatMul, call: &CudaCall, arch: u32) -> Option<Result<()>> {
    let (inputs, [output]) = (kernel.name_inputs(call.inputs), check::exactly(call.outputs));
    let ((scale, [low, small]), [a, b], dtype) = (inputs.adapter?, inputs.factors, output.dtype);
    let is_plain = kernel.scale == 1.0 && !kernel.relu && (MAX_SCALE.recip()..=MAX_SCALE).contains(&scale.abs());
    let is_bias_aligned = inputs.bias.is_none_or(|bias| bias.address.is_multiple_of(4));
    if !has_wgmma(arch) || !is_plain || !is_bias_aligned || a.shape[2] > MAX_DEPTH || low.shape[2] > MAX_LOW_RANK {
        return None;
    }
    let ([_, rows, depth], [_, _, width], rank) = (a.dims(), b.dims(), low.shape[2]);
    let shapes = [[depth, width], [rows, rank], [rank, width], [rows, width]];
    for (array, [height, width]) in [b, low, small, output].into_iter().zip(shapes) {
        assert!(array.shape == [1, height, width], "{array:?} does not fit {a:?} by {b:?}");
    }
    inputs.bias.inspect(|bias| check::row_major(bias, dtype, &[width]));
    let addend = factors::addend(kernel, &inputs, output);

    let terms = Terms {
        target: Matrix::of(output, dtype)?,
        addend: addend.map_or(Some(Matrix::zeroed()), |addend| Matrix::of(addend, dtype))?,
        low: Matrix::of(low, dtype)?,
        small: Small::of(small, dtype)?,
        bias: inputs.bias.map_or(0, |bias| bias.address),
        scale,
        steps: depth.div_ceil(DEPTH) as i32,
    };
    let (b, box_rows, [bf16, f16]) = match Matrix::of_transpose(b, dtype) {
        Some(b) => (b, COLUMNS / CLUSTER, ["adapted_bf16", "adapted_f16"]),
        None => (Matrix::of(b, dtype)?, DEPTH / CLUSTER, ["adapted_transposed_bf16", "adapted_transposed_f16"]),
    };
    let a = Matrix::of(a, dtype)?;
    let clusters = (rows.div_ceil(CLUSTER * ROWS) * width.div_ceil(COLUMNS)).min(call.multiprocessors() / CLUSTER);
    let grid = CudaGrid::new([CLUSTER * clusters.max(1), 1, 1], THREADS)
        .shared_bytes(RING_BYTES + rank.div_ceil(SLICE) * SLICE_BYTES);
    let launch = || {
        let maps = [tensor_map(a, ROWS)?, tensor_map(b, box_rows)?];
        let arguments = [bytes_of(&maps[0].opaque), bytes_of(&maps[1].opaque), bytes_of(&terms)].map(CudaArg::Struct);
        // SAFETY: the maps and the terms describe arrays whose shapes agree, and the kernel keeps within those. Its shared
        // memory has a slice for each 16 of the rank.
        unsafe { call.launch(&SOURCE, if dtype == DType::BF16 { bf16 } else { f16 }, grid, &arguments) }
    };
    Some(launch())
}

/// Describes a matrix to the copy engine, in swizzled boxes of so many rows of 128 bytes.
fn tensor_map(matrix: Matrix, box_rows: usize) -> Result<sys::CUtensorMap> {
    let ([rows, width], mut map) = (matrix.shape().map(|side| side as u64), MaybeUninit::zeroed());
    // SAFETY: each list is as long as two axes need, the map has its type's alignment, and any bits are a valid one.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            map.as_mut_ptr(),
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            matrix.address as _,
            [width, rows].as_ptr(),
            [2 * width].as_ptr(),
            [DEPTH as u32, box_rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        .during("cuTensorMapEncodeTiled")
        .map(|()| map.assume_init())
    }
}
