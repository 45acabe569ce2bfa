//! The time that a Llama of 135M random weights takes to write a token, which is the host's time for its calls.
//!
//!     cargo bench --bench generation

use std::time::Instant;

use ebbtide::{
    Result,
    language::{GenerateOptions, Llama, LlamaConfig},
    prelude::*,
};

const PROMPT: [i32; 32] = [1; 32];
const TOKENS: usize = 128;
const RUNS: usize = 5;

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let mut config = LlamaConfig::default();
    (config.vocabulary, config.width, config.mlp_width, config.layers) = (49_152, 576, 1536, 30);
    (config.heads, config.key_heads, config.head_size, config.tied) = (9, 3, 64, true);
    config.end_tokens.clear();
    let model = Llama::new(config, &mut Init::new(&device, 0).dtype(DType::BF16));
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let start = Instant::now();
        let written = model.generate(&PROMPT, DType::BF16, GenerateOptions::new(TOKENS))?;
        times.push(start.elapsed() / written.len() as u32);
    }
    times.sort();
    println!("{:.2?} a token, in {}", times[RUNS / 2], device.memory_stats().peak_reserved);
    Ok(())
}
