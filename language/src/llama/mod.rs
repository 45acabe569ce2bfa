mod block;
mod config;
mod generate;
mod rope;

use std::path::Path;

use block::{Block, WEIGHT_STD};
pub use config::LlamaConfig;
use ebbtide_autograd::{KvCache, Param, Tensor, checkpoint};
use ebbtide_device::{Bytes, DType, Error, Result, scope};
use ebbtide_nn::{Embedding, Init, Module, RmsNorm, Selection, Weights, save_shards};
pub use generate::GenerateOptions;
pub use rope::RopeScaling;
use rope::Rotation;

const SHARD_SIZE: Bytes = Bytes(5_000_000_000);

/// Llama 1 to 3 (Touvron et al. 2023), and the models that share their architecture, such as SmolLM2. Parameters have
/// Hugging Face's names and shapes.
///
/// Its `Linear` layers are the seven projections of each block, so those are what [`lora`](ebbtide_nn::lora) adapts.
///
/// ```
/// # use ebbtide_autograd::Tensor;
/// # use ebbtide_device::{DType, Device};
/// # use ebbtide_language::{Llama, LlamaConfig};
/// # use ebbtide_nn::{Init, lora::{self, LoraOptions}};
/// let device = Device::dry();
/// device.set_budget("16GiB".parse()?)?;
/// let init = &mut Init::new(&device, 0).dtype(DType::BF16);
/// let model = Llama::new(LlamaConfig::default(), init);
/// lora::add(&model, &LoraOptions::new(16), init)?;
/// let text = Tensor::zeros([2, 1025], DType::I32, &device);
/// let gradients = model.loss(text.clone().slice(1, ..1024), text.slice(1, 1..), DType::BF16).backward()?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Debug, Module)]
#[must_use]
pub struct Llama {
    #[module(name = "model.embed_tokens")]
    tokens: Embedding,
    #[module(name = "model.layers")]
    blocks: Vec<Block>,
    #[module(name = "model.norm")]
    norm: RmsNorm,
    /// No `Linear`, since the loss reads the weight itself and would miss an adapter.
    #[module(name = "lm_head.weight")]
    head: Param,
    #[module(skip)]
    config: LlamaConfig,
    #[module(skip)]
    checkpointed: bool,
}

impl Llama {
    /// With random weights, drawn as in `transformers`.
    #[track_caller]
    pub fn new(config: LlamaConfig, init: &mut Init) -> Self {
        if let Err(cause) = config.check() {
            panic!("Llama: {cause}");
        }
        let LlamaConfig { vocabulary, width, layers, eps, tied, .. } = config;
        let mut tokens = Embedding::new(0, width, init);
        tokens.weight = Param::new(init.normal([vocabulary, width], WEIGHT_STD));
        Self {
            blocks: (0..layers).map(|_| Block::new(&config, init)).collect(),
            norm: RmsNorm::new(width, init).eps(eps),
            head: if tied { tokens.weight.clone() } else { Param::new(init.normal([vocabulary, width], WEIGHT_STD)) },
            tokens,
            config,
            checkpointed: false,
        }
    }

    /// Sets every weight from what Hugging Face's `transformers` wrote: a file, an index of shards or their folder.
    /// It is [`load`](Module::load), but for the rotary embedding's buffers in older files, which it skips.
    pub fn load_published(&self, path: impl AsRef<Path>) -> Result<()> {
        Weights::open(path)?.filter(|name| !name.ends_with(".rotary_emb.inv_freq")).load_into(self)
    }

    /// Writes the weights into `folder` as `transformers` does, in shards of 5 GB: see [`save_shards`]. A model with
    /// adapters is an error, since they would not load there.
    pub fn save_published(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut parameters = self.parameters();
        if parameters.iter().any(|(name, _)| name.contains(".lora_")) {
            let cause = "the model has adapters: write them alone with `lora::save`, or call `lora::merge` first";
            return Err(Error::file(folder.as_ref(), cause));
        }
        parameters.retain(|(name, _)| !(self.config.tied && name == "lm_head.weight"));
        save_shards(&Selection::from_iter(parameters), folder, SHARD_SIZE)
    }

    /// Whether each block runs in a [`checkpoint`].
    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        self.checkpointed = checkpointed;
    }

    /// Its sizes.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// For `i32` tokens `[B, S]`, the logits `[B, S, vocabulary]` of the token after each, computed in `dtype`.
    #[track_caller]
    pub fn logits(&self, tokens: Tensor, dtype: DType) -> Tensor {
        self.project(self.features(tokens, dtype, &mut []))
    }

    /// The mean cross entropy of those logits against `i32` targets `[B, S]`, which are usually the tokens one place
    /// later. A negative target does not count. It never holds all the logits.
    #[track_caller]
    pub fn loss(&self, tokens: Tensor, targets: Tensor, dtype: DType) -> Tensor {
        let fits = targets.shape() == tokens.shape() && targets.dtype() == DType::I32;
        assert!(fits, "Llama needs an i32 target for each of the tokens {tokens:?}, got {targets:?}");
        let features = self.features(tokens, dtype, &mut []);
        scope("lm_head", || features.linear_cross_entropy(self.head.tensor(), targets))
    }

    fn project(&self, features: Tensor) -> Tensor {
        scope("lm_head", || features.linear(self.head.tensor(), None))
    }

    /// `caches` has one for each block, or none at all.
    #[track_caller]
    fn features(&self, tokens: Tensor, dtype: DType, caches: &mut [KvCache]) -> Tensor {
        let LlamaConfig { context, head_size, rope_theta, rope_scaling, .. } = self.config;
        let fits = matches!(tokens.shape()[..], [_, length] if length <= context) && tokens.dtype() == DType::I32;
        assert!(fits, "Llama needs i32 tokens [B, S] with S at most {context}, got {tokens:?}");
        assert!(dtype.is_float(), "Llama cannot compute in {dtype}");
        let start = caches.first().map_or(0, KvCache::len);
        let frequencies = rope::frequencies(head_size, rope_theta, rope_scaling);
        let rotation = Rotation::new(&frequencies, start..start + tokens.shape()[1], dtype, tokens.device());
        let mut x = scope("embed_tokens", || self.tokens.forward(tokens, dtype));
        for (index, block) in self.blocks.iter().enumerate() {
            let run = || scope(&format!("layers.{index}"), || block.forward(x, &rotation, caches.get_mut(index)));
            x = if self.checkpointed { checkpoint(run) } else { run() };
        }
        scope("norm", || self.norm.forward(x))
    }
}
