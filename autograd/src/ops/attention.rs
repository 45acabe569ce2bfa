use ebbtide_device::{
    DType, Layout,
    kernels::{Attention, AttentionBackward, AttentionForward, HEADS_INSIDE},
};

use super::as_caller;
use super::{copy::ALIGNMENT, rejoin::are_parts_of_one};
use crate::{Call, Saved, TapeEntry, Tensor};

/// Which keys each query of [`Tensor::attention`] sees, and how its scores are scaled. By default it sees all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    scale: Option<f32>,
    key_lengths: Option<Tensor>,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Query `i` sees only the keys `0..=i`, as with PyTorch's `is_causal`. That holds for unequal lengths too, so
    /// leave it off for one new query against a cache of keys.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// The factor of the scores, in place of `1 / √D`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// For a batch that is padded at its end: an `i32` tensor `[B]` of how many keys each sample has, clamped to those
    /// that there are. A sample without keys gives zeros. The padding must be finite, and its gradient is zero.
    pub fn key_lengths(self, lengths: Tensor) -> Self {
        Self { key_lengths: Some(lengths), ..self }
    }

    #[track_caller]
    fn describe(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Attention {
        let dtype = q.dtype();
        let are_alike = dtype.is_float() && [q, k, v].iter().all(|x| x.shape().len() == 4 && x.dtype() == dtype);
        assert!(are_alike, "attention needs [B, heads, S, D] of one float dtype, got {q:?}, {k:?} and {v:?}");
        let ([batch, heads, queries, head_size], [_, key_heads, keys, _]) = (q.dims(), k.dims());
        let scale = self.scale.unwrap_or((head_size.max(1) as f32).sqrt().recip());
        assert!(scale.is_finite(), "attention needs a finite scale, got {scale}");
        let sizes = Attention { batch, heads, key_heads, queries, keys, head_size, dtype, scale, causal: self.causal };
        let fits = k.shape() == sizes.key_shape() && v.shape() == k.shape() && heads.is_multiple_of(key_heads);
        assert!(fits, "attention: the keys {k:?} and the values {v:?} do not fit the queries {q:?}");
        if let Some(lengths) = &self.key_lengths {
            let fits = lengths.dtype() == DType::I32 && lengths.shape() == [batch];
            assert!(fits, "attention needs i32 key lengths [{batch}] for {q:?}, got {lengths:?}");
        }
        sizes
    }
}

fn heads_inside(shape: [usize; 4]) -> Layout {
    Layout::in_order(shape.into(), &HEADS_INSIDE)
}

/// The layout of the one projection that the inputs were cut from, if they were. Gradients that lie likewise are the
/// projection's as they are.
fn joined_layout(sizes: &Attention, inputs: [&Tensor; 3]) -> Option<Layout> {
    let joined = heads_inside(sizes.joined_shape());
    are_parts_of_one(inputs.into_iter().zip(sizes.parts_of(joined)), joined).then_some(joined)
}

impl Tensor {
    /// `softmax(scale · q · kᵀ) · v` for these queries `[B, H, Q, D]`, and keys and values `[B, G, K, D]`. `G` divides
    /// `H`, and each `H / G` consecutive heads share one head of the keys and values.
    ///
    /// The `[Q, K]` scores are never stored, so memory grows linearly with the length. Saves the three inputs, the
    /// output, and one `f32` for each query.
    ///
    /// It reads views as they lie if their rows of `D` are aligned and without gaps. The result and the gradients lie
    /// as `[B, S, heads, D]`, so nothing here copies:
    ///
    /// ```
    /// # use ebbtide_autograd::{AttentionOptions, Tensor};
    /// # use ebbtide_device::{DType, Device};
    /// let projected = Tensor::zeros([2, 100, 3 * 768], DType::BF16, &Device::dry());
    /// let heads = projected.reshape([2, 100, 3 * 12, 64]).transpose(1, 2);
    /// let [q, k, v] = heads.chunk(1, 3).try_into().unwrap();
    /// let mixed = q.attention(k, v, AttentionOptions::new().causal()).transpose(1, 2).flatten(2);
    /// assert_eq!(mixed.dims(), [2, 100, 768]);
    /// ```
    ///
    /// On an H100 or H200, `bf16` and `f16` with a `D` of 64 run on the tensor cores at any length, and give the same
    /// bits on every run. Otherwise, from Ampere on, they run in cuDNN's fused kernels if `D` is a multiple of 8 up to
    /// 128 and both lengths are at least 64. Each new shape then compiles a kernel, so pad batches to a few lengths, and
    /// the last bits of the queries' gradient vary from run to run. The rest runs in slower kernels, in full `f32`.
    #[track_caller]
    pub fn attention(self, keys: Tensor, values: Tensor, options: AttentionOptions) -> Self {
        let sizes = options.describe(&self, &keys, &values);
        let (q, k, v) = (self.with_plain_rows(), keys.with_plain_rows(), values.with_plain_rows());
        let lengths = as_caller(|| options.key_lengths.map(Self::contiguous));
        let (query_layout, key_layout) = (heads_inside(sizes.query_shape()), heads_inside(sizes.key_shape()));

        let entry = TapeEntry::new([&q, &k, &v]);
        let call = Call::new(q.device(), AttentionForward(sizes)).inputs([&q, &k, &v]).inputs(&lengths);
        let call = call.output_with_layout(query_layout, sizes.dtype);
        let [y, lse] = call.output(sizes.lse_shape(), DType::F32).run_array();
        if !entry.wants_any() {
            return y;
        }
        let (saved, lengths) = ([&q, &k, &v, &y, &lse].map(Self::save), lengths.as_ref().map(Self::save));
        let joined = joined_layout(&sizes, [&q, &k, &v]).filter(|_| (0..3).all(|input| entry.wants(input)));
        entry.record(y, move |dy, slots| {
            let dy = dy.to_layout(query_layout);
            let call = Call::new(dy.device(), AttentionBackward(sizes)).inputs(&saved.map(Saved::take)).input(&dy);
            let call = call.inputs(&lengths.map(Saved::take));
            drop(dy);
            let output = |call: Call, layout| call.output_with_layout(layout, sizes.dtype);
            let gradients = match joined {
                Some(joined) => {
                    let whole = output(call, joined).run();
                    sizes.parts_of(joined).map(|part| whole.clone().with_layout(part))
                }
                None => [query_layout, key_layout, key_layout].into_iter().fold(call, output).run_array(),
            };
            for (input, gradient) in gradients.into_iter().enumerate() {
                slots.add(input, gradient);
            }
        })
    }

    /// The same `[B, H, S, D]` values in rows without gaps, which are aligned if rows of that size can be.
    #[track_caller]
    fn with_plain_rows(self) -> Self {
        let layout @ Layout { shape, strides, offset } = self.layout();
        let is_aligned = |elements: usize| (elements * self.dtype().size()).is_multiple_of(ALIGNMENT);
        let rows_are_aligned = is_aligned(offset) && (0..3).all(|axis| shape[axis] == 1 || is_aligned(strides[axis]));
        if strides[3] == 1 && !layout.is_broadcast() && (rows_are_aligned || !is_aligned(shape[3])) {
            return self;
        }
        let layout = heads_inside(self.dims());
        self.to_layout(layout)
    }
}
