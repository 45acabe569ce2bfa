//! Language models.

mod config_file;
mod gpt2;
mod llama;

pub use gpt2::{Gpt2, Gpt2Config};
pub use llama::{GenerateOptions, Llama, LlamaConfig, RopeScaling};
