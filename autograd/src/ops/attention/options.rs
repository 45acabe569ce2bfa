use std::iter;

use ebbtide_device::{
    DType, Shape,
    kernels::{Attention, Band, Extras, WeightDropout},
};

use crate::{Generator, Tensor, ops::as_caller};

/// Which keys each query of [`Tensor::attention`] sees, and what happens to its scores. By default it sees all. With
/// several options, it sees those that each of them allows.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    lower_right: bool,
    window: Option<[usize; 2]>,
    scale: Option<f32>,
    dropout: Option<WeightDropout>,
    extras: Extras<Tensor>,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Query `i` sees only the keys `0..=i`, as with PyTorch's `is_causal`. That holds for unequal lengths too, so use
    /// [`causal_lower_right`](Self::causal_lower_right) for new queries against a cache of keys.
    pub fn causal(self) -> Self {
        Self { causal: true, lower_right: false, ..self }
    }

    /// Like `causal`, with the last query at the last key: query `i` sees the keys `0..=i + K - Q`.
    pub fn causal_lower_right(self) -> Self {
        Self { causal: true, lower_right: true, ..self }
    }

    /// A sliding window: a query sees the key at its own position, and so many `before` and `after` it. Its position is
    /// `i`, or `i + K - Q` with `causal_lower_right`. Keys outside the window cost no time.
    pub fn window(self, before: usize, after: usize) -> Self {
        Self { window: Some([before, after]), ..self }
    }

    /// The factor of the scores, in place of `1 / √D`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// For a batch that is padded at its end: an `i32` tensor `[B]` of how many keys each sample has, clamped to those
    /// that there are. The padding must be finite, and its gradient is zero.
    pub fn key_lengths(mut self, lengths: Tensor) -> Self {
        self.extras.key_lengths = Some(lengths);
        self
    }

    /// For several texts that are packed into each sample: an `i32` tensor `[B, S]` that numbers each position's text.
    /// A query sees only the keys with its own number. There must be as many keys as queries.
    pub fn segments(mut self, numbers: Tensor) -> Self {
        self.extras.segments = Some(numbers);
        self
    }

    /// A `u8` tensor that broadcasts to `[B, H, Q, K]`. A query sees a key where it is not zero, as with a boolean
    /// `attn_mask` in PyTorch's `scaled_dot_product_attention`. Hidden keys and values must be finite.
    pub fn mask(mut self, is_seen: Tensor) -> Self {
        self.extras.mask = Some(is_seen);
        self
    }

    /// Added to the scaled scores. It broadcasts to `[B, H, Q, K]`, has any float dtype, and gets a gradient of its own
    /// shape, so pass it before any `broadcast_to`. Minus infinity hides a key.
    pub fn bias(mut self, bias: Tensor) -> Self {
        self.extras.bias = Some(bias);
        self
    }

    /// Zeroes each weight with this probability, and scales the rest to keep the mean. It draws now, so make the options
    /// anew for each call. Backward draws the same mask again.
    #[track_caller]
    pub fn dropout(self, probability: f32, generator: &mut Generator) -> Self {
        assert!((0.0..=1.0).contains(&probability), "dropout needs a probability from 0 to 1, got {probability}");
        Self { dropout: (probability > 0.0).then(|| WeightDropout { seed: generator.next_u64(), probability }), ..self }
    }

    fn band(&self, queries: usize, keys: usize) -> Band {
        let [before, after] = self.window.unwrap_or([usize::MAX; 2]);
        let (queries, keys) = (queries as isize, keys as isize);
        let own = if self.lower_right { keys - queries } else { 0 };
        let last = own.saturating_add_unsigned(if self.causal { 0 } else { after });
        Band { first: own.saturating_sub_unsigned(before).max(-queries), last: last.min(keys) }
    }

    /// The kernels' settings, and their further inputs.
    #[track_caller]
    pub(super) fn describe(self, q: &Tensor, k: &Tensor, v: &Tensor) -> (Attention, Extras<Tensor>) {
        let dtype = q.dtype();
        let are_alike = dtype.is_float() && [q, k, v].iter().all(|x| x.shape().len() == 4 && x.dtype() == dtype);
        assert!(are_alike, "attention needs [B, heads, S, D] of one float dtype, got {q:?}, {k:?} and {v:?}");
        let ([batch, heads, queries, head_size], [_, key_heads, keys, value_size]) = (q.dims(), v.dims());
        let scale = self.scale.unwrap_or((head_size.max(1) as f32).sqrt().recip());
        assert!(scale.is_finite(), "attention needs a finite scale, got {scale}");
        let (band, extras, dropout) = (self.band(queries, keys), self.extras.as_ref().map(drop), self.dropout);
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
        let fits = k.shape() == sizes.key_shape() && v.shape()[0] == batch && heads.is_multiple_of(key_heads);
        assert!(fits, "attention: the keys {k:?} and the values {v:?} do not fit the queries {q:?}");

        let Extras { key_lengths, segments, mask, bias } = self.extras;
        if let Some(lengths) = &key_lengths {
            let fits = lengths.dtype() == DType::I32 && lengths.shape() == [batch];
            assert!(fits, "attention needs i32 key lengths [{batch}] for {q:?}, got {lengths:?}");
        }
        if let Some(numbers) = &segments {
            assert!(keys == queries, "attention by segments needs as many keys as queries, got {q:?} and {k:?}");
            let fits = numbers.dtype() == DType::I32 && numbers.shape() == [batch, keys];
            assert!(fits, "attention needs i32 segments [{batch}, {keys}] for {q:?}, got {numbers:?}");
        }
        let scores = Shape::from(sizes.score_shape());
        let broadcasts = |extra: &Tensor| extra.shape().broadcast(&scores) == Some(scores);
        if let Some(mask) = &mask {
            let fits = mask.dtype() == DType::U8 && broadcasts(mask);
            assert!(fits, "attention needs a u8 mask that broadcasts to {scores:?}, got {mask:?}");
        }
        if let Some(bias) = &bias {
            let fits = bias.dtype().is_float() && broadcasts(bias);
            assert!(fits, "attention needs a float bias that broadcasts to {scores:?}, got {bias:?}");
        }
        let with_four_axes = |extra: Tensor| {
            let shape = extra.shape();
            extra.reshape(Shape::from_iter(iter::repeat_n(1, 4 - shape.len()).chain(shape.iter().copied())))
        };
        let [key_lengths, segments] = as_caller(|| [key_lengths, segments].map(|extra| extra.map(Tensor::contiguous)));
        let [mask, bias] = as_caller(|| [mask, bias].map(|extra| extra.map(with_four_axes)));
        (sizes, Extras { key_lengths, segments, mask, bias })
    }
}
