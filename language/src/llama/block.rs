use ebbtide_autograd::{AttentionOptions, KvCache, Param, Tensor};
use ebbtide_device::scope;
use ebbtide_nn::{Init, Linear, Module, RmsNorm};

use super::{config::LlamaConfig, rope::Rotation};

pub(super) const WEIGHT_STD: f32 = 0.02;

#[derive(Debug, Module)]
pub(super) struct Block {
    #[module(name = "input_layernorm")]
    attention_norm: RmsNorm,
    #[module(name = "self_attn.q_proj")]
    queries: Linear,
    #[module(name = "self_attn.k_proj")]
    keys: Linear,
    #[module(name = "self_attn.v_proj")]
    values: Linear,
    #[module(name = "self_attn.o_proj")]
    attention_out: Linear,
    #[module(name = "post_attention_layernorm")]
    mlp_norm: RmsNorm,
    #[module(name = "mlp.gate_proj")]
    gate: Linear,
    #[module(name = "mlp.up_proj")]
    up: Linear,
    #[module(name = "mlp.down_proj")]
    down: Linear,
    #[module(skip)]
    head_size: usize,
}

impl Block {
    pub fn new(config: &LlamaConfig, init: &mut Init) -> Self {
        let LlamaConfig { width, mlp_width, heads, key_heads, head_size, eps, .. } = *config;
        Self {
            attention_norm: RmsNorm::new(width, init).eps(eps),
            queries: linear(width, heads * head_size, init),
            keys: linear(width, key_heads * head_size, init),
            values: linear(width, key_heads * head_size, init),
            attention_out: linear(heads * head_size, width, init),
            mlp_norm: RmsNorm::new(width, init).eps(eps),
            gate: linear(width, mlp_width, init),
            up: linear(width, mlp_width, init),
            down: linear(mlp_width, width, init),
            head_size,
        }
    }

    /// `[B, S, width]` to the same shape.
    pub fn forward(&self, x: Tensor, rotation: &Rotation, cache: Option<&mut KvCache>) -> Tensor {
        let x = scope("self_attn", || self.attend(self.attention_norm.forward(x.clone()), rotation, cache) + x);
        scope("mlp", || {
            let normed = self.mlp_norm.forward(x.clone());
            self.down.forward(self.gate.forward(normed.clone()).silu() * self.up.forward(normed)) + x
        })
    }

    fn attend(&self, x: Tensor, rotation: &Rotation, cache: Option<&mut KvCache>) -> Tensor {
        let heads = |layer: &Linear| {
            let all = layer.forward(x.clone());
            let [batch, length, features] = all.dims();
            all.reshape([batch, length, features / self.head_size, self.head_size])
        };
        let [queries, keys] = [&self.queries, &self.keys].map(|layer| rotation.apply(heads(layer)).transpose(1, 2));
        let values = heads(&self.values).transpose(1, 2);
        drop(x);
        let (keys, values) = match cache {
            Some(cache) => cache.append(keys, values),
            None => (keys, values),
        };
        let mixed = queries.attention(keys, values, AttentionOptions::new().causal_lower_right());
        self.attention_out.forward(mixed.transpose(1, 2).flatten(2))
    }
}

/// With normal weights, and no bias.
fn linear(inputs: usize, outputs: usize, init: &mut Init) -> Linear {
    let mut layer = Linear::new(0, 0, init).without_bias();
    layer.weight = Param::new(init.normal([outputs, inputs], WEIGHT_STD));
    layer
}
