//! Three small cases that show what a process holds, in MiB. Each runs in a process of its own.
//!
//!     cargo run --release --example memory_cases [footprint | empty-cache | inference f32 | inference bf16]

use std::{env, process::Command};

use ebbtide::{
    Error, Result,
    prelude::*,
    vision::{Depth, Image, MaskRcnn, MaskRcnnOptions, ResNet},
};

const CASES: [&str; 4] = ["footprint", "empty-cache", "inference f32", "inference bf16"];

fn main() -> Result<()> {
    let case = env::args().skip(1).collect::<Vec<_>>().join(" ");
    if case.is_empty() {
        return CASES.into_iter().try_for_each(run_apart);
    }
    let device = Device::best()?;
    println!("{case}, on {}", device.name());
    println!(
        "{:<20}{:>11}{:>11}{:>16}{:>15}{:>15}",
        "", "allocated", "reserved", "peak allocated", "peak reserved", "whole process"
    );
    no_grad(|| match case.as_str() {
        "footprint" => footprint(&device),
        "empty-cache" => empty_cache(&device),
        "inference f32" => inference(&device, DType::F32),
        "inference bf16" => inference(&device, DType::BF16),
        _ => Err(Error::invalid(format!("the cases are {CASES:?}"))),
    })
}

fn run_apart(case: &str) -> Result<()> {
    let status =
        env::current_exe().and_then(|program| Command::new(program).arg(case).status()).map_err(Error::invalid)?;
    println!();
    status.success().then_some(()).ok_or(Error::invalid(format!("{case} failed")))
}

fn show(label: &str, device: &Device) -> Result<()> {
    device.sync()?;
    let stats = device.memory_stats();
    let [a, b, c, d] = [stats.allocated, stats.reserved, stats.peak_allocated, stats.peak_reserved].map(Bytes::mib);
    let whole = device.memory_outside_allocator().map_or("-".into(), |outside| format!("{:.0}", b + outside.mib()));
    println!("{label:<20}{a:>11.0}{b:>11.0}{c:>16.0}{d:>15.0}{whole:>15}");
    Ok(())
}

/// ResNet-34 on the device, and then one 224 px image.
fn footprint(device: &Device) -> Result<()> {
    let mut init = Init::new(device, 0);
    let mut model = ResNet::new(Depth::ResNet34, &mut init).with_classifier(1000, &mut init);
    model.set_training(false);
    show("weights loaded", device)?;
    model.forward(init.uniform([1, 3, 224, 224], 1.0)).check()?;
    show("one forward", device)
}

/// A large input through a convolution and two poolings, with the cache emptied after each round.
fn empty_cache(device: &Device) -> Result<()> {
    let mut init = Init::new(device, 0);
    let (conv, pool) = (Conv2d::new(3, 28, 3, &mut init), PoolOptions::new(3).stride(2).padding(1));
    let mut _kept = None;
    for round in 1..=3 {
        let frames = init.normal([512, 3, 224, 224], 1.0);
        let pooled = conv.forward(frames.clone()).max_pool2d(pool).max_pool2d(pool);
        _kept = Some(pooled);
        show(&format!("round {round} forward"), device)?;
        device.empty_cache()?;
        show(&format!("round {round} emptied"), device)?;
    }
    Ok(())
}

/// Mask R-CNN on one 800 px image. With no least score, even random weights give 100 detections.
fn inference(device: &Device, dtype: DType) -> Result<()> {
    let mut init = Init::new(device, 0);
    let model = MaskRcnn::new(MaskRcnnOptions::new(90).dtype(dtype).min_score(0.0), &mut init);
    let images = [Image::new("noise", Tensor::uniform([3, 800, 800], 0.0, 1.0, init.generator(), device))];
    model.detect(&images)?;
    show(&format!("{} detections", model.detect(&images)?[0].len()), device)
}
