//! What several of the models are made of.

use ebbtide::prelude::*;

pub const WIDTH: usize = 12;
pub const HEADS: usize = 2;
pub const HIDDEN: usize = 16;
pub const VOCABULARY: usize = 20;
/// The label of padding.
pub const IGNORED: i32 = -100;

#[derive(Module)]
pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
    #[module(skip)]
    heads: usize,
}

impl Attention {
    pub fn new(width: usize, heads: usize, init: &mut Init) -> Self {
        let [q_proj, k_proj, v_proj, out_proj] = [(); 4].map(|()| Linear::new(width, width, init));
        Self { q_proj, k_proj, v_proj, out_proj, heads }
    }

    pub fn without_key_bias(self) -> Self {
        Self { k_proj: self.k_proj.without_bias(), ..self }
    }

    pub fn without_bias(self) -> Self {
        let [q_proj, k_proj, v_proj, out_proj] =
            [self.q_proj, self.k_proj, self.v_proj, self.out_proj].map(Linear::without_bias);
        Self { q_proj, k_proj, v_proj, out_proj, heads: self.heads }
    }

    /// Queries are `[B, Q, width]`, as is the result. Keys and values are `[B, K, width]`.
    pub fn forward(&self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor {
        let heads = |projection: &Linear, x: Tensor| {
            let [batch, length, width] = x.dims();
            projection.forward(x).reshape([batch, length, self.heads, width / self.heads]).transpose(1, 2)
        };
        let mixed =
            heads(&self.q_proj, queries).attention(heads(&self.k_proj, keys), heads(&self.v_proj, values), options);
        self.out_proj.forward(mixed.transpose(1, 2).flatten(-2))
    }

    pub fn on_itself(&self, x: Tensor, options: AttentionOptions) -> Tensor {
        self.forward(x.clone(), x.clone(), x, options)
    }
}

#[derive(Module)]
pub struct Mlp {
    fc1: Linear,
    fc2: Linear,
}

impl Mlp {
    pub fn new(width: usize, hidden: usize, init: &mut Init) -> Self {
        Self { fc1: Linear::new(width, hidden, init), fc2: Linear::new(hidden, width, init) }
    }

    pub fn forward(&self, x: Tensor, activation: fn(Tensor) -> Tensor) -> Tensor {
        self.fc2.forward(activation(self.fc1.forward(x)))
    }
}

/// The `i32` numbers below `count`.
pub fn positions(count: usize, device: &Device) -> Tensor {
    Tensor::arange(0..count as i32, DType::I32, device)
}

/// What a decoder reads to predict `labels`: `start`, and then each label but the last. Padding becomes token 0.
pub fn shifted_right(labels: Tensor, start: i32) -> Tensor {
    let length = labels.size(-1);
    labels.slice(-1, ..length - 1).maximum(0).pad([(0, 0), (1, 0)], start.into())
}
