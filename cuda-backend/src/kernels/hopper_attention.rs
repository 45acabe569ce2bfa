//! Attention on Hopper's tensor cores, for 16-bit heads of 64.

use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result, kernels::Attention};

use super::{
    attention_job::{Job, view},
    words,
};
use crate::{card::wants_hopper_kernels, libraries};

static SOURCE: CudaSource = source!("hopper_attention.cu" after concat!(include_str!("../../kernels/scoring.cuh"), include_str!("../../kernels/warpgroup.cuh")));

const ARCH: u32 = 90;
/// Earlier compilers know the instructions, but are untried with them.
const FIRST_NVRTC: [i32; 2] = [12, 3];
/// The rows of a tile, and the size of a head.
const SIDE: usize = 64;
const TILE_BYTES: usize = 2 * SIDE * SIDE;
/// The kernels' `Notes`.
const NOTES_BYTES: usize = 4 * SIDE * size_of::<f32>();
const WARPGROUP_THREADS: usize = 128;
/// The limit of a grid's y and z.
const MAX_BLOCKS: usize = 65535;
/// Causal blocks differ in length. Among this many heads the longest start first, so that the card is not left waiting
/// for one. With more, the blocks of a head would run too far apart to share what they read in the cache.
const CAUSAL_BAND: usize = 64;

pub(crate) fn suits(job: &Job, arch: u32) -> bool {
    let Attention { batch, heads, queries, keys, head_size, value_size, dtype, scale, .. } = job.sizes;
    arch == ARCH
        && wants_hopper_kernels()
        && dtype != DType::F32
        && [head_size, value_size] == [SIDE; 2]
        && scale > 0.0
        && batch * heads > 0
        && [queries, keys].iter().all(|length| (1..=MAX_BLOCKS * SIDE).contains(length))
        && job.has_plain_rows()
        && libraries::nvrtc().is_ok_and(|version| version >= FIRST_NVRTC)
}

/// How one of the kernels is built.
struct Blocks {
    /// In `bf16` and in `f16`, and then the general variants.
    functions: [&'static str; 4],
    /// The tiles that a block keeps in shared memory.
    own_tiles: usize,
    stage_bytes: usize,
}

const STAGES: usize = 3;
const FORWARD: Blocks = Blocks {
    functions: ["forward_bf16", "forward_f16", "forward_general_bf16", "forward_general_f16"],
    own_tiles: 1,
    stage_bytes: 2 * TILE_BYTES,
};
const QUERY_GRADIENT: Blocks = Blocks {
    functions: [
        "query_gradient_bf16",
        "query_gradient_f16",
        "query_gradient_general_bf16",
        "query_gradient_general_f16",
    ],
    own_tiles: 2,
    ..FORWARD
};
const KEY_GRADIENTS: Blocks = Blocks {
    functions: ["key_gradients_bf16", "key_gradients_f16", "key_gradients_general_bf16", "key_gradients_general_f16"],
    own_tiles: 2,
    stage_bytes: 2 * TILE_BYTES + NOTES_BYTES,
};

impl Blocks {
    /// The kernels' `Task`s, one for each tile of `output`.
    fn grid(&self, output: &Array, causal: bool) -> CudaGrid {
        let [batch, heads, rows, _] = output.dims();
        let bands = (batch * heads).div_ceil(if causal { CAUSAL_BAND } else { 1 }).min(MAX_BLOCKS);
        let blocks = [(batch * heads).div_ceil(bands), rows.div_ceil(SIDE), bands];
        let shared_bytes = self.own_tiles * TILE_BYTES + STAGES * self.stage_bytes;
        CudaGrid::new(blocks, WARPGROUP_THREADS).shared_bytes(shared_bytes)
    }
}

/// The job [`suits`] these kernels.
pub(crate) fn run(job: &Job, call: &CudaCall) -> Result<()> {
    let (Attention { dtype, scale, .. }, causal, sizes) = (job.sizes, job.sizes.is_causal(), job.size_words());
    let launch = |blocks: &Blocks, output: &Array, own: &[CudaArg]| {
        let function = blocks.functions[usize::from(dtype == DType::F16) + 2 * usize::from(!job.sizes.is_plain())];
        let arguments = [&[words(&sizes), scale.into()], own].concat();
        // SAFETY: a job's arrays have these sizes, and plain rows. The kernels clamp the key lengths, and backward's
        // workspace has room for the notes of each tile of queries.
        unsafe { call.launch(&SOURCE, function, blocks.grid(output, causal), &arguments) }
    };
    let [q, k, v, y] = [&job.q, &job.k, &job.v, &job.y].map(view);
    let Some(gradients) = &job.gradients else {
        return launch(&FORWARD, &job.y, &[words(&q), words(&k), words(&v), words(&y), job.lse.address.into()]);
    };
    let [dy, dq, dk, dv] = [&gradients.dy, &gradients.dq, &gradients.dk, &gradients.dv].map(view);
    let saved = [[q, k, v, dy].as_flattened(), &[job.lse.address, call.workspace]].concat();
    launch(&QUERY_GRADIENT, &gradients.dq, &[words(&saved), words(&y), words(&dq)])?;
    launch(&KEY_GRADIENTS, &gradients.dk, &[words(&saved), words(&dk), words(&dv)])
}
