//! Swin: attention within windows of a map that rolls, with a learned bias. The targets are soft and smoothed.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{Attention, Mlp, positions},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit]
}

const WINDOW: usize = 3;

/// Cuts `[B, H, W, C]` into `[B · windows, WINDOW², C]`.
fn into_windows(x: Tensor) -> Tensor {
    let [batch, height, width, channels] = x.dims();
    let (rows, columns) = (height / WINDOW, width / WINDOW);
    let x = x.reshape([batch, rows, WINDOW, columns, WINDOW, channels]).transpose(2, 3);
    x.reshape([batch * rows * columns, WINDOW * WINDOW, channels])
}

fn from_windows(x: Tensor, shape: [usize; 4]) -> Tensor {
    let [batch, height, width, channels] = shape;
    x.reshape([batch, height / WINDOW, width / WINDOW, WINDOW, WINDOW, channels]).transpose(2, 3).reshape(shape)
}

/// Numbers each pair of a window's places by the offset between them.
fn offsets(device: &Device) -> Tensor {
    let (place, side) = (positions(WINDOW * WINDOW, device), WINDOW as i32);
    let between = |line: Tensor| line.clone().unsqueeze(-1) - line + (side - 1);
    between(place.clone().floor_divide(side)) * (2 * side - 1) + between(place.remainder(side))
}

#[derive(Module)]
struct Block {
    layernorm_before: LayerNorm,
    attention: Attention,
    #[module(name = "attention.relative_position_bias.relative_position_bias_table")]
    biases: Param,
    layernorm_after: LayerNorm,
    mlp: Mlp,
    #[module(skip)]
    shift: isize,
}

impl Block {
    fn new(width: usize, heads: usize, shift: isize, init: &mut Init) -> Self {
        Self {
            layernorm_before: LayerNorm::new(width, init),
            attention: Attention::new(width, heads, init),
            biases: Param::new(init.normal([(2 * WINDOW - 1).pow(2), heads], 0.02)),
            layernorm_after: LayerNorm::new(width, init),
            mlp: Mlp::new(width, 2 * width, init),
            shift,
        }
    }

    /// Takes and gives `[B, H, W, C]`.
    fn forward(&self, x: Tensor) -> Tensor {
        let (shape @ [batch, height, width, _], device) = (x.dims(), x.device());
        let bias = self.biases.tensor().select_rows(offsets(device).flatten(0)).transpose(0, 1);
        let heads = bias.size(0);
        let mut options = AttentionOptions::new().bias(bias.reshape([heads, WINDOW * WINDOW, WINDOW * WINDOW]));
        if self.shift > 0 {
            // What rolls around an edge shares a window with the far side, and must not see it.
            let wraps = |side| positions(side, device).ge(side as i32 - self.shift as i32).cast(DType::I32);
            let regions = (wraps(height).unsqueeze(-1) * 2 + wraps(width)).broadcast_to([batch, height, width]);
            options = options.segments(into_windows(regions.unsqueeze(-1)).squeeze(-1));
        }
        let rolled = self.layernorm_before.forward(x.clone()).roll(1, -self.shift).roll(2, -self.shift);
        let mixed = from_windows(self.attention.on_itself(into_windows(rolled), options), shape);
        let x = x + mixed.roll(1, self.shift).roll(2, self.shift);
        &x + self.mlp.forward(self.layernorm_after.forward(x.clone()), Tensor::gelu)
    }
}

/// Halves the sides and doubles the channels.
#[derive(Module)]
struct Merge {
    norm: LayerNorm,
    reduction: Linear,
}

impl Merge {
    fn new(width: usize, init: &mut Init) -> Self {
        Self {
            norm: LayerNorm::new(4 * width, init),
            reduction: Linear::new(4 * width, 2 * width, init).without_bias(),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let corner = |(row, column)| x.clone().slice(1, row..).step_by(1, 2).slice(2, column..).step_by(2, 2);
        self.reduction.forward(self.norm.forward(Tensor::cat([(0, 0), (1, 0), (0, 1), (1, 1)].map(corner), -1)))
    }
}

#[derive(Module)]
struct Stage {
    blocks: [Block; 2],
    downsample: Option<Merge>,
}

#[derive(Module)]
struct Swin {
    #[module(name = "swin.embeddings.patch_embeddings.projection")]
    patches: Conv2d,
    #[module(name = "swin.embeddings.norm")]
    first_norm: LayerNorm,
    #[module(name = "swin.encoder.layers")]
    stages: [Stage; 2],
    #[module(name = "swin.layernorm")]
    last_norm: LayerNorm,
    classifier: Linear,
}

impl Swin {
    fn new(init: &mut Init) -> Self {
        Self {
            patches: Conv2d::new(3, 6, 2, init).stride(2),
            first_norm: LayerNorm::new(6, init),
            stages: [(6, 2, true), (12, 3, false)].map(|(width, heads, merges)| Stage {
                blocks: [0, WINDOW as isize / 2].map(|shift| Block::new(width, heads, shift, init)),
                downsample: merges.then(|| Merge::new(width, init)),
            }),
            last_norm: LayerNorm::new(12, init),
            classifier: Linear::new(12, 5, init),
        }
    }
}

impl Model for Swin {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = self.first_norm.forward(self.patches.forward(batch.floats("images")).permute([0, 2, 3, 1]));
        for stage in &self.stages {
            x = stage.blocks.iter().fold(x, |x, block| block.forward(x));
            if let Some(merge) = &stage.downsample {
                x = merge.forward(x);
            }
        }
        let logits = self.classifier.forward(self.last_norm.forward(x).mean([1, 2]));
        Ok(logits.cross_entropy_with(-1, batch.floats("shares"), CrossEntropyOptions::new().label_smoothing(0.1)))
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("swin", &Swin::new(&mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("swin", &Swin::new(&mut Init::new(device, 0)), device);
}
