//! wav2vec2: strided and grouped convolutions over padded sound, group norm, weight norm and CTC.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{Attention, HEADS, HIDDEN, IGNORED, VOCABULARY, WIDTH, positions},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit]
}

const CHANNELS: usize = 8;
/// The size and the stride of each convolution that turns sound into frames.
const CONVS: [(usize, usize); 3] = [(10, 5), (3, 2), (2, 2)];

#[derive(Module)]
struct ConvLayer {
    conv: Conv1d,
    #[module(name = "layer_norm")]
    norm: Option<GroupNorm>,
}

impl ConvLayer {
    fn new(index: usize, init: &mut Init) -> Self {
        let ((size, stride), is_first) = (CONVS[index], index == 0);
        let conv = Conv1d::new(if is_first { 1 } else { CHANNELS }, CHANNELS, size, init).stride(stride).without_bias();
        Self { conv, norm: is_first.then(|| GroupNorm::new(CHANNELS, CHANNELS, init)) }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let x = self.conv.forward(x);
        match &self.norm {
            Some(norm) => norm.forward(x).gelu(),
            None => x.gelu(),
        }
    }
}

/// Tells frames of their neighbours. Each tap of the weight has a length and a direction, which are learned apart.
#[derive(Module)]
struct PlaceConv {
    #[module(name = "parametrizations.weight.original0")]
    length: Param,
    #[module(name = "parametrizations.weight.original1")]
    direction: Param,
    bias: Param,
}

impl PlaceConv {
    const GROUPS: usize = 3;
    const SIZE: usize = 4;

    fn new(init: &mut Init) -> Self {
        Self {
            length: Param::new(init.constant([1, 1, Self::SIZE], 1.0)),
            direction: Param::new(init.normal([WIDTH, WIDTH / Self::GROUPS, Self::SIZE], 1.0)),
            bias: Param::new(init.constant([WIDTH], 0.0)),
        }
    }

    /// Takes and gives `[B, T, WIDTH]`.
    fn forward(&self, x: Tensor) -> Tensor {
        let (direction, frames) = (self.direction.tensor(), x.size(1));
        let weight = &direction * (&direction * &direction).sum_keep_axes([0, 1]).rsqrt() * self.length.tensor();
        let options = ConvOptions::new().padding(Self::SIZE / 2).groups(Self::GROUPS);
        x.transpose(-1, -2)
            .conv1d(weight, Some(self.bias.tensor()), options)
            .slice(-1, ..frames)
            .gelu()
            .transpose(-1, -2)
    }
}

#[derive(Module)]
struct Layer {
    attention: Attention,
    layer_norm: LayerNorm,
    #[module(name = "feed_forward.intermediate_dense")]
    up: Linear,
    #[module(name = "feed_forward.output_dense")]
    down: Linear,
    final_layer_norm: LayerNorm,
}

impl Layer {
    fn new(init: &mut Init) -> Self {
        Self {
            attention: Attention::new(WIDTH, HEADS, init),
            layer_norm: LayerNorm::new(WIDTH, init),
            up: Linear::new(WIDTH, HIDDEN, init),
            down: Linear::new(HIDDEN, WIDTH, init),
            final_layer_norm: LayerNorm::new(WIDTH, init),
        }
    }

    fn forward(&self, x: Tensor, lengths: Tensor) -> Tensor {
        let mixed = self.attention.on_itself(x.clone(), AttentionOptions::new().key_lengths(lengths));
        let x = self.layer_norm.forward(x + mixed);
        self.final_layer_norm.forward(&x + self.down.forward(self.up.forward(x.clone()).gelu()))
    }
}

#[derive(Module)]
struct Wav2Vec2 {
    #[module(name = "wav2vec2.feature_extractor.conv_layers")]
    convs: [ConvLayer; 3],
    #[module(name = "wav2vec2.feature_projection.layer_norm")]
    feature_norm: LayerNorm,
    #[module(name = "wav2vec2.feature_projection.projection")]
    projection: Linear,
    #[module(name = "wav2vec2.encoder.pos_conv_embed.conv")]
    places: PlaceConv,
    #[module(name = "wav2vec2.encoder.layer_norm")]
    norm: LayerNorm,
    #[module(name = "wav2vec2.encoder.layers")]
    layers: [Layer; 2],
    lm_head: Linear,
}

impl Wav2Vec2 {
    fn new(init: &mut Init) -> Self {
        Self {
            convs: [0, 1, 2].map(|index| ConvLayer::new(index, init)),
            feature_norm: LayerNorm::new(CHANNELS, init),
            projection: Linear::new(CHANNELS, WIDTH, init),
            places: PlaceConv::new(init),
            norm: LayerNorm::new(WIDTH, init),
            layers: [(); 2].map(|()| Layer::new(init)),
            lm_head: Linear::new(WIDTH, VOCABULARY, init),
        }
    }
}

impl Model for Wav2Vec2 {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let (mut x, mut lengths) = (batch.floats("sound").unsqueeze(1), batch.integers("lengths"));
        for (conv, (size, stride)) in self.convs.iter().zip(CONVS) {
            x = conv.forward(x);
            lengths = (lengths - size as i32).floor_divide(stride as i32) + 1;
        }
        let is_padding = positions(x.size(-1), x.device()).ge(lengths.clone().unsqueeze(-1)).unsqueeze(-1);
        let x = self.projection.forward(self.feature_norm.forward(x.transpose(-1, -2))).masked_fill(is_padding, 0.0);
        let x = self.norm.forward(&x + self.places.forward(x.clone()));
        let x = self.layers.iter().fold(x, |x, layer| layer.forward(x, lengths.clone()));

        let labels = batch.integers("labels");
        let label_counts = labels.clone().ne(IGNORED).cast(DType::I32).sum([-1]);
        Ok(self.lm_head.forward(x).log_softmax(-1).transpose(0, 1).ctc_loss(
            labels,
            lengths,
            label_counts,
            CtcOptions::new(),
        ))
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("wav2vec2", &Wav2Vec2::new(&mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("wav2vec2", &Wav2Vec2::new(&mut Init::new(device, 0)), device);
}
