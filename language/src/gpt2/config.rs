use std::path::Path;

use ebbtide_device::Result;
use serde_json::json;

use crate::config_file::Fields;

/// The sizes of a [`Gpt2`](super::Gpt2). For other sizes, start from [`small`](Self::small) and set the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt2Config {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The features of each token.
    pub width: usize,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The attention heads of each block. They divide `width`.
    pub heads: usize,
    /// What the layer norms add to the variance.
    pub eps: f32,
}

impl Gpt2Config {
    /// GPT-2 small, with 124 million weights.
    pub fn small() -> Self {
        Self { vocabulary: 50_257, context: 1024, width: 768, layers: 12, heads: 12, eps: 1e-5 }
    }

    /// Reads a Hugging Face `config.json`. A size that it leaves out is that of [`small`](Self::small), and a setting
    /// that would change the arithmetic is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Fields::read(path.as_ref(), Self::from_fields)
    }

    fn from_fields(fields: &Fields) -> Result<Self, String> {
        let small = Self::small();
        let config = Self {
            vocabulary: fields.size("vocab_size", small.vocabulary)?,
            context: fields.size("n_positions", small.context)?,
            width: fields.size("n_embd", small.width)?,
            layers: fields.size("n_layer", small.layers)?,
            heads: fields.size("n_head", small.heads)?,
            eps: fields.number("layer_norm_epsilon", small.eps)?,
        };
        if !config.width.is_multiple_of(config.heads) {
            return Err(format!("its {} heads do not divide its width of {}", config.heads, config.width));
        }
        for (key, supported) in [
            ("model_type", &[json!("gpt2")][..]),
            ("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh")]),
            ("n_inner", &[json!(4 * config.width)]),
            ("scale_attn_weights", &[json!(true)]),
            ("scale_attn_by_inverse_layer_idx", &[json!(false)]),
            ("tie_word_embeddings", &[json!(true)]),
        ] {
            fields.expect("Gpt2", key, supported)?;
        }
        Ok(config)
    }
}
