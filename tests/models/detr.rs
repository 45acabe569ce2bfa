//! DETR: padded images, a ResNet with frozen norms, and losses on classes and boxes. The fixture has the matching.

use std::f32::consts::TAU;

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{Attention, HEADS, HIDDEN, Mlp, WIDTH, positions},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit]
}

const QUERIES: usize = 6;
/// Also the label of a query that matches no object.
const CLASSES: usize = 3;

#[derive(Module)]
struct ConvNorm {
    convolution: Conv2d,
    normalization: BatchNorm2d,
}

impl ConvNorm {
    fn new(inputs: usize, outputs: usize, size: usize, stride: usize, init: &mut Init) -> Self {
        let convolution = Conv2d::new(inputs, outputs, size, init).stride(stride).padding(size / 2).without_bias();
        Self { convolution, normalization: BatchNorm2d::new(outputs, init).frozen() }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        self.normalization.forward(self.convolution.forward(x))
    }
}

#[derive(Module)]
struct Backbone {
    #[module(name = "embedder.embedder")]
    stem: ConvNorm,
    #[module(name = "encoder.stages.0.layers.0.shortcut")]
    shortcut: ConvNorm,
    #[module(name = "encoder.stages.0.layers.0.layer")]
    branch: [ConvNorm; 2],
}

impl Backbone {
    fn new(init: &mut Init) -> Self {
        let branch = [4, 6].map(|inputs| ConvNorm::new(inputs, 6, 3, 1, init));
        Self { stem: ConvNorm::new(3, 4, 7, 2, init), shortcut: ConvNorm::new(4, 6, 1, 1, init), branch }
    }

    fn forward(&self, images: Tensor) -> Tensor {
        let x = self.stem.forward(images).relu().max_pool2d(PoolOptions::new(3).stride(2).padding(1));
        (self.branch[1].forward(self.branch[0].forward(x.clone()).relu()) + self.shortcut.forward(x)).relu()
    }
}

/// Waves `[B, H · W, WIDTH]` that tell how far down and across its own image each place of `[B, H, W]` is.
fn waves(is_image: &Tensor) -> Tensor {
    let pairs = WIDTH / 4;
    let rates = (positions(pairs, is_image.device()).cast(DType::F32) * (f32::ln(1e-4) / pairs as f32)).exp();
    let along = |axis: usize| {
        let share = is_image.clone().cumsum(axis) / (is_image.clone().sum_keep_axes([axis]) + 1e-6);
        let angles = (share * TAU).flatten(1).unsqueeze(-1) * &rates;
        Tensor::stack([angles.clone().sin(), angles.cos()], -1).flatten(-2)
    };
    Tensor::cat([along(1), along(2)], -1)
}

/// An image's features, with what attention needs to know of their places.
struct Memory {
    features: Tensor,
    places: Tensor,
    is_seen: Tensor,
}

/// Only a decoder's layer attends to the encoder. Places are added to queries and keys, and not to values.
#[derive(Module)]
struct Layer {
    self_attn: Attention,
    self_attn_layer_norm: LayerNorm,
    encoder_attn: Option<Attention>,
    encoder_attn_layer_norm: Option<LayerNorm>,
    mlp: Mlp,
    final_layer_norm: LayerNorm,
}

impl Layer {
    fn new(decodes: bool, init: &mut Init) -> Self {
        Self {
            self_attn: Attention::new(WIDTH, HEADS, init),
            self_attn_layer_norm: LayerNorm::new(WIDTH, init),
            encoder_attn: decodes.then(|| Attention::new(WIDTH, HEADS, init)),
            encoder_attn_layer_norm: decodes.then(|| LayerNorm::new(WIDTH, init)),
            mlp: Mlp::new(WIDTH, HIDDEN, init),
            final_layer_norm: LayerNorm::new(WIDTH, init),
        }
    }

    fn forward(&self, x: Tensor, places: &Tensor, options: AttentionOptions, memory: Option<&Memory>) -> Tensor {
        let placed = &x + places;
        let mixed = self.self_attn.forward(placed.clone(), placed, x.clone(), options);
        let mut x = self.self_attn_layer_norm.forward(x + mixed);
        if let (Some(attention), Some(norm), Some(memory)) = (&self.encoder_attn, &self.encoder_attn_layer_norm, memory)
        {
            let options = AttentionOptions::new().mask(memory.is_seen.clone());
            let mixed =
                attention.forward(&x + places, &memory.features + &memory.places, memory.features.clone(), options);
            x = norm.forward(x + mixed);
        }
        self.final_layer_norm.forward(&x + self.mlp.forward(x.clone(), Tensor::relu))
    }
}

/// The generalised IoU of each pair of boxes `[N, 4]`, which are given by their centres and sizes.
fn generalized_iou(a: Tensor, b: Tensor) -> Tensor {
    let area = |sides: Tensor| sides.clone().slice(-1, ..1) * sides.slice(-1, 1..);
    let [(a_low, a_high, a_area), (b_low, b_high, b_area)] = [a, b].map(|boxes| {
        let (centre, size) = (boxes.clone().slice(-1, ..2), boxes.slice(-1, 2..));
        (&centre - &size * 0.5, centre + &size * 0.5, area(size))
    });
    let overlap = area((a_high.clone().minimum(b_high.clone()) - a_low.clone().maximum(b_low.clone())).relu());
    let hull = area(a_high.maximum(b_high) - a_low.minimum(b_low));
    let union = a_area + b_area - &overlap;
    overlap / &union - (&hull - union) / hull
}

#[derive(Module)]
struct Detr {
    #[module(name = "model.backbone.model")]
    backbone: Backbone,
    #[module(name = "model.input_projection")]
    projection: Conv2d,
    #[module(name = "model.encoder.layers.0")]
    encoder: Layer,
    #[module(name = "model.query_position_embeddings.weight")]
    queries: Param,
    #[module(name = "model.decoder.layers")]
    decoder: [Layer; 2],
    #[module(name = "model.decoder.layernorm")]
    norm: LayerNorm,
    #[module(name = "class_labels_classifier")]
    class_head: Linear,
    #[module(name = "bbox_predictor.layers")]
    box_head: [Linear; 3],
}

impl Detr {
    fn new(init: &mut Init) -> Self {
        Self {
            backbone: Backbone::new(init),
            projection: Conv2d::new(6, WIDTH, 1, init),
            encoder: Layer::new(false, init),
            queries: Param::new(init.normal([QUERIES, WIDTH], 1.0)),
            decoder: [(); 2].map(|()| Layer::new(true, init)),
            norm: LayerNorm::new(WIDTH, init),
            class_head: Linear::new(WIDTH, CLASSES + 1, init),
            box_head: [WIDTH, WIDTH, 4].map(|outputs| Linear::new(WIDTH, outputs, init)),
        }
    }

    fn encode(&self, images: Tensor, is_image: Tensor) -> Memory {
        let map = self.projection.forward(self.backbone.forward(images));
        let is_image = is_image.unsqueeze(1).upsample_nearest([map.size(-2), map.size(-1)]);
        let places = waves(&is_image.clone().squeeze(1));
        let is_seen = is_image.gt(0.0).flatten(-2).unsqueeze(1);
        let options = AttentionOptions::new().mask(is_seen.clone());
        let features = self.encoder.forward(map.flatten(-2).transpose(1, 2), &places, options, None);
        Memory { features, places, is_seen }
    }

    /// Gives each query's logits and box.
    fn decode(&self, memory: &Memory) -> (Tensor, Tensor) {
        let mut x = Tensor::zeros([memory.features.size(0), QUERIES, WIDTH], DType::F32, memory.features.device());
        for layer in &self.decoder {
            x = layer.forward(x, &self.queries.tensor(), AttentionOptions::new(), Some(memory));
        }
        let (x, [first, second, last]) = (self.norm.forward(x), &self.box_head);
        (self.class_head.forward(x.clone()), last.forward(second.forward(first.forward(x).relu()).relu()).sigmoid())
    }
}

impl Model for Detr {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let (logits, boxes) = self.decode(&self.encode(batch.floats("images"), batch.floats("is_image")));
        let labels = batch.integers("labels");
        let weight = Tensor::from_slice(&[1.0_f32, 1.0, 1.0, 0.1], [CLASSES + 1], labels.device());
        let class_loss = logits.cross_entropy_with(-1, labels.clone(), CrossEntropyOptions::new().weight(weight));

        let count = labels.count();
        let matched = labels.flatten(0).lt(CLASSES as i32).nonzero()?.squeeze(-1);
        let [boxes, targets] =
            [boxes, batch.floats("boxes")].map(|all| all.reshape([count, 4]).select_rows(matched.clone()));
        let distance = (&boxes - &targets).abs().sum([-1]).mean_all();
        Ok(class_loss + distance * 5.0 + (1.0 - generalized_iou(boxes, targets)).mean_all() * 2.0)
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("detr", &Detr::new(&mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("detr", &Detr::new(&mut Init::new(device, 0)), device);
}
