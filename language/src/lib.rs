//! Language models.

mod config;
mod gpt2;

pub use config::Gpt2Config;
pub use gpt2::Gpt2;
