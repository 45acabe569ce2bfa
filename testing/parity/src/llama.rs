//! ebbtide's side of `scripts/compare_llama.py`.

use std::path::Path;

use ebbtide_autograd::no_grad;
use ebbtide_device::{Bytes, DType, Device, Result};
use ebbtide_language::{GenerateOptions, Llama, LlamaConfig};
use ebbtide_nn::{
    AdamW, Init, Optimizer,
    lora::{self, LoraOptions},
    save_shards,
};
use ebbtide_parity::Arrays;

const STEPS: usize = 4;
const NEW_TOKENS: usize = 12;

/// Reads a model in shards, an adapter and some tokens from `folder`, and writes our own, with our results.
pub fn run(folder: &Path, device: &Device) -> Result<()> {
    let (given, mut results) = (Arrays::read(&folder.join("given.safetensors"))?, Arrays::default());
    let [tokens, targets] = ["tokens", "targets"].map(|name| given.tensor::<i32>(name, device));
    let logits = |model: &Llama| no_grad(|| model.logits(tokens.clone(), DType::F32));
    let (base, init) = (folder.join("base"), &mut Init::new(device, 0).dtype(DType::BF16));

    let mut model = Llama::new(LlamaConfig::open(base.join("config.json"))?, init);
    device.reset_peak();
    model.load_published(&base)?;
    let stats = device.memory_stats();
    println!("loading {} of weights peaked at {}", stats.allocated, stats.peak_allocated);
    results.insert_tensor("logits", &logits(&model))?;
    let written = model.generate(&given.get("prompt"), DType::F32, GenerateOptions::new(NEW_TOKENS))?;
    results.insert("written", &written, &[written.len()]);
    save_shards(&model, folder.join("our_shards"), Bytes(stats.allocated.0 / 3))?;

    lora::add(&model, &LoraOptions::new(16), init)?;
    let base_name = base.to_string_lossy();
    lora::save(&model, folder.join("our_first_adapter"), &base_name)?;
    let (mut optimizer, mut losses) = (AdamW::new(2e-4), Vec::new());
    for _ in 0..STEPS {
        let loss = model.loss(tokens.clone(), targets.clone(), DType::F32);
        losses.push(loss.item::<f32>()?);
        optimizer.step(&mut model, loss.backward()?)?;
    }
    results.insert("losses", &losses, &[STEPS]);
    results.insert_tensor("our_adapter.logits", &logits(&model))?;
    lora::save(&model, folder.join("our_adapter"), &base_name)?;

    lora::load(&model, folder.join("adapter"))?;
    results.insert_tensor("adapter.logits", &logits(&model))?;
    results.write(&folder.join("results.safetensors"))
}
