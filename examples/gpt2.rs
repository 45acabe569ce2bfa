//! Fine-tunes distilgpt2 on a text file within a memory budget, saves it, and prints a sample of what it then writes.
//!
//! `cargo run --release --example gpt2 -- FILE OUT [STEPS] [MODEL]`, where `MODEL` is a name on the Hugging Face Hub, or
//! a folder with `config.json`, `tokenizer.json` and `model.safetensors`. The new folder `OUT` becomes such a one.

mod text;

use std::{fs, path::PathBuf};

use ebbtide::hub;
use ebbtide::language::{Gpt2, Gpt2Config};
use ebbtide::{Error, Result, prelude::*};
use text::{claim, encode, open_tokenizer, read_text};

const USAGE: &str = "usage: gpt2 FILE OUT [STEPS] [MODEL]";

/// The weights, their gradients and AdamW's two moments must fit. Activations that exceed the rest are recomputed.
fn budget_for(weights: Bytes) -> Bytes {
    Bytes(4 * weights.0 + weights.0 / 4 + (256 << 20))
}

/// Continues `tokens`, drawing each new one from the model's probabilities.
fn sample(model: &Gpt2, mut tokens: Vec<i32>, dtype: DType, device: &Device) -> Result<Vec<u32>> {
    let mut generator = Generator::new(0);
    for _ in 0..40 {
        let logits = no_grad(|| model.logits(Tensor::from_slice(&tokens, [1, tokens.len()], device), dtype));
        let last = logits.slice(1, tokens.len() - 1..).cast(DType::F32);
        // The largest logit after Gumbel noise is a draw from their softmax.
        let noise = -(-Tensor::uniform(last.shape(), 0.0, 1.0, &mut generator, device).log()).log();
        tokens.push((last + noise).argmax(2).item()?);
    }
    Ok(tokens.into_iter().map(i32::cast_unsigned).collect())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let path = arguments.next().ok_or(Error::invalid(USAGE))?;
    let out = PathBuf::from(arguments.next().ok_or(Error::invalid(USAGE))?);
    let device = Device::best()?;
    let on_gpu = device.kind() == DeviceKind::Cuda;
    let (batch_size, length, steps) = if on_gpu { (8, 256, 100) } else { (2, 64, 20) };
    let steps =
        arguments.next().map_or(Some(steps), |steps| steps.to_str()?.parse().ok()).ok_or(Error::invalid(USAGE))?;
    let name = arguments.next().unwrap_or("distilbert/distilgpt2".into());

    let (text, vocabulary) = (read_text(path.as_ref())?, hub::fetch_file(&name, "tokenizer.json")?);
    let tokenizer = open_tokenizer(&vocabulary)?;
    let tokens = encode(&tokenizer, &text)?;
    if tokens.len() <= length {
        return Err(Error::file(path, format!("it is too short: {} tokens, of {} needed", tokens.len(), length + 1)));
    }

    let dtype = if on_gpu && device.has_bf16() { DType::BF16 } else { DType::F32 };
    let config = Gpt2Config::open(hub::fetch_file(&name, "config.json")?)?;
    if config.context < length {
        return Err(Error::file(name, format!("it takes {} tokens at a time, of {length} needed", config.context)));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocabulary) {
        let cause = format!("it gives token {token}, and the model knows only {} tokens", config.vocabulary);
        return Err(Error::file(vocabulary, cause));
    }
    let mut model = Gpt2::new(config, &mut Init::new(&device, 0));
    model.load_published(hub::fetch(&name)?)?;
    let budget = budget_for(device.memory_stats().allocated);
    device.set_budget(budget)?;
    claim(&out)?;
    let note = if on_gpu { "" } else { " (no GPU, so the batches are small)" };
    println!("{} tokens, in {dtype} on {}{note}", tokens.len(), device.name());
    println!("{steps} steps of {batch_size} texts of {length} tokens");

    let (mut optimizer, mut generator) = (AdamW::new(5e-5), Generator::new(0));
    for step in 1..=steps {
        let starts = (0..batch_size).map(|_| generator.next_u64() as usize % (tokens.len() - length));
        let batch: Vec<_> = starts.flat_map(|start| &tokens[start..=start + length]).copied().collect();
        let batch = Tensor::from_slice(&batch, [batch_size, length + 1], &device);
        let loss = model.loss(batch.clone().slice(1, ..length), batch.slice(1, 1..), dtype);
        let mut gradients = loss.clone().backward()?;
        gradients.clip_norm(1.0);
        optimizer.step(&mut model, gradients)?;
        println!("step {step}: loss {:.3}", loss.item::<f32>()?);
    }
    println!("peak {} of a budget of {budget}", device.memory_stats().peak_allocated);

    model.save_published(out.join("model.safetensors"))?;
    for file in ["config.json", "tokenizer.json"] {
        fs::copy(hub::fetch_file(&name, file)?, out.join(file)).map_err(|cause| Error::file(out.join(file), cause))?;
    }
    println!("wrote {}", out.display());

    let written = sample(&model, encode(&tokenizer, "The")?, dtype, &device)?;
    println!("{}", tokenizer.decode(&written, false).map_err(Error::invalid)?);
    Ok(())
}

#[cfg(test)]
#[path = "../tests/examples/gpt2.rs"]
mod tests;
