//! Fine-tunes a Llama from the Hugging Face Hub on a text file, in full or with LoRA, saves it, and prints what it then
//! writes.
//!
//! `cargo run --release --example llama -- FILE OUT [--lora] [--model NAME]`

mod text;

use std::{fs, path::PathBuf};

use clap::Parser;
use ebbtide::language::{GenerateOptions, Llama, LlamaConfig};
use ebbtide::nn::lora::{self, LoraOptions};
use ebbtide::{Error, Result, hub, prelude::*};
use text::{claim, encode, open_tokenizer, read_text};

/// Fine-tunes a Llama on a text file, and prints what it then writes.
#[derive(Parser)]
struct Args {
    /// The text to learn from, in UTF-8.
    file: PathBuf,
    /// A new folder for the model, or for its adapters.
    out: PathBuf,
    /// A name on the Hub, or a folder with config.json, tokenizer.json and the weights.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Train adapters of rank 16, and keep the model frozen.
    #[arg(long)]
    lora: bool,
    /// [default: 100 on a GPU, 20 on the CPU]
    #[arg(long)]
    steps: Option<usize>,
    /// The most memory to take on the device, such as 8GiB.
    #[arg(long)]
    budget: Option<Bytes>,
    /// The text to continue afterwards.
    #[arg(long, default_value = "The")]
    prompt: String,
}

fn main() -> Result<()> {
    println!("{}", run(&Args::parse(), &Device::best()?)?);
    Ok(())
}

/// Gives the prompt, as the trained model continues it.
fn run(args: &Args, device: &Device) -> Result<String> {
    let text = read_text(&args.file)?;
    claim(&args.out)?;
    args.budget.map_or(Ok(()), |budget| device.set_budget(budget))?;
    let config = LlamaConfig::open(hub::fetch_file(&args.model, "config.json")?)?;
    let on_gpu = device.kind() == DeviceKind::Cuda;
    let (batch_size, length, steps) = if on_gpu { (8, 512, 100) } else { (2, 64, 20) };
    let (length, steps) = (config.context.min(length), args.steps.unwrap_or(steps));

    let tokenizer = open_tokenizer(&hub::fetch_file(&args.model, "tokenizer.json")?)?;
    // Most Llamas expect a special token at the start of each text.
    let opening = tokenizer.encode_fast("", true).map_err(Error::invalid)?;
    let opening = Vec::from_iter(opening.get_ids().first().map(|token| token.cast_signed()));
    let (tokens, span) = (encode(&tokenizer, &text)?, length + 1 - opening.len());
    let prompt = [&opening[..], &encode(&tokenizer, &args.prompt)?].concat();
    if tokens.len() < span {
        return Err(Error::file(&args.file, format!("it is too short: {} tokens, of {span} needed", tokens.len())));
    }

    // Frozen weights need no more digits than the arithmetic has. Trained ones keep f32, or small steps would be lost.
    let dtype = if on_gpu && device.has_bf16() { DType::BF16 } else { DType::F32 };
    let init = &mut Init::new(device, 0).dtype(if args.lora { dtype } else { DType::F32 });
    let weights = hub::fetch(&args.model)?;
    let mut model = Llama::new(config, init);
    model.load_published(weights)?;
    if args.lora {
        lora::add(&model, &LoraOptions::new(16), init)?;
    }
    println!("{} tokens, in {dtype} on {}: {steps} steps of {batch_size} × {length}", tokens.len(), device.name());

    let (mut optimizer, mut generator) = (AdamW::new(if args.lora { 3e-4 } else { 3e-5 }), Generator::new(0));
    for step in 1..=steps {
        let starts = (0..batch_size).map(|_| generator.next_u64() as usize % (tokens.len() - span + 1));
        let batch = Vec::from_iter(starts.flat_map(|start| [&opening[..], &tokens[start..start + span]].concat()));
        let batch = Tensor::from_slice(&batch, [batch_size, length + 1], device);
        let loss = model.loss(batch.clone().slice(1, ..length), batch.slice(1, 1..), dtype);
        let mut gradients = loss.clone().backward()?;
        gradients.clip_norm(1.0);
        optimizer.step(&mut model, gradients)?;
        println!("step {step}: loss {:.3}", loss.item::<f32>()?);
    }
    drop(optimizer);

    if args.lora {
        lora::save(&model, &args.out, &args.model)?;
    } else {
        model.save_published(&args.out)?;
        for name in ["config.json", "tokenizer.json"] {
            let copy = args.out.join(name);
            fs::copy(hub::fetch_file(&args.model, name)?, &copy).map_err(|cause| Error::file(&copy, cause))?;
        }
    }
    println!("wrote {}, after a peak of {}", args.out.display(), device.memory_stats().peak_allocated);

    let written = model.generate(&prompt, dtype, GenerateOptions::new(60).sample(0.7, 0))?;
    let all = Vec::from_iter(prompt.into_iter().chain(written).map(i32::cast_unsigned));
    tokenizer.decode(&all, true).map_err(Error::invalid)
}

#[cfg(test)]
#[path = "../tests/examples/llama.rs"]
mod tests;
