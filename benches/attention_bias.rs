//! Attention with a learned bias, forward and backward. `scripts/bench_attention.py` is PyTorch's side.
//!
//!     cargo bench --bench attention_bias

use std::time::Instant;

use ebbtide::{Result, prelude::*};

const BATCH: usize = 2;
const HEADS: usize = 12;
const TOKENS: usize = 8192;
const WARM_UP_STEPS: usize = 3;
const STEPS: usize = 11;

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let init = &mut Init::new(&device, 0).dtype(DType::BF16);
    for width in [64, 128] {
        let [q, k, v] = [(); 3].map(|()| init.normal([BATCH, HEADS, TOKENS, width], 1.0).cast(DType::BF16).tracked());
        let bias = init.normal([1, HEADS, TOKENS, TOKENS], 1.0).cast(DType::BF16);
        for (name, bias) in [("fixed", bias.clone()), ("learned", bias.tracked())] {
            let step = || {
                let options = AttentionOptions::new().bias(bias.clone());
                q.clone().attention(k.clone(), v.clone(), options).sum_all().backward().map(drop)
            };
            device.empty_cache()?;
            device.reset_peak();
            let mut times = Vec::new();
            for _ in 0..WARM_UP_STEPS + STEPS {
                let start = Instant::now();
                step()?;
                device.sync()?;
                times.push(start.elapsed());
            }
            times[WARM_UP_STEPS..].sort();
            let (median, peak) = (times[WARM_UP_STEPS + STEPS / 2], device.memory_stats().peak_reserved);
            println!("heads of {width}, a {name} bias: {median:.2?}, {peak}");
        }
    }
    Ok(())
}
