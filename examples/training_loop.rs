//! Trains a small network to tell which way the stripes in a noisy image run.

use ebbtide::{Result, prelude::*};
use indicatif::{ProgressBar, ProgressStyle};

const STEPS: usize = 200;
const SIDE: usize = 16;
const DIRECTIONS: usize = 6;

#[derive(Module)]
struct Net {
    convs: [Conv2d; 2],
    norms: [BatchNorm2d; 2],
    dropout: Dropout,
    head: Linear,
}

impl Net {
    fn new(init: &mut Init) -> Self {
        let convs = [(1, 16), (16, 32)].map(|(from, to)| Conv2d::new(from, to, 3, init).stride(2).without_bias());
        let norms = [16, 32].map(|channels| BatchNorm2d::new(channels, init));
        Self { convs, norms, dropout: Dropout::new(0.1, init), head: Linear::new(32, DIRECTIONS, init) }
    }

    fn forward(&self, images: Tensor) -> Tensor {
        let block = |x, (conv, norm): (&Conv2d, _)| conv.forward_with(x, Epilogue::new().norm(norm).relu());
        // Only the images are kept for backward, which makes the maps again.
        let features = checkpoint(|| self.convs.iter().zip(&self.norms).fold(images, block).mean([2, 3]));
        self.head.forward(self.dropout.forward(features))
    }

    fn accuracy(&mut self, (images, labels): &(Tensor, Tensor)) -> Result<f32> {
        self.set_training(false);
        let logits = no_grad(|| self.forward(images.clone()));
        self.set_training(true);
        logits.argmax(1).eq(labels.clone()).mean_all().item()
    }
}

fn batch(count: usize, generator: &mut Generator, device: &Device) -> (Tensor, Tensor) {
    let labels: Vec<_> = (0..count).map(|_| (generator.next_u64() % DIRECTIONS as u64) as i32).collect();
    let mut pixels = Vec::new();
    for &label in &labels {
        let (down, across) = (label as f32 * std::f32::consts::PI / DIRECTIONS as f32).sin_cos();
        let phase = (generator.next_u64() % 628) as f32 / 100.0;
        pixels.extend((0..SIDE * SIDE).map(|i| ((i / SIDE) as f32 * down + (i % SIDE) as f32 * across + phase).sin()));
    }
    let noise = Tensor::normal([count, 1, SIDE, SIDE], 0.0, 1.0, generator, device);
    (Tensor::from_slice(&pixels, noise.shape(), device) + noise, Tensor::from_slice(&labels, [count], device))
}

fn main() -> Result<()> {
    let device = Device::best()?;
    println!("training on {}", device.name());
    let (mut net, mut generator) = (Net::new(&mut Init::new(&device, 0)), Generator::new(1));
    let held_out = batch(512, &mut generator, &device);
    println!("accuracy before: {:.1}%", 100.0 * net.accuracy(&held_out)?);

    let (mut optimizer, schedule) = (AdamW::new(0.01), Schedule::cosine(0.01, STEPS).warm_up(STEPS / 10));
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(STEPS as u64).with_style(style);
    for step in 0..STEPS {
        let (images, labels) = batch(64, &mut generator, &device);
        let loss = net.forward(images).cross_entropy(labels);
        bar.set_message(format!("loss {:.3}", loss.item::<f32>()?));
        optimizer.set_lr(schedule.at(step));
        optimizer.step(&mut net, loss.backward()?)?;
        bar.inc(1);
    }
    bar.finish();

    println!("accuracy after: {:.1}%", 100.0 * net.accuracy(&held_out)?);
    println!("{}", device.memory_summary());
    Ok(())
}
