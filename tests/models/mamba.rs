//! Mamba: a causal depthwise convolution, and a scan whose decay depends on the input.

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    layers::{VOCABULARY, WIDTH},
    support::{Batch, Model, assert_budgets_change_no_bit, assert_matches_pytorch},
};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_changes_no_bit]
}

const INNER: usize = 2 * WIDTH;
const STATES: usize = 4;
const RANK: usize = 2;
const TAPS: usize = 4;

#[derive(Module)]
struct Mixer {
    in_proj: Linear,
    conv1d: Conv1d,
    x_proj: Linear,
    dt_proj: Linear,
    #[module(name = "A_log")]
    log_rates: Param,
    #[module(name = "D")]
    skip: Param,
    out_proj: Linear,
}

impl Mixer {
    fn new(init: &mut Init) -> Self {
        Self {
            in_proj: Linear::new(WIDTH, 2 * INNER, init).without_bias(),
            conv1d: Conv1d::grouped(INNER, INNER, TAPS, INNER, init).padding(TAPS - 1),
            x_proj: Linear::new(INNER, RANK + 2 * STATES, init).without_bias(),
            dt_proj: Linear::new(RANK, INNER, init),
            log_rates: Param::new(init.constant([INNER, STATES], 0.0)),
            skip: Param::new(init.constant([INNER], 1.0)),
            out_proj: Linear::new(INNER, WIDTH, init).without_bias(),
        }
    }

    /// Takes and gives `[B, L, WIDTH]`.
    fn forward(&self, x: Tensor) -> Tensor {
        let length = x.size(1);
        let [x, gate] = self.in_proj.forward(x).chunk(-1, 2).try_into().unwrap();
        let x = self.conv1d.forward(x.transpose(-1, -2)).slice(-1, ..length).transpose(-1, -2).silu();
        let [step, write, read] = self.x_proj.forward(x.clone()).split(-1, [RANK, STATES, STATES]).try_into().unwrap();
        let step = self.dt_proj.forward(step).softplus();

        // These two are `[B, L, INNER, STATES]`.
        let decay = (step.clone().unsqueeze(-1) * -self.log_rates.tensor().exp()).exp();
        let states = ((step * &x).unsqueeze(-1) * write.unsqueeze(-2)).linear_scan(1, decay);
        let y = Tensor::einsum("blin,bln->bli", [states, read]) + x * self.skip.tensor();
        self.out_proj.forward(y * gate.silu())
    }
}

#[derive(Module)]
struct Block {
    norm: RmsNorm,
    mixer: Mixer,
}

#[derive(Module)]
struct Mamba {
    #[module(name = "backbone.embeddings")]
    tokens: Embedding,
    #[module(name = "backbone.layers")]
    blocks: [Block; 2],
    #[module(name = "backbone.norm_f")]
    norm: RmsNorm,
}

impl Mamba {
    fn new(init: &mut Init) -> Self {
        Self {
            tokens: Embedding::new(VOCABULARY, WIDTH, init),
            blocks: [(); 2].map(|()| Block { norm: RmsNorm::new(WIDTH, init).eps(1e-5), mixer: Mixer::new(init) }),
            norm: RmsNorm::new(WIDTH, init).eps(1e-5),
        }
    }
}

impl Model for Mamba {
    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let tokens = batch.integers("tokens");
        let mut x = self.tokens.forward(tokens.clone(), DType::F32);
        for Block { norm, mixer } in &self.blocks {
            x = &x + mixer.forward(norm.forward(x.clone()));
        }
        let x = self.norm.forward(x).slice(1, ..tokens.size(1) - 1);
        Ok(x.linear_cross_entropy(self.tokens.weight.tensor(), tokens.slice(1, 1..)))
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    assert_matches_pytorch("mamba", &Mamba::new(&mut Init::new(device, 0)), device);
}

fn a_budget_changes_no_bit(device: &Device) {
    assert_budgets_change_no_bit("mamba", &Mamba::new(&mut Init::new(device, 0)), device);
}
