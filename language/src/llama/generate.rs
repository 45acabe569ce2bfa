use ebbtide_autograd::{Generator, KvCache, Tensor, no_grad};
use ebbtide_device::{DType, Error, Result};

use super::Llama;

/// How [`Llama::generate`] writes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: usize,
    temperature: f32,
    seed: u64,
}

impl GenerateOptions {
    /// Up to this many new tokens, each the likeliest one.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, temperature: 0.0, seed: 0 }
    }

    /// Draws each token from the softmax of the logits over `temperature`. At 0 it takes the likeliest.
    #[track_caller]
    pub fn sample(self, temperature: f32, seed: u64) -> Self {
        let fits = temperature >= 0.0 && temperature.is_finite();
        assert!(fits, "sampling needs a finite temperature of at least 0, got {temperature}");
        Self { temperature, seed, ..self }
    }
}

impl Llama {
    /// The tokens that follow `prompt`, computed in `dtype`. It stops after one of the config's `end_tokens`, or when
    /// the context is full. Keys and values are cached, so each token is one pass of one position.
    ///
    /// It is an error if the prompt is empty or leaves no room in the context, or if a logit is not finite.
    pub fn generate(&self, prompt: &[i32], dtype: DType, options: GenerateOptions) -> Result<Vec<i32>> {
        let (length, context) = (prompt.len(), self.config.context);
        if !(1..context).contains(&length) {
            let most = context.saturating_sub(1);
            return Err(Error::invalid(format!("the prompt has {length} tokens, and this Llama takes 1 to {most}")));
        }
        let (mut caches, mut generator) = (vec![KvCache::new(); self.blocks.len()], Generator::new(options.seed));
        let mut written = Vec::new();
        while written.len() < options.max_tokens.min(context - length) {
            let unread = written.last().map_or(prompt, std::slice::from_ref);
            let token = draw(&self.next_logits(unread, dtype, &mut caches)?, options.temperature, &mut generator)?;
            written.push(token);
            if self.config.end_tokens.contains(&token) {
                break;
            }
        }
        Ok(written)
    }

    fn next_logits(&self, tokens: &[i32], dtype: DType, caches: &mut [KvCache]) -> Result<Vec<f32>> {
        let row = Tensor::from_slice(tokens, [1, tokens.len()], self.head.tensor().device());
        no_grad(|| self.project(self.features(row, dtype, caches).slice(1, tokens.len() - 1..))).to_vec()
    }
}

fn draw(logits: &[f32], temperature: f32, generator: &mut Generator) -> Result<i32> {
    if let Some(logit) = logits.iter().find(|logit| !logit.is_finite()) {
        return Err(Error::invalid(format!("the model gave a logit of {logit}: it has diverged, or f16 overflowed")));
    }
    // The largest logit after Gumbel noise is a draw from their softmax.
    let mut noise = || {
        if temperature == 0.0 {
            return 0.0;
        }
        let uniform = ((generator.next_u64() >> 12) as f64 + 0.5) / (1_u64 << 52) as f64;
        -(-uniform.ln()).ln() * f64::from(temperature)
    };
    let scores = (0..).zip(logits).map(|(token, &logit)| (token, f64::from(logit) + noise()));
    Ok(scores.fold((0, f64::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best }).0)
}
