//! `y = softmax(scale · q · kᵀ) · v`, without the score matrix.
//!
//! `q`, `y` and their gradients are `[B, H, Q, D]`. `k`, `v` and theirs are `[B, G, K, D]`, and query head `h` reads
//! head `h / (H / G)` of them. The inputs `q`, `k` and `v` are views whose last axis has no gaps. The others lie in
//! [`HEADS_INSIDE`] order. `lse`, row-major `f32 [B, H, Q]`, is the log of each row's softmax denominator.
//!
//! A last input `i32 [B]`, if present, hides each sample's keys from that position on. A row that sees no key is zero,
//! and its `lse` means nothing.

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
    pub dtype: DType,
    pub scale: f32,
    /// Query `i` sees the keys up to `i`.
    pub causal: bool,
}

/// `q`, `k`, `v`, then the key lengths if present → `y`, `lse`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionForward(pub Attention);

/// `q`, `k`, `v`, `y`, `lse`, `dy`, then the key lengths if present → `dq`, `dk`, `dv`.
///
/// With as many keys as queries, it may have one output of the [joined shape](Attention::joined_shape) instead.
#[derive(Clone, Copy, Debug)]
pub struct AttentionBackward(pub Attention);

impl Attention {
    pub fn query_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.head_size]
    }

    pub fn key_shape(&self) -> [usize; 4] {
        [self.batch, self.key_heads, self.keys, self.head_size]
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

    pub fn lse_shape(&self) -> [usize; 3] {
        [self.batch, self.heads, self.queries]
    }

    /// Of one product with the visible scores. Key lengths lie on the device, so they are not counted.
    fn product_operations(&self) -> u64 {
        let (queries, keys) = (self.queries as u64, self.keys as u64);
        let diagonal = if self.causal { queries.min(keys) } else { 0 };
        let scores = diagonal * (diagonal + 1) / 2 + (queries - diagonal) * keys;
        2 * scores * (self.batch * self.heads * self.head_size) as u64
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
        2 * self.0.product_operations()
    }
}

impl Kernel for AttentionBackward {
    fn name(&self) -> &'static str {
        "attention's gradient"
    }

    /// `Σ y · dy` for each row. cuDNN also gathers `dq` in `f32`, in two copies on cards before Hopper, and `dk` and
    /// `dv` for each head that shares them.
    fn workspace_bytes(&self) -> usize {
        let Attention { batch, heads, key_heads, queries, keys, head_size, dtype, .. } = self.0;
        if dtype == DType::F32 {
            return 4 * batch * heads * queries;
        }
        let shared = if key_heads == heads { 0 } else { 2 * self.0.padded_rows(keys) * head_size * dtype.size() };
        FIXED_WORKSPACE + 8 * batch + 4 * self.0.padded_rows(queries) * (2 * head_size + 1) + shared
    }

    /// It makes the scores again, and then the gradients of the weights, `q`, `k` and `v`.
    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        5 * self.0.product_operations()
    }
}
