//! Whisper: convolutions over spectra, an encoder and a causal decoder. For streaming, the encoder can have a window.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{Attention, HEADS, HIDDEN, IGNORED, Mlp, VOCABULARY, WIDTH, shifted_right},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit, a_sliding_window_passes_both_checks]
}

const START: i32 = 1;

/// Only a decoder's layer attends to the encoder.
#[derive(Module)]
struct Layer {
    self_attn_layer_norm: LayerNorm,
    self_attn: Attention,
    encoder_attn_layer_norm: Option<LayerNorm>,
    encoder_attn: Option<Attention>,
    final_layer_norm: LayerNorm,
    #[module(flatten)]
    mlp: Mlp,
}

impl Layer {
    fn new(decodes: bool, init: &mut Init) -> Self {
        Self {
            self_attn_layer_norm: LayerNorm::new(WIDTH, init),
            self_attn: Attention::new(WIDTH, HEADS, init).without_key_bias(),
            encoder_attn_layer_norm: decodes.then(|| LayerNorm::new(WIDTH, init)),
            encoder_attn: decodes.then(|| Attention::new(WIDTH, HEADS, init).without_key_bias()),
            final_layer_norm: LayerNorm::new(WIDTH, init),
            mlp: Mlp::new(WIDTH, HIDDEN, init),
        }
    }

    fn forward(&self, x: Tensor, options: AttentionOptions, memory: Option<&Tensor>) -> Tensor {
        let mut x = &x + self.self_attn.on_itself(self.self_attn_layer_norm.forward(x.clone()), options);
        if let (Some(norm), Some(attention), Some(memory)) = (&self.encoder_attn_layer_norm, &self.encoder_attn, memory)
        {
            x = &x
                + attention.forward(norm.forward(x.clone()), memory.clone(), memory.clone(), AttentionOptions::new());
        }
        &x + self.mlp.forward(self.final_layer_norm.forward(x.clone()), Tensor::gelu)
    }
}

#[derive(Module)]
struct Stack {
    #[module(name = "embed_positions.weight")]
    places: Param,
    #[module(name = "layers.0")]
    layer: Layer,
    layer_norm: LayerNorm,
}

impl Stack {
    fn new(longest: usize, decodes: bool, init: &mut Init) -> Self {
        let places = Param::new(init.normal([longest, WIDTH], 0.02));
        places.set_trainable(decodes);
        Self { places, layer: Layer::new(decodes, init), layer_norm: LayerNorm::new(WIDTH, init) }
    }

    fn forward(&self, x: Tensor, options: AttentionOptions, memory: Option<&Tensor>) -> Tensor {
        let places = self.places.tensor().slice(0, ..x.size(-2));
        self.layer_norm.forward(self.layer.forward(x + places, options, memory))
    }
}

#[derive(Module)]
struct Whisper {
    #[module(name = "model.encoder.conv1")]
    conv1: Conv1d,
    #[module(name = "model.encoder.conv2")]
    conv2: Conv1d,
    #[module(name = "model.encoder")]
    encoder: Stack,
    #[module(name = "model.decoder.embed_tokens")]
    tokens: Embedding,
    #[module(name = "model.decoder")]
    decoder: Stack,
    /// How many frames before and after its own each frame sees.
    #[module(skip)]
    window: Option<(usize, usize)>,
}

impl Whisper {
    fn new(window: Option<(usize, usize)>, init: &mut Init) -> Self {
        Self {
            conv1: Conv1d::new(5, WIDTH, 3, init).padding(1),
            conv2: Conv1d::new(WIDTH, WIDTH, 3, init).stride(2).padding(1),
            encoder: Stack::new(12, false, init),
            tokens: Embedding::new(VOCABULARY, WIDTH, init),
            decoder: Stack::new(10, true, init),
            window,
        }
    }
}

impl Model for Whisper {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let frames = self.conv2.forward(self.conv1.forward(batch.floats("spectra")).gelu()).gelu().transpose(-1, -2);
        let options = match self.window {
            Some((before, after)) => AttentionOptions::new().window(before, after),
            None => AttentionOptions::new(),
        };
        let memory = self.encoder.forward(frames, options, None);

        let labels = batch.integers("labels");
        let x = self.tokens.forward(shifted_right(labels.clone(), START), DType::F32);
        let x = self.decoder.forward(x, AttentionOptions::new().causal(), Some(&memory));
        let options = CrossEntropyOptions::new().ignore_index(IGNORED);
        Ok(x.linear_cross_entropy_with(self.tokens.weight.tensor(), labels, options))
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("whisper", &Whisper::new(None, &mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("whisper", &Whisper::new(None, &mut Init::new(device, 0)), device);
}

fn a_sliding_window_passes_both_checks(device: &Device) {
    let model = Whisper::new(Some((4, 1)), &mut Init::new(device, 0));
    assert_matches_pytorch("windowed_whisper", &model, device);
    assert_budgets_change_no_bit("windowed_whisper", &model, device);
}
