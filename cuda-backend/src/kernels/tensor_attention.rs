//! 16-bit attention on the tensor cores, with every option.

use std::{collections::HashMap, sync::LazyLock};

use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result, kernels::Attention};
use parking_lot::Mutex;

use super::{
    attention,
    attention_job::{Job, view},
    words,
};
use crate::card::{FIRST_BF16_ARCH, has_wgmma};

/// There are few forms, and the launcher keeps a source's address.
static SOURCES: LazyLock<Mutex<HashMap<Form, &'static CudaSource>>> = LazyLock::new(Mutex::default);

const FORWARD: &str = "attend_any";
const BACKWARD: [&str; 2] = ["query_gradient_any", "key_gradients_any"];

/// The rows and the columns of a tile.
const SIDE: usize = 64;
const MAX_HEAD_SIZE: usize = 2 * SIDE;
const TILE_BYTES: usize = 2 * SIDE * SIDE;
/// The kernels' `Notes`.
const NOTES_BYTES: usize = 4 * SIDE * size_of::<f32>();
/// What every card from Ampere on gives a block. Hopper gives more than any form takes.
const MAX_SHARED_BYTES: usize = 99 << 10;
const WARPGROUP_THREADS: usize = 128;
/// The limit of a grid's y and z.
const MAX_BLOCKS: usize = 65535;
/// Causal blocks differ in length. Among this many heads the longest start first, so that the card is not left waiting
/// for one. With more, the blocks of a head would run too far apart to share what they read in the cache.
const CAUSAL_BAND: usize = 64;

pub(crate) fn suits(job: &Job, arch: u32) -> bool {
    let Attention { batch, heads, queries, keys, head_size, value_size, dtype, scale, .. } = job.sizes;
    let has_short_steps = |extra: &Array| extra.strides[2..4].iter().all(|&stride| stride <= i32::MAX as usize);
    arch >= FIRST_BF16_ARCH
        && dtype != DType::F32
        && [head_size, value_size].iter().all(|size| (8..=MAX_HEAD_SIZE).contains(size) && size.is_multiple_of(8))
        && scale > 0.0
        && batch * heads > 0
        && [queries, keys].iter().all(|length| (1..=MAX_BLOCKS * SIDE).contains(length))
        && job.has_plain_rows()
        && job.extras.mask.iter().chain(&job.extras.bias).all(has_short_steps)
}

/// Where these kernels were timed ahead of cuDNN's.
pub(crate) fn beats_cudnn(job: &Job, arch: u32) -> bool {
    has_wgmma(arch) && [job.sizes.head_size, job.sizes.value_size] == [SIDE; 2] && suits(job, arch)
}

pub(super) fn followers(function: &str) -> &'static [&'static str] {
    if function == FORWARD { &BACKWARD } else { &[] }
}

/// What a kernel is compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    dtype: DType,
    key_size: usize,
    value_size: usize,
    has_wgmma: bool,
    is_general: bool,
    has_segments: bool,
    has_mask: bool,
    has_dropout: bool,
    bias: Option<DType>,
    /// Whether the bias streams through shared memory, as the keys do. Any other is read an element at a time.
    bias_is_tiled: bool,
}

impl Form {
    fn of(job: &Job, arch: u32) -> Self {
        let Attention { dtype, queries, keys, head_size, value_size, extras, dropout, .. } = job.sizes;
        let has_whole_chunks = |bias: Array| {
            let aligns = |axis: usize| bias.shape[axis] == 1 || bias.strides[axis].is_multiple_of(8);
            let reach = queries.saturating_mul(bias.strides[2].max(keys));
            let has_rows = bias.shape[3] == keys && bias.strides[3] == 1 && keys.is_multiple_of(8);
            has_rows && (0..3).all(aligns) && bias.address.is_multiple_of(16) && reach <= i32::MAX as usize
        };
        let form = Self {
            dtype,
            key_size: head_size,
            value_size,
            has_wgmma: has_wgmma(arch),
            is_general: !job.sizes.is_plain(),
            has_segments: extras.segments.is_some(),
            has_mask: extras.mask.is_some(),
            has_dropout: dropout.is_some(),
            bias: job.extras.bias.map(|bias| bias.dtype),
            bias_is_tiled: job.extras.bias.is_some_and(|bias| bias.dtype == dtype && has_whole_chunks(bias)),
        };
        let fits = form.has_wgmma || form.backward_bytes() <= MAX_SHARED_BYTES;
        Self { bias_is_tiled: form.bias_is_tiled && fits, ..form }
    }

    /// Those of a row of keys, and of one of values.
    fn tiles(self) -> [usize; 2] {
        [self.key_size, self.value_size].map(|size| size.div_ceil(SIDE))
    }

    fn pair_bytes(self) -> usize {
        self.tiles().iter().sum::<usize>() * TILE_BYTES
    }

    fn bias_bytes(self) -> usize {
        usize::from(self.bias_is_tiled) * TILE_BYTES
    }

    /// The steps whose tiles are in flight. A third is worth less than another block beside this one.
    fn stages(self) -> usize {
        if self.has_wgmma && self.tiles() == [1, 1] && !self.bias_is_tiled { 3 } else { 2 }
    }

    fn forward_bytes(self) -> usize {
        self.tiles()[0].max(self.tiles()[1]) * TILE_BYTES + self.stages() * self.pair_bytes() + self.bias_bytes()
    }

    fn backward_bytes(self) -> usize {
        self.pair_bytes() + self.stages() * (self.pair_bytes() + NOTES_BYTES) + self.bias_bytes()
    }

    fn source(self) -> &'static CudaSource {
        SOURCES.lock().entry(self).or_insert_with(|| {
            let reads_elements = self.has_mask || self.has_segments || (self.bias.is_some() && !self.bias_is_tiled);
            let constants = [
                ("DTYPE", self.dtype.code() as usize),
                ("KEY_SIZE", self.key_size),
                ("VALUE_SIZE", self.value_size),
                ("STAGES", self.stages()),
                // As many on a multiprocessor as its registers allow.
                ("BLOCKS", if self.tiles() == [1, 1] && !reads_elements { 3 } else { 2 }),
                ("IS_GENERAL", self.is_general.into()),
                ("HAS_SEGMENTS", self.has_segments.into()),
                ("HAS_MASK", self.has_mask.into()),
                ("HAS_DROPOUT", self.has_dropout.into()),
                ("HAS_BIAS", self.bias.is_some().into()),
                ("BIAS_DTYPE", self.bias.map_or(0, DType::code) as usize),
                ("BIAS_IS_TILED", self.bias_is_tiled.into()),
            ];
            let code = [
                include_str!("../../kernels/common.cuh"),
                if self.has_wgmma { "" } else { "#define NO_WGMMA\n" },
                "#define HAS_FORM\n",
                &constants.map(|(name, value)| format!("enum {{ {name} = {value} }};\n")).concat(),
                include_str!("../../kernels/scoring.cuh"),
                include_str!("../../kernels/warpgroup.cuh"),
                "#line 1\n",
                include_str!("../../kernels/tensor_attention.cu"),
            ];
            Box::leak(Box::new(CudaSource::new("tensor_attention.cu", code.concat().leak())))
        })
    }

    fn launch(self, function: &'static str, grid: CudaGrid, job: &Job, own: &[CudaArg], call: &CudaCall) -> Result<()> {
        let sizes = job.size_words();
        let arguments = [&[words(&sizes), job.sizes.scale.into()], own].concat();
        // SAFETY: a job's arrays have these sizes and plain rows, and a tiled bias has whole chunks. The kernels clamp
        // the key lengths, and backward's workspace has room for the notes of each tile of queries.
        unsafe { call.launch(self.source(), function, grid, &arguments) }
    }
}

/// The kernels' `Task`s, one for each tile of `output`.
fn tasks(output: &Array, job: &Job, shared_bytes: usize) -> CudaGrid {
    let [batch, heads, rows, _] = output.dims();
    let bands = (batch * heads).div_ceil(if job.sizes.is_causal() { CAUSAL_BAND } else { 1 }).min(MAX_BLOCKS);
    CudaGrid::new([(batch * heads).div_ceil(bands), rows.div_ceil(SIDE), bands], WARPGROUP_THREADS)
        .shared_bytes(shared_bytes)
}

/// On the tensor cores if the job [`suits`] them, and else in `f32`.
pub(crate) fn run(job: &Job, call: &CudaCall, arch: u32) -> Result<()> {
    if !suits(job, arch) {
        return attention::attention(job, call);
    }
    let (form, [q, k, v, y]) = (Form::of(job, arch), [&job.q, &job.k, &job.v, &job.y].map(view));
    let Some(gradients) = &job.gradients else {
        let arguments = [words(&q), words(&k), words(&v), words(&y), job.lse.address.into()];
        return form.launch(FORWARD, tasks(&job.y, job, form.forward_bytes()), job, &arguments, call);
    };
    let (saved, [dq, dk, dv]) =
        (job.saved_words(&gradients.dy, call), [&gradients.dq, &gradients.dk, &gradients.dv].map(view));
    let without_notes = form.backward_bytes() - form.stages() * NOTES_BYTES;
    let [of_queries, of_keys] = [tasks(&job.q, job, without_notes), tasks(&job.k, job, form.backward_bytes())];
    form.launch(BACKWARD[0], of_queries, job, &[words(&saved), words(&y), words(&dq)], call)?;
    form.launch(BACKWARD[1], of_keys, job, &[words(&saved), words(&dk), words(&dv)], call)
}

/// Likewise, unless the bias is broadcast over the queries or the keys.
pub(crate) fn bias_grad(job: &Job, call: &CudaCall, arch: u32) -> Result<()> {
    let (dbias, dy) = job.bias_gradient_and_dy(call);
    let shape @ [samples, heads, rows, columns] = dbias.dims();
    if !suits(job, arch) || [rows, columns] != [job.sizes.queries, job.sizes.keys] || samples * heads > MAX_BLOCKS {
        return attention::bias_grad(job, call);
    }
    attention::write_deltas(job, dy, call)?;
    let (form, saved, shape) = (Form::of(job, arch), job.saved_words(dy, call), shape.map(|size| size as u64));
    let grid = CudaGrid::new([columns.div_ceil(SIDE), rows.div_ceil(SIDE), samples * heads], WARPGROUP_THREADS)
        .shared_bytes(2 * form.pair_bytes() + form.bias_bytes());
    form.launch("bias_gradient_any", grid, job, &[words(&saved), dbias.into(), words(&shape)], call)
}
