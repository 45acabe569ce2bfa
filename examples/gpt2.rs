//! Fine-tunes distilgpt2 on a text file within a memory budget, and prints a sample of what it then writes.
//!
//! `cargo run --release --example gpt2 -- FILE [STEPS] [MODEL]`, where `MODEL` is a name on the Hugging Face Hub, or a
//! folder with `config.json`, `tokenizer.json` and `model.safetensors`.

use std::{fs, path::Path};

use ebbtide::language::{Gpt2, Gpt2Config};
use ebbtide::vision::data::hub;
use ebbtide::{Error, Result, prelude::*};
use tokenizers::Tokenizer;

const USAGE: &str = "usage: gpt2 FILE [STEPS] [MODEL]";
const BUDGET: &str = "1.5GiB";
const BATCH: usize = 8;
const LENGTH: usize = 256;

/// The file's text, whichever system wrote it.
fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    let text = str::from_utf8(&bytes).map_err(|cause| Error::file(path, format!("it is not UTF-8 text: {cause}")))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.trim().is_empty() { Err(Error::file(path, "it holds no text")) } else { Ok(text) }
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
    let steps =
        arguments.next().map_or(Some(100), |steps| steps.to_str()?.parse().ok()).ok_or(Error::invalid(USAGE))?;
    let name = arguments.next().unwrap_or("distilbert/distilgpt2".into());

    let (text, vocabulary) = (read_text(path.as_ref())?, hub::fetch_file(&name, "tokenizer.json")?);
    let mut tokenizer = Tokenizer::from_file(&vocabulary).map_err(|cause| Error::file(&vocabulary, cause))?;
    // A tokenizer that was saved after use remembers a length, and would cut or pad the whole text to it.
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| Error::file(&vocabulary, cause))?;
    let encode = |text: &str| -> Result<Vec<i32>> {
        let encoded = tokenizer.encode_fast(text, false).map_err(Error::invalid)?;
        Ok(encoded.get_ids().iter().map(|token| token.cast_signed()).collect())
    };
    let tokens = encode(&text)?;
    if tokens.len() <= LENGTH {
        return Err(Error::file(path, format!("it is too short: {} tokens, of {} needed", tokens.len(), LENGTH + 1)));
    }

    let device = Device::best()?;
    let dtype = if device.kind() == DeviceKind::Cuda && device.has_bf16() { DType::BF16 } else { DType::F32 };
    let config = Gpt2Config::open(hub::fetch_file(&name, "config.json")?)?;
    if config.context < LENGTH {
        return Err(Error::file(name, format!("it takes {} tokens at a time, of {LENGTH} needed", config.context)));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocabulary) {
        let cause = format!("it gives token {token}, and the model knows only {} tokens", config.vocabulary);
        return Err(Error::file(vocabulary, cause));
    }
    let mut model = Gpt2::new(config, &mut Init::new(&device, 0));
    model.load_published(hub::fetch(&name)?)?;
    device.set_budget(BUDGET.parse()?)?;
    println!("{} tokens, in {dtype} on {}", tokens.len(), device.name());

    let (mut optimizer, mut generator) = (AdamW::new(5e-5), Generator::new(0));
    for step in 1..=steps {
        let starts = (0..BATCH).map(|_| generator.next_u64() as usize % (tokens.len() - LENGTH));
        let batch: Vec<_> = starts.flat_map(|start| &tokens[start..=start + LENGTH]).copied().collect();
        let batch = Tensor::from_slice(&batch, [BATCH, LENGTH + 1], &device);
        let loss = model.loss(batch.clone().slice(1, ..LENGTH), batch.slice(1, 1..), dtype);
        let mut gradients = loss.clone().backward()?;
        gradients.clip_norm(1.0);
        optimizer.step(&mut model, gradients)?;
        println!("step {step}: loss {:.3}", loss.item::<f32>()?);
    }
    println!("peak {} of a budget of {BUDGET}", device.memory_stats().peak_allocated);

    let written = sample(&model, encode("The")?, dtype, &device)?;
    println!("{}", tokenizer.decode(&written, false).map_err(Error::invalid)?);
    Ok(())
}
