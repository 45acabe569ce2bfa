use std::{fs, path::Path};

use ebbtide_device::{Error, Result};
use serde_json::{Map, Value, json};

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
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
        let fields = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        let fields = fields.map_err(|cause| Error::file(path, format!("it is no JSON object: {cause}")))?;
        Self::from_fields(&fields).map_err(|cause| Error::file(path, cause))
    }

    fn from_fields(fields: &Map<String, Value>) -> Result<Self, String> {
        let mut config = Self::small();
        for (key, size) in [
            ("vocab_size", &mut config.vocabulary),
            ("n_positions", &mut config.context),
            ("n_embd", &mut config.width),
            ("n_layer", &mut config.layers),
            ("n_head", &mut config.heads),
        ] {
            let Some(value) = fields.get(key) else { continue };
            let count = value.as_u64().filter(|count| (1..=MAX_SIZE).contains(count));
            *size = count.ok_or_else(|| format!("`{key}` is {value}, and no count from 1 to {MAX_SIZE}"))? as usize;
        }
        if let Some(value) = fields.get("layer_norm_epsilon") {
            let eps = value.as_f64().filter(|&eps| eps >= 0.0);
            config.eps = eps.ok_or_else(|| format!("`layer_norm_epsilon` is {value}, and no number from 0 up"))? as f32;
        }
        if !config.width.is_multiple_of(config.heads) {
            return Err(format!("its {} heads do not divide its width of {}", config.heads, config.width));
        }
        for (key, supported) in [
            ("model_type", vec![json!("gpt2")]),
            ("activation_function", vec![json!("gelu_new"), json!("gelu_pytorch_tanh")]),
            ("n_inner", vec![json!(4 * config.width), Value::Null]),
            ("scale_attn_weights", vec![json!(true)]),
            ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
            ("tie_word_embeddings", vec![json!(true)]),
        ] {
            if let Some(value) = fields.get(key).filter(|value| !supported.contains(value)) {
                return Err(format!("`{key}` is {value}, and Gpt2 supports only {}", supported[0]));
            }
        }
        Ok(config)
    }
}

/// Far past any real model, and small enough that no weight's size overflows.
const MAX_SIZE: u64 = 1 << 24;
