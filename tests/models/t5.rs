//! T5: a learned bias on attention by distance, a mask for padding, and one table for three uses.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{Attention, HEADS, HIDDEN, IGNORED, VOCABULARY, WIDTH, positions, shifted_right},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit]
}

const BUCKETS: usize = 8;
const FARTHEST: f32 = 11.0;

fn norm(init: &mut Init) -> RmsNorm {
    RmsNorm::new(WIDTH, init).eps(1e-6)
}

/// Sorts distances into `count` buckets. Half hold one distance each, and the others widen up to [`FARTHEST`].
fn bucket(distance: Tensor, count: usize) -> Tensor {
    let half = (count / 2) as f32;
    let distance = distance.cast(DType::F32);
    let far = ((&distance / half).log() * (half / (FARTHEST / half).ln())).floor() + half;
    distance.clone().lt(half).if_else(distance, far.minimum(2.0 * half - 1.0)).cast(DType::I32)
}

#[derive(Module)]
struct SelfAttention {
    #[module(name = "SelfAttention")]
    attention: Attention,
    layer_norm: RmsNorm,
}

impl SelfAttention {
    fn new(init: &mut Init) -> Self {
        Self { attention: Attention::new(WIDTH, HEADS, init).without_bias(), layer_norm: norm(init) }
    }

    fn forward(&self, x: Tensor, options: AttentionOptions) -> Tensor {
        &x + self.attention.on_itself(self.layer_norm.forward(x.clone()), options.scale(1.0))
    }
}

#[derive(Module)]
struct CrossAttention {
    #[module(name = "EncDecAttention")]
    attention: Attention,
    layer_norm: RmsNorm,
}

impl CrossAttention {
    fn new(init: &mut Init) -> Self {
        Self { attention: Attention::new(WIDTH, HEADS, init).without_bias(), layer_norm: norm(init) }
    }

    fn forward(&self, x: Tensor, memory: Tensor, options: AttentionOptions) -> Tensor {
        &x + self.attention.forward(self.layer_norm.forward(x.clone()), memory.clone(), memory, options.scale(1.0))
    }
}

#[derive(Module)]
struct FeedForward {
    #[module(name = "DenseReluDense.wi_0")]
    gate: Linear,
    #[module(name = "DenseReluDense.wi_1")]
    up: Linear,
    #[module(name = "DenseReluDense.wo")]
    down: Linear,
    layer_norm: RmsNorm,
}

impl FeedForward {
    fn new(init: &mut Init) -> Self {
        let [gate, up, down] = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
            .map(|(inputs, outputs)| Linear::new(inputs, outputs, init).without_bias());
        Self { gate, up, down, layer_norm: norm(init) }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let h = self.layer_norm.forward(x.clone());
        x + self.down.forward(self.gate.forward(h.clone()).gelu_tanh() * self.up.forward(h))
    }
}

#[derive(Module)]
struct Block<Layers> {
    layer: Layers,
}

/// An encoder or a decoder. All its blocks use the bias that is saved with the first.
#[derive(Module)]
struct Stack<Layers> {
    #[module(name = "block.0.layer.0.SelfAttention.relative_attention_bias")]
    biases: Embedding,
    block: [Block<Layers>; 2],
    final_layer_norm: RmsNorm,
}

impl<Layers> Stack<Layers> {
    fn new(layers: fn(&mut Init) -> Layers, init: &mut Init) -> Self {
        let block = [(); 2].map(|()| Block { layer: layers(init) });
        Self { biases: Embedding::new(BUCKETS, HEADS, init), block, final_layer_norm: norm(init) }
    }

    /// The bias `[H, Q, K]` for `tokens`. `buckets` is told how far each key is ahead of each query.
    fn bias(&self, tokens: &Tensor, buckets: fn(Tensor) -> Tensor) -> Tensor {
        let position = positions(tokens.size(-1), tokens.device());
        self.biases.forward(buckets(&position - position.clone().unsqueeze(-1)), DType::F32).permute([2, 0, 1])
    }
}

#[derive(Module)]
struct T5 {
    shared: Embedding,
    encoder: Stack<(SelfAttention, FeedForward)>,
    decoder: Stack<(SelfAttention, CrossAttention, FeedForward)>,
}

impl T5 {
    fn new(init: &mut Init) -> Self {
        Self {
            shared: Embedding::new(VOCABULARY, WIDTH, init),
            encoder: Stack::new(|init| (SelfAttention::new(init), FeedForward::new(init)), init),
            decoder: Stack::new(
                |init| (SelfAttention::new(init), CrossAttention::new(init), FeedForward::new(init)),
                init,
            ),
        }
    }

    fn encode(&self, tokens: Tensor, is_seen: &Tensor) -> Tensor {
        // Later keys have the upper half of the buckets.
        let bias = self.encoder.bias(&tokens, |ahead| {
            bucket(ahead.clone().abs(), BUCKETS / 2) + ahead.gt(0).cast(DType::I32) * (BUCKETS / 2) as i32
        });
        let mut x = self.shared.forward(tokens, DType::F32);
        for Block { layer: (attention, feed_forward) } in &self.encoder.block {
            x = feed_forward
                .forward(attention.forward(x, AttentionOptions::new().bias(bias.clone()).mask(is_seen.clone())));
        }
        self.encoder.final_layer_norm.forward(x)
    }

    fn decode(&self, tokens: Tensor, memory: &Tensor, is_seen: &Tensor) -> Tensor {
        let bias = self.decoder.bias(&tokens, |ahead| bucket((-ahead).maximum(0), BUCKETS));
        let mut x = self.shared.forward(tokens, DType::F32);
        for Block { layer: (attention, cross_attention, feed_forward) } in &self.decoder.block {
            x = attention.forward(x, AttentionOptions::new().causal().bias(bias.clone()));
            x = cross_attention.forward(x, memory.clone(), AttentionOptions::new().mask(is_seen.clone()));
            x = feed_forward.forward(x);
        }
        self.decoder.final_layer_norm.forward(x)
    }
}

impl Model for T5 {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let (tokens, labels) = (batch.integers("tokens"), batch.integers("labels"));
        let is_seen = tokens.clone().ne(0).unsqueeze(1).unsqueeze(1);
        let x = self.decode(shifted_right(labels.clone(), 0), &self.encode(tokens, &is_seen), &is_seen);
        let logits = self.shared.tied_output().forward(x / (WIDTH as f32).sqrt());
        Ok(logits.cross_entropy_with(-1, labels, CrossEntropyOptions::new().ignore_index(IGNORED)))
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("t5", &T5::new(&mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("t5", &T5::new(&mut Init::new(device, 0)), device);
}
