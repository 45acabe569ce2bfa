use std::path::Path;

use ebbtide_device::Result;
use serde_json::{Value, json};

use super::rope::RopeScaling;
use crate::config_file::{Fields, MAX_SIZE};

/// Layers are built before any weight is read, so a wrong count must not take long.
const MAX_LAYERS: usize = 1024;

/// The sizes of a [`Llama`](super::Llama). For a model of your own, start from the default, which is that of
/// `transformers` and has 7 billion weights, and set the fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The features of each token.
    pub width: usize,
    /// The features within each MLP.
    pub mlp_width: usize,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The attention heads of each block.
    pub heads: usize,
    /// The heads of the keys and values. They divide `heads`.
    pub key_heads: usize,
    /// The features of each head, an even number.
    pub head_size: usize,
    /// What the norms add to the mean square.
    pub eps: f32,
    /// The base of the rotary embedding's wavelengths.
    pub rope_theta: f32,
    /// How the long wavelengths are stretched, from Llama 3.1 on.
    pub rope_scaling: Option<RopeScaling>,
    /// Whether the output layer's weight is the table of tokens.
    pub tied: bool,
    /// The tokens that end a text.
    pub end_tokens: Vec<i32>,
}

impl Default for LlamaConfig {
    fn default() -> Self {
        Self {
            vocabulary: 32_000,
            context: 2048,
            width: 4096,
            mlp_width: 11_008,
            layers: 32,
            heads: 32,
            key_heads: 32,
            head_size: 128,
            eps: 1e-6,
            rope_theta: 1e4,
            rope_scaling: None,
            tied: false,
            end_tokens: vec![2],
        }
    }
}

impl LlamaConfig {
    /// Reads a Hugging Face `config.json`. What it leaves out is as in `transformers`, and a setting that would change
    /// the arithmetic is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Fields::read(path.as_ref(), Self::from_fields)
    }

    fn from_fields(fields: &Fields) -> Result<Self, String> {
        for (key, supported) in [
            ("model_type", &[json!("llama")][..]),
            ("hidden_act", &[json!("silu")]),
            ("attention_bias", &[json!(false)]),
            ("mlp_bias", &[json!(false)]),
            ("tie_word_embeddings", &[json!(false), json!(true)]),
        ] {
            fields.expect("Llama", key, supported)?;
        }
        if fields.get("quantization_config").is_some() {
            return Err("the model is quantised, and Llama reads only floats: take the model that it came from".into());
        }
        let default = Self::default();
        let width = fields.size("hidden_size", default.width)?;
        let heads = fields.size("num_attention_heads", default.heads)?;
        // The second is the name from transformers 5 on, which holds `rope_theta` too.
        let rope = match fields.get("rope_scaling").or(fields.get("rope_parameters")) {
            None => Fields(Default::default()),
            Some(Value::Object(rope)) => Fields(rope.clone()),
            Some(other) => return Err(format!("its rope settings are {other}, and no object")),
        };
        let config = Self {
            vocabulary: fields.size("vocab_size", default.vocabulary)?,
            context: fields.size("max_position_embeddings", default.context)?,
            width,
            mlp_width: fields.size("intermediate_size", default.mlp_width)?,
            layers: fields.size("num_hidden_layers", default.layers)?,
            heads,
            key_heads: fields.size("num_key_value_heads", heads)?,
            head_size: fields.size("head_dim", width / heads)?,
            eps: fields.number("rms_norm_eps", default.eps)?,
            rope_theta: rope.number("rope_theta", fields.number("rope_theta", default.rope_theta)?)?,
            rope_scaling: rope_scaling(&rope)?,
            tied: fields.get("tie_word_embeddings") == Some(&json!(true)),
            end_tokens: fields.0.get("eos_token_id").map_or(Ok(default.end_tokens), end_tokens)?,
        };
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { layers, heads, key_heads, head_size, rope_theta, .. } = *self;
        Err(if layers > MAX_LAYERS {
            format!("{layers} layers are past the limit of {MAX_LAYERS}")
        } else if key_heads == 0 || !heads.is_multiple_of(key_heads) {
            format!("{key_heads} heads of keys do not divide {heads} heads")
        } else if !head_size.is_multiple_of(2) || !(1..=MAX_SIZE).contains(&heads.saturating_mul(head_size)) {
            format!("{heads} heads of {head_size} features need an even size, and 1 to {MAX_SIZE} features in all")
        } else if !(1.0..f32::INFINITY).contains(&rope_theta) {
            format!("`rope_theta` is {rope_theta}, and no number from 1 up")
        } else {
            return Ok(());
        })
    }
}

fn rope_scaling(rope: &Fields) -> Result<Option<RopeScaling>, String> {
    let key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    rope.expect("Llama", key, &[json!("default"), json!("llama3")])?;
    rope.expect("Llama", "partial_rotary_factor", &[json!(1.0), json!(1)])?;
    if rope.get(key) != Some(&json!("llama3")) {
        return Ok(None);
    }
    let scaling = RopeScaling {
        factor: rope.number("factor", 0.0)?,
        low_frequency_factor: rope.number("low_freq_factor", 0.0)?,
        high_frequency_factor: rope.number("high_freq_factor", 0.0)?,
        original_context: rope.size("original_max_position_embeddings", 0)?,
    };
    let RopeScaling { factor, low_frequency_factor: low, high_frequency_factor: high, original_context } = scaling;
    if factor >= 1.0 && 0.0 < low && low < high && original_context > 0 {
        return Ok(Some(scaling));
    }
    Err("its rope scaling needs a `factor` from 1 up, a `low_freq_factor` between 0 and `high_freq_factor`, and \
         `original_max_position_embeddings`"
        .into())
}

fn end_tokens(value: &Value) -> Result<Vec<i32>, String> {
    let list = if value.is_number() { json!([value]) } else { value.clone() };
    let tokens = serde_json::from_value::<Option<_>>(list).map(Option::unwrap_or_default);
    tokens.map_err(|_| format!("`eos_token_id` is {value}, and no token or list of tokens"))
}
