mod config;

use std::path::Path;

pub use config::Gpt2Config;
use ebbtide_autograd::{AttentionOptions, Param, Tensor, checkpoint};
use ebbtide_device::{DType, Result, scope};
use ebbtide_nn::{Embedding, Init, LayerNorm, Linear, Module, Weights, save_tensors};

const WEIGHT_STD: f32 = 0.02;

/// GPT-2 (Radford et al. 2019), without dropout. Its output layer is tied to its table of tokens.
///
/// Parameters have Hugging Face's names, with the linear weights as `[outputs, inputs]`.
///
/// ```
/// # use ebbtide_autograd::Tensor;
/// # use ebbtide_device::{DType, Device};
/// # use ebbtide_language::{Gpt2, Gpt2Config};
/// # use ebbtide_nn::Init;
/// let device = Device::dry();
/// let model = Gpt2::new(Gpt2Config::small(), &mut Init::new(&device, 0));
/// let text = Tensor::zeros([16, 1025], DType::I32, &device);
/// device.set_budget("3GiB".parse()?)?;
/// let gradients = model.loss(text.clone().slice(1, ..1024), text.slice(1, 1..), DType::BF16).backward()?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Debug, Module)]
#[must_use]
pub struct Gpt2 {
    #[module(name = "wte")]
    tokens: Embedding,
    #[module(name = "wpe")]
    positions: Embedding,
    #[module(name = "h")]
    blocks: Vec<Block>,
    #[module(name = "ln_f")]
    norm: LayerNorm,
    /// No `Linear`, since the loss reads the weight itself and would miss an adapter.
    #[module(name = "lm_head.weight")]
    head: Param,
    #[module(skip)]
    config: Gpt2Config,
    #[module(skip)]
    checkpointed: bool,
}

impl Gpt2 {
    /// With random weights, drawn as in the paper.
    #[track_caller]
    pub fn new(config: Gpt2Config, init: &mut Init) -> Self {
        let Gpt2Config { vocabulary, context, width, layers, heads, eps } = config;
        assert!(heads > 0 && width.is_multiple_of(heads), "Gpt2: {heads} heads do not divide a width of {width}");
        let [tokens, positions] = [vocabulary, context].map(|entries| {
            let mut table = Embedding::new(0, width, init);
            table.weight = Param::new(init.normal([entries, width], WEIGHT_STD));
            table
        });
        let blocks = (0..layers).map(|_| Block::new(config, init)).collect();
        Self {
            head: tokens.weight.clone(),
            tokens,
            positions,
            blocks,
            norm: LayerNorm::new(width, init).eps(eps),
            config,
            checkpointed: false,
        }
    }

    /// Sets every weight from a file that Hugging Face's `transformers` wrote, such as the `model.safetensors` of
    /// `distilbert/distilgpt2`. What [`save`](Module::save) wrote comes back through [`load`](Module::load).
    pub fn load_published(&self, path: impl AsRef<Path>) -> Result<()> {
        let is_causal_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
        Weights::open(path)?
            .rename(|name| name.strip_prefix("transformer.").unwrap_or(name).into())
            .filter(|name| !is_causal_mask(name))
            .transpose(|name| name.starts_with("h."))
            .load_into(self)
    }

    /// Writes the weights as `transformers` does, for it and for [`load_published`](Self::load_published).
    pub fn save_published(&self, path: impl AsRef<Path>) -> Result<()> {
        let publish = |(name, param): (String, Param)| {
            let weight = param.tensor().detach();
            let is_swapped = name.starts_with("h.") && weight.shape().len() == 2;
            (format!("transformer.{name}"), if is_swapped { weight.transpose(0, 1) } else { weight })
        };
        let untied = self.parameters().into_iter().filter(|(name, _)| name != "lm_head.weight");
        save_tensors(untied.map(publish).collect(), path.as_ref(), &[])
    }

    /// Whether each block runs in a [`checkpoint`].
    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        self.checkpointed = checkpointed;
    }

    /// Its sizes.
    pub fn config(&self) -> Gpt2Config {
        self.config
    }

    /// For `i32` tokens `[B, S]`, the logits `[B, S, vocabulary]` of the token after each, computed in `dtype`.
    #[track_caller]
    pub fn logits(&self, tokens: Tensor, dtype: DType) -> Tensor {
        let features = self.features(tokens, dtype);
        scope("lm_head", || features.linear(self.head.tensor(), None))
    }

    /// The mean cross entropy of those logits against `i32` targets `[B, S]`, which are usually the tokens one place
    /// later. A negative target does not count. It never holds all the logits.
    #[track_caller]
    pub fn loss(&self, tokens: Tensor, targets: Tensor, dtype: DType) -> Tensor {
        let fits = targets.shape() == tokens.shape() && targets.dtype() == DType::I32;
        assert!(fits, "Gpt2 needs an i32 target for each of the tokens {tokens:?}, got {targets:?}");
        let features = self.features(tokens, dtype);
        scope("lm_head", || features.linear_cross_entropy(self.head.tensor(), targets))
    }

    #[track_caller]
    fn features(&self, tokens: Tensor, dtype: DType) -> Tensor {
        let Gpt2Config { context, heads, .. } = self.config;
        let fits = matches!(tokens.shape()[..], [_, length] if length <= context) && tokens.dtype() == DType::I32;
        assert!(fits, "Gpt2 needs i32 tokens [B, S] with S at most {context}, got {tokens:?}");
        assert!(dtype.is_float(), "Gpt2 cannot compute in {dtype}");
        let mut x = scope("embeddings", || {
            let positions = self.positions.weight.tensor().slice(0, ..tokens.shape()[1]).cast(DType::F32);
            (self.tokens.forward(tokens, DType::F32) + positions).cast(dtype)
        });
        for (index, block) in self.blocks.iter().enumerate() {
            let run = || scope(&format!("h.{index}"), || block.forward(x, heads));
            x = if self.checkpointed { checkpoint(run) } else { run() };
        }
        scope("ln_f", || self.norm.forward(x))
    }
}

#[derive(Debug, Module)]
struct Block {
    #[module(name = "ln_1")]
    attention_norm: LayerNorm,
    #[module(name = "attn.c_attn")]
    queries_keys_values: Linear,
    #[module(name = "attn.c_proj")]
    attention_out: Linear,
    #[module(name = "ln_2")]
    mlp_norm: LayerNorm,
    #[module(name = "mlp.c_fc")]
    mlp_in: Linear,
    #[module(name = "mlp.c_proj")]
    mlp_out: Linear,
}

impl Block {
    fn new(Gpt2Config { width, layers, eps, .. }: Gpt2Config, init: &mut Init) -> Self {
        // The sum of all the branches then starts at the same size, whatever the depth.
        let branch_std = WEIGHT_STD / (2.0 * layers as f32).sqrt();
        Self {
            attention_norm: LayerNorm::new(width, init).eps(eps),
            queries_keys_values: linear(width, 3 * width, WEIGHT_STD, init),
            attention_out: linear(width, width, branch_std, init),
            mlp_norm: LayerNorm::new(width, init).eps(eps),
            mlp_in: linear(width, 4 * width, WEIGHT_STD, init),
            mlp_out: linear(4 * width, width, branch_std, init),
        }
    }

    /// `[B, S, width]` to the same shape.
    fn forward(&self, x: Tensor, heads: usize) -> Tensor {
        let x = scope("attn", || self.attend(self.attention_norm.forward(x.clone()), heads) + x);
        scope("mlp", || self.mlp_out.forward(self.mlp_in.forward(self.mlp_norm.forward(x.clone())).gelu_tanh()) + x)
    }

    fn attend(&self, x: Tensor, heads: usize) -> Tensor {
        let [batch, length, width] = x.dims();
        let all = self.queries_keys_values.forward(x).reshape([batch, length, 3 * heads, width / heads]);
        let [queries, keys, values] = all.transpose(1, 2).chunk(1, 3).try_into().expect("there are three chunks");
        let mixed = queries.attention(keys, values, AttentionOptions::new().causal());
        self.attention_out.forward(mixed.transpose(1, 2).flatten(2))
    }
}

/// With normal weights and a bias of zeros.
fn linear(inputs: usize, outputs: usize, std: f32, init: &mut Init) -> Linear {
    let mut layer = Linear::new(0, outputs, init);
    layer.weight = Param::new(init.normal([outputs, inputs], std));
    layer
}
