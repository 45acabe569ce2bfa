//! `y = dropout(softmax(scale · q · kᵀ + bias)) · v`, without the score matrix.
//!
//! `q` is `[B, H, Q, D]` and `k` is `[B, G, K, D]`. `v` and `y` are like them, with `E` for `D`. Query head `h` reads head
//! `h / (H / G)` of the keys and values. The inputs `q`, `k` and `v` are views whose last axis has no gaps. `y` and all
//! their gradients lie in [`HEADS_INSIDE`] order. A row that sees no key is zero.
//!
//! `lse`, row-major `f32 [B, H, Q, 1]`, is the log of each row's softmax denominator. A huge bias would leave that no
//! digits, so with a bias it is `[B, H, Q, 2]`: the row's greatest score, and the rest.

use std::ops::Range;

use super::random_bits;
use crate::{DType, Kernel, Layout, Shape};

/// The order in memory of the axes of `[B, H, S, D]`.
pub const HEADS_INSIDE: [usize; 4] = [0, 2, 1, 3];

/// Room for what cuDNN needs at any size.
const FIXED_WORKSPACE: usize = 1 << 20;

/// The sizes and settings of one attention.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub dtype: DType,
    pub scale: f32,
    pub band: Band,
    pub extras: Extras<()>,
    pub dropout: Option<WeightDropout>,
}

/// Query `i` sees the keys from `i + first` to `i + last`. Both lie from `-Q` to `K`.
#[derive(Clone, Copy, Debug)]
pub struct Band {
    pub first: isize,
    pub last: isize,
}

/// The optional inputs, which come last and in this order.
#[derive(Clone, Copy, Debug)]
pub struct Extras<T> {
    /// `i32 [B]`. It hides each sample's keys from that position on.
    pub key_lengths: Option<T>,
    /// Row-major `i32 [B, K]`, with as many queries as keys. A query sees only the keys that have its own number.
    pub segments: Option<T>,
    /// `u8` that broadcasts to `[B, H, Q, K]` from four axes, with any strides. Zero hides a key.
    pub mask: Option<T>,
    /// Any float, shaped as a mask may be.
    pub bias: Option<T>,
}

/// Drops weights by a hash of their place, which is cheap enough to compute beside the tensor cores.
#[derive(Clone, Copy, Debug)]
pub struct WeightDropout {
    pub seed: u64,
    pub probability: f32,
}

/// `q`, `k`, `v`, then the extras → `y`, `lse`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionForward(pub Attention);

/// The inputs of [`AttentionBackward`] → the bias's gradient, row-major. With `S` along its first axis, sample `b`
/// adds to `b % S`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionBiasGrad(pub Attention);

/// `q`, `k`, `v`, `y`, `lse`, `dy`, then the extras → `dq`, `dk`, `dv`.
///
/// With keys and values as many and as wide as the queries, it may have one output of the [joined shape](Attention::joined_shape) instead.
#[derive(Clone, Copy, Debug)]
pub struct AttentionBackward(pub Attention);

impl<T> Default for Extras<T> {
    fn default() -> Self {
        Self { key_lengths: None, segments: None, mask: None, bias: None }
    }
}

impl<T> Extras<T> {
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Extras<U> {
        let [key_lengths, segments, mask, bias] =
            [self.key_lengths, self.segments, self.mask, self.bias].map(|extra| extra.map(&mut change));
        Extras { key_lengths, segments, mask, bias }
    }

    pub fn as_ref(&self) -> Extras<&T> {
        let Self { key_lengths, segments, mask, bias } = self;
        Extras {
            key_lengths: key_lengths.as_ref(),
            segments: segments.as_ref(),
            mask: mask.as_ref(),
            bias: bias.as_ref(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.key_lengths, &self.segments, &self.mask, &self.bias].into_iter().flatten()
    }
}

impl Extras<()> {
    /// Names a kernel's last inputs.
    pub fn of<U>(self, mut inputs: &[U]) -> Extras<&U> {
        assert_eq!(inputs.len(), self.iter().count(), "attention's extras");
        self.map(|()| inputs.split_off_first().expect("they were counted"))
    }
}

impl WeightDropout {
    /// A weight stays if its hash is at least this.
    pub fn threshold(self) -> u32 {
        (f64::from(self.probability) * 2_f64.powi(32)) as u32
    }

    /// The factor of those that stay.
    pub fn gain(self) -> f32 {
        if self.probability < 1.0 { (1.0 - self.probability).recip() } else { 0.0 }
    }

    /// The factor of each key's weight in this row of `[B, H, Q]`.
    pub fn factors(self, row: usize) -> impl Fn(usize) -> f32 {
        let (start, threshold, gain) = (random_bits(self.seed, row as u64) as u32, self.threshold(), self.gain());
        move |key| {
            // The multipliers are those of Wellons's `lowbias32`.
            let bits = start.wrapping_add((key as u32).wrapping_mul(0x9e37_79b9));
            let bits = (bits ^ bits >> 16).wrapping_mul(0x7feb_352d);
            if (bits ^ bits >> 15).wrapping_mul(0x846c_a68b) >= threshold { gain } else { 0.0 }
        }
    }
}

impl Attention {
    pub fn is_causal(&self) -> bool {
        self.band.last == 0
    }

    /// Whether it has nothing but a causal mask and key lengths, if those.
    pub fn is_plain(&self) -> bool {
        let Extras { segments, mask, bias, .. } = self.extras;
        let has_no_window = self.band.first + self.queries as isize <= 1
            && (self.is_causal() || self.band.last + 1 >= self.keys as isize);
        has_no_window && segments.or(mask).or(bias).is_none() && self.dropout.is_none()
    }

    /// Those of so many `keys` that lie in the band of any of `queries`.
    pub fn keys_in_band(&self, queries: Range<usize>, keys: usize) -> Range<usize> {
        let end = queries.end.saturating_add_signed(self.band.last).min(keys);
        queries.start.saturating_add_signed(self.band.first).min(end)..end
    }

    pub fn query_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.head_size]
    }

    pub fn key_shape(&self) -> [usize; 4] {
        [self.batch, self.key_heads, self.keys, self.head_size]
    }

    pub fn value_shape(&self) -> [usize; 4] {
        [self.batch, self.key_heads, self.keys, self.value_size]
    }

    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.value_size]
    }

    pub fn score_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.keys]
    }

    pub fn can_join(&self) -> bool {
        self.keys == self.queries && self.value_size == self.head_size
    }

    /// Of the heads of `q`, `k` and `v` side by side, as one projection makes them.
    pub fn joined_shape(&self) -> [usize; 4] {
        [self.batch, self.heads + 2 * self.key_heads, self.queries, self.head_size]
    }

    /// Where those three lie in a layout of that shape.
    pub fn parts_of(&self, joined: Layout) -> [Layout; 3] {
        let Self { heads, key_heads, .. } = *self;
        [(0, heads), (heads, key_heads), (heads + key_heads, key_heads)]
            .map(|(first, len)| joined.slice(1, first, len, 1))
    }

    pub fn lse_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, 1 + usize::from(self.extras.bias.is_some())]
    }

    /// Of products with the scores in the band, `D` and `E` wide. The extras lie on the device, so they are not counted.
    fn product_operations(&self, [of_keys, of_values]: [usize; 2]) -> u64 {
        // The pairs whose key lies at least `distance` past the query.
        let from = |distance: isize| {
            let triangle = |less: usize| (self.keys as i128 - distance as i128 - less as i128).max(0);
            let [all, later, earlier] =
                [0, self.queries, self.keys].map(|less| triangle(less) * (triangle(less) + 1) / 2);
            all - later - earlier
        };
        let scores = (from(self.band.first) - from(self.band.last + 1)).max(0) as u64;
        2 * scores * (self.batch * self.heads * (of_keys * self.head_size + of_values * self.value_size)) as u64
    }

    /// The rows of all heads of this length, in whole tiles.
    fn padded_rows(&self, length: usize) -> usize {
        self.batch * self.heads * length.next_multiple_of(128)
    }
}

impl Kernel for AttentionForward {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn workspace_bytes(&self) -> usize {
        if self.0.dtype == DType::F32 { 0 } else { FIXED_WORKSPACE + 8 * self.0.batch }
    }

    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        self.0.product_operations([1, 1])
    }
}

impl Kernel for AttentionBackward {
    fn name(&self) -> &'static str {
        "attention's gradient"
    }

    /// `Σ y · dy` for each row, among up to four numbers. cuDNN also gathers `dq` in `f32`, in two copies on cards before Hopper, and `dk` and
    /// `dv` for each head that shares them.
    fn workspace_bytes(&self) -> usize {
        let Attention { batch, heads, key_heads, queries, keys, head_size, dtype, .. } = self.0;
        if dtype == DType::F32 {
            return 4 * batch * heads * queries;
        } else if !self.0.is_plain() {
            return 16 * self.0.padded_rows(queries);
        }
        let shared = if key_heads == heads { 0 } else { 2 * self.0.padded_rows(keys) * head_size * dtype.size() };
        FIXED_WORKSPACE + 8 * batch + 4 * self.0.padded_rows(queries) * (2 * head_size + 1) + shared
    }

    /// It makes the scores again, and then the gradients of the weights, `q`, `k` and `v`.
    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        self.0.product_operations([3, 2])
    }
}

impl Kernel for AttentionBiasGrad {
    fn name(&self) -> &'static str {
        "an attention bias's gradient"
    }

    fn workspace_bytes(&self) -> usize {
        4 * self.0.batch * self.0.heads * self.0.queries
    }

    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        self.0.product_operations([1, 1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_count_the_scores_in_the_band() {
        for (queries, keys) in [(4, 7), (7, 4), (0, 3)] {
            let bounds = || -(queries as isize)..=keys as isize;
            for band in bounds().flat_map(|first| bounds().map(move |last| Band { first, last })) {
                let (batch, heads, key_heads, head_size, value_size) = (1, 1, 1, 1, 1);
                let (dtype, scale, extras, dropout) = (DType::F32, 1.0, Extras::default(), None);
                let sizes = Attention {
                    batch,
                    heads,
                    key_heads,
                    queries,
                    keys,
                    head_size,
                    value_size,
                    dtype,
                    scale,
                    band,
                    extras,
                    dropout,
                };
                let scores: usize = (0..queries).map(|query| sizes.keys_in_band(query..query + 1, keys).len()).sum();
                assert_eq!(sizes.product_operations([1, 0]), 2 * scores as u64, "{sizes:?}");
            }
        }
    }
}
