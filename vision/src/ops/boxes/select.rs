//! Picking from long lists: the best scores, or a random sample. Both take the largest of unique keys, so every device
//! picks the same, and ties go to the lower index. The output is indices, padded with -1.

use std::cmp::Reverse;

use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource,
    DType::{F32, I32},
    HostInput, HostOutput, Kernel, Result,
    kernels::random_bits,
};
use rayon::prelude::*;

use super::{
    MAX_KEPT,
    launch::{HEAD_CHANNELS, RATIOS, head_pixels, list, pointer},
    overlap::BACKGROUND,
};

static SOURCE: CudaSource = CudaSource::new("select.cu", include_str!("select.cu"));

/// The longest list to pick from: on a GPU, a key has 28 bits for the index.
pub const LONGEST_LIST: usize = (1 << 28) - 1;
/// The room in the kernel's `Heads`.
const LEVELS_AT_ONCE: usize = 8;

fn block_a_list(lists: usize, length: usize, wanted: usize) -> CudaGrid {
    assert!(length <= LONGEST_LIST && wanted <= MAX_KEPT, "cannot pick {wanted} of {length}");
    CudaGrid::new([lists, 1, 1], 1024)
}

/// Fills `indices` from the highest rank down, and returns how many are not padding. `None` is never picked.
fn select_largest(ranks: impl Iterator<Item = Option<u32>>, indices: &mut [i32]) -> usize {
    let mut keys: Vec<_> = ranks.zip(0..).filter_map(|(rank, index)| Some((Reverse(rank?), index))).collect();
    if keys.len() > indices.len() {
        keys.select_nth_unstable(indices.len());
        keys.truncate(indices.len());
    }
    keys.sort_unstable();
    indices.fill(-1);
    indices.iter_mut().zip(&keys).for_each(|(slot, key)| *slot = key.1);
    keys.len()
}

/// Bits that order as the scores do, with both zeros alike. -inf and NaN are absent.
fn rank(&score: &f32) -> Option<u32> {
    let bits = score.to_bits();
    (score > f32::NEG_INFINITY).then_some(if score < 0.0 { !bits } else { bits | 1 << 31 })
}

/// Scores → indices `[.., keep]`. The scores' first axes are those of the indices, and the rest form one list.
pub struct TopScores;

impl TopScores {
    /// The number of lists, their length, and how many of each to keep.
    fn sizes(scores: &[usize], indices: &[usize]) -> [usize; 3] {
        let (&keep, lists) = indices.split_last().expect("indices have an axis");
        let length = scores.strip_prefix(lists).expect("one list of scores for each list of indices");
        [lists.iter().product(), length.iter().product(), keep]
    }
}

impl Kernel for TopScores {
    fn name(&self) -> &'static str {
        "picking the best scores"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [_, length, keep] = Self::sizes(&inputs[0].shape, &outputs[0].shape);
        let scores = inputs[0].slice::<f32>();
        outputs[0].slice().par_chunks_mut(keep).enumerate().for_each(|(index, indices)| {
            select_largest(list(scores, index, length).iter().map(rank), indices);
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let (scores, indices) = (&call.inputs[0], &call.outputs[0]);
        let [lists, length, keep] = Self::sizes(&scores.shape, &indices.shape);
        let arguments =
            [pointer(scores, F32, &scores.shape), pointer(indices, I32, &indices.shape), length.into(), keep.into()];
        // SAFETY: the arguments match, and each block stays within its own list of both dense arrays.
        unsafe { call.launch(&SOURCE, "top_scores", block_a_list(lists, length, keep), &arguments) }
    }
}

/// The RPN head's map of each level → the anchors with the best objectness, `[N, levels, keep]`, within their level.
pub struct TopAnchors;

impl Kernel for TopAnchors {
    fn name(&self) -> &'static str {
        "picking the best anchors"
    }

    fn cpu(&self, heads: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [images, levels, keep] = outputs[0].dims();
        let heads: Vec<_> = heads.iter().map(|head| (head.to_f32(), head_pixels(head, images))).collect();
        outputs[0].slice().par_chunks_mut(keep).enumerate().for_each(|(group, indices)| {
            let (head, pixels) = &heads[group % levels];
            let pixels = list(head, group / levels, pixels * HEAD_CHANNELS).chunks(HEAD_CHANNELS);
            select_largest(pixels.flat_map(|pixel| &pixel[..RATIOS]).map(rank), indices);
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, _, keep], levels) = (call.outputs[0].dims(), call.inputs.len());
        let indices = pointer(&call.outputs[0], I32, &[images, levels, keep]);
        let mut first_level = 0_usize;
        for heads in call.inputs.chunk_by(|a, b| a.dtype == b.dtype).flat_map(|heads| heads.chunks(LEVELS_AT_ONCE)) {
            let mut maps = [[0; LEVELS_AT_ONCE]; 2];
            for (level, head) in heads.iter().enumerate() {
                (maps[0][level], maps[1][level]) = (head.address, head_pixels(head, images) as u64);
            }
            let mut grid = block_a_list(images, maps[1].into_iter().fold(0, u64::max) as usize * RATIOS, keep);
            grid.blocks[1] = heads.len();
            let (maps, dtype) = (CudaArg::Struct(bytemuck::bytes_of(&maps)), (heads[0].dtype.code() as i32).into());
            let arguments = [maps, dtype, indices, first_level.into(), levels.into(), keep.into()];
            // SAFETY: the arguments match, and each block reads one image of one map and writes one list.
            unsafe { call.launch(&SOURCE, "top_anchors", grid, &arguments)? };
            first_level += heads.len();
        }
        Ok(())
    }
}

/// Where random samples come from. An image's depend only on the seed and on its place in the batch.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// The batch's.
    pub seed: u64,
    /// The place of the first of these images.
    pub first: usize,
    /// From one image's place to the next.
    pub step: usize,
}

impl Draw {
    /// For a whole batch.
    pub fn new(seed: u64) -> Self {
        Self { seed, first: 0, step: 1 }
    }

    fn rank(self, image: usize, index: u64) -> u32 {
        (random_bits(self.seed, ((self.first + image * self.step) as u64) << 32 | index) >> 32) as u32
    }
}

/// Matches `[N, L]` → indices `[N, samples]`: at most `max_positive` positives, then background to fill up.
pub struct Sample {
    pub max_positive: usize,
    /// Without one, it takes the first of each kind.
    pub draw: Option<Draw>,
}

impl Kernel for Sample {
    fn name(&self) -> &'static str {
        "sampling boxes"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, length], [_, samples]) = (inputs[0].dims(), outputs[0].dims());
        let matches = inputs[0].slice::<i32>();
        outputs[0].slice().par_chunks_mut(samples).enumerate().for_each(|(image, indices)| {
            let draw = |index: u64| self.draw.map_or(0, |draw| draw.rank(image, index));
            let ranks = |wanted: fn(i32) -> bool| {
                let matches = list(matches, image, length).iter().zip(0..);
                matches.map(move |(&object, index)| wanted(object).then(|| draw(index)))
            };
            let count = select_largest(ranks(|object| object >= 0), &mut indices[..self.max_positive.min(samples)]);
            select_largest(ranks(|object| object == BACKGROUND), &mut indices[count..]);
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, length], [_, samples]) = (call.inputs[0].dims(), call.outputs[0].dims());
        let Draw { seed, first, step } = self.draw.unwrap_or(Draw::new(0));
        let arguments = [
            pointer(&call.inputs[0], I32, &[images, length]),
            pointer(&call.outputs[0], I32, &[images, samples]),
            length.into(),
            samples.into(),
            self.max_positive.min(samples).into(),
            self.draw.is_some().into(),
            seed.into(),
            first.into(),
            step.into(),
        ];
        // SAFETY: the arguments match, and each block stays within its own image of both arrays.
        unsafe { call.launch(&SOURCE, "sample", block_a_list(images, length, samples), &arguments) }
    }
}
