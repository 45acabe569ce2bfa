//! Trains a 3-D U-Net of nnU-Net's kind to find balls in generated volumes, and prints each step's time and peak.
//!
//! `cargo run --release --example unet3d -- [--batch 2] [--side 128] [--budget 3GiB] [--device dry]`

use std::time::Instant;

use clap::{Parser, ValueEnum};
use ebbtide::{Error, Result, prelude::*};

/// The channels at each stage. Each stage after the first halves the sides.
const WIDTHS: [usize; 6] = [32, 64, 128, 256, 320, 320];
/// The background, a ball's shell and its core.
const CLASSES: usize = 3;

/// Trains a 3-D U-Net on generated volumes.
#[derive(Parser)]
struct Args {
    /// The volumes in a step.
    #[arg(long, default_value_t = 2)]
    batch: usize,
    /// The voxels along each side. There is a stage for each time that it halves, down to 4.
    #[arg(long, default_value_t = 128)]
    side: usize,
    /// How many steps to take.
    #[arg(long, default_value_t = 10)]
    steps: usize,
    /// The most memory to take on the device, such as 3GiB.
    #[arg(long)]
    budget: Option<Bytes>,
    /// [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Kind>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Cuda,
    Cpu,
    /// Computes nothing, and gives the memory that a GPU would take.
    Dry,
}

#[derive(Module)]
struct Block([(Conv3d, InstanceNorm3d); 2]);

impl Block {
    fn new(inputs: usize, outputs: usize, stride: usize, init: &mut Init) -> Self {
        Self([(inputs, stride), (outputs, 1)].map(|(inputs, stride)| {
            (Conv3d::new(inputs, outputs, 3, init).stride(stride).padding(1), InstanceNorm3d::new(outputs).affine(init))
        }))
    }

    fn forward(&self, x: Tensor) -> Tensor {
        self.0.iter().fold(x, |x, (conv, norm)| norm.forward(conv.forward(x)).leaky_relu(0.01))
    }
}

#[derive(Module)]
struct UNet {
    encoder: Vec<Block>,
    /// From the coarsest stage to the finest.
    decoder: Vec<(ConvTranspose3d, Block)>,
    head: Conv3d,
}

impl UNet {
    fn new(widths: &[usize], init: &mut Init) -> Self {
        let mut encoder = vec![Block::new(1, widths[0], 1, init)];
        encoder.extend(widths.array_windows().map(|&[fine, coarse]| Block::new(fine, coarse, 2, init)));
        let decoder = widths.array_windows().rev().map(|&[fine, coarse]| {
            (ConvTranspose3d::new(coarse, fine, 2, init).stride(2), Block::new(2 * fine, fine, 1, init))
        });
        Self { encoder, decoder: decoder.collect(), head: Conv3d::new(widths[0], CLASSES, 1, init) }
    }

    /// `[N, 1, D, H, W]` to logits `[N, CLASSES, D, H, W]`.
    fn forward(&self, x: Tensor) -> Tensor {
        let (mut x, mut skips) = (self.encoder[0].forward(x), Vec::new());
        for block in &self.encoder[1..] {
            skips.push(x.clone());
            x = block.forward(x);
        }
        for ((grow, block), skip) in self.decoder.iter().zip(skips.into_iter().rev()) {
            x = block.forward(Tensor::cat([grow.forward(x), skip], 1));
        }
        self.head.forward(x)
    }

    fn loss(&self, volumes: Tensor, labels: Tensor) -> Tensor {
        self.forward(volumes).cross_entropy_with(1, labels, CrossEntropyOptions::new())
    }
}

/// Noisy volumes `[batch, 1, side, side, side]` with a ball in each, and the class of each voxel.
fn generate(batch: usize, side: usize, dtype: DType, init: &mut Init) -> (Tensor, Tensor) {
    let places = Tensor::arange(0..side as i32, DType::F32, init.device()) / side as f32 - 0.5;
    let [deep, down, across] = [[side, 1, 1], [1, side, 1], [1, 1, side]]
        .map(|shape| (places.clone().reshape(shape) - init.uniform([batch, 1, 1, 1], 0.2)).powf(2.0));
    let distance = (deep + down + across).sqrt();
    let labels = distance.clone().lt(0.35).cast(DType::I32) + distance.lt(0.2).cast(DType::I32);
    let volumes = labels.clone().cast(DType::F32) + init.normal(labels.shape(), 1.0);
    (volumes.cast(dtype).unsqueeze(1), labels)
}

/// Gives each step's loss, unless the device is dry.
fn train(args: &Args, device: &Device) -> Result<Vec<f32>> {
    let &Args { batch, side, steps, budget, .. } = args;
    if batch == 0 || !(2..=4096).contains(&side) {
        return Err(Error::invalid("--batch must be at least 1, and --side from 2 to 4096"));
    }
    if let Some(budget) = budget {
        device.set_budget(budget)?;
    }
    let halvings = (1..WIDTHS.len()).take_while(|&times| side.is_multiple_of(1 << times) && side >> times >= 4).count();
    let dtype = if device.kind() != DeviceKind::Cpu && device.has_bf16() { DType::BF16 } else { DType::F32 };
    let init = &mut Init::new(device, 0);
    let (mut net, mut optimizer) = (UNet::new(&WIDTHS[..=halvings], init), Sgd::new(0.01).momentum(0.99));
    println!("{} stages on {batch} × {side}³ voxels, in {dtype} on {}", halvings + 1, device.name());

    let mut losses = Vec::new();
    for step in 1..=steps {
        let (volumes, labels) = generate(batch, side, dtype, init);
        device.sync()?;
        device.reset_peak();
        let start = Instant::now();
        let loss = net.loss(volumes, labels);
        let mut gradients = loss.clone().backward()?;
        gradients.clip_norm(12.0);
        optimizer.step(&mut net, gradients)?;
        device.sync()?;
        let (ms, peak) = (start.elapsed().as_secs_f64() * 1e3, device.memory_stats().peak_reserved);
        if device.kind() == DeviceKind::Dry {
            println!("step {step}: peak {peak}");
        } else {
            losses.push(loss.item()?);
            println!("step {step}: loss {:.4}, {ms:.1} ms, peak {peak}", losses[step - 1]);
        }
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = match args.device {
        None => Device::best()?,
        Some(Kind::Cuda) => Device::cuda(0)?,
        Some(Kind::Cpu) => Device::cpu()?,
        Some(Kind::Dry) => Device::dry(),
    };
    train(&args, &device).map(drop)
}

#[cfg(test)]
#[path = "../tests/examples/unet3d.rs"]
mod tests;
