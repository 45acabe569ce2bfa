//! Runs one Mask R-CNN step under `no_grad`, plain and checkpointed, and compares memory, time and gradients.
//!
//!     cargo run --release --example compare_memory

use std::time::Instant;

use ebbtide::{
    Result,
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions},
};

const CLASSES: usize = 90;
const OBJECTS: usize = 10;

fn main() -> Result<()> {
    let device = Device::best()?;
    if device.kind() == DeviceKind::Cuda {
        return compare(&device, 36, 800, DType::BF16);
    }
    println!("There is no GPU, so this measures a small batch on the CPU, and then predicts a large one.\n");
    compare(&device, 2, 320, DType::F32)?;
    println!();
    compare(&Device::dry(), 36, 800, DType::BF16)
}

fn compare(device: &Device, images: usize, size: usize, dtype: DType) -> Result<()> {
    let is_real = device.kind() != DeviceKind::Dry;
    let source = if is_real { format!("measured on {}", device.name()) } else { "predicted by the dry device".into() };
    println!("{images} images of {size} px in {dtype}, {source}");
    println!("{:<14}{:>16}{:>16}{:>12}", "", "peak allocated", "peak reserved", "time");

    let mut init = Init::new(device, 0);
    // The dry device cannot count mask RoIs. With random weights a real batch of 36 has about this many.
    let options = MaskRcnnOptions::new(CLASSES).size(size).dtype(dtype).dry_mask_rois(420);
    let mut model = MaskRcnn::new(options, &mut init);
    let batch = Batch::random(images, size, OBJECTS, CLASSES, init.generator(), device);
    // The same seed each time, so that every mode samples the same anchors and RoIs.
    let loss = |model: &MaskRcnn| model.losses(&batch, &mut Generator::new(1)).map(|losses| losses.total());

    measure("no_grad", device, || no_grad(|| loss(&model)?.check()))?;
    let plain = measure("plain", device, || loss(&model)?.backward())?;
    // To the host, so that they do not count towards the next peak.
    let plain = is_real.then(move || plain).map(|plain| flatten(&model, &plain)).transpose()?;
    model.set_checkpointed(true);
    let checkpointed = measure("checkpointed", device, || loss(&model)?.backward())?;

    if let Some(plain) = plain {
        let checkpointed = flatten(&model, &checkpointed)?;
        let difference: f64 = plain.iter().zip(checkpointed).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        let norm: f64 = plain.iter().map(|&a| f64::from(a).powi(2)).sum();
        println!(
            "the checkpointed gradient differs from the plain one by {:.1e} of its norm",
            (difference / norm).sqrt()
        );
    }
    Ok(())
}

/// Prints a row of the table. It times the second run, since the first builds plans and grows the cache.
fn measure<T>(mode: &str, device: &Device, step: impl Fn() -> Result<T>) -> Result<T> {
    device.empty_cache()?;
    device.reset_peak();
    step()?;
    device.sync()?;
    let started = Instant::now();
    let result = step()?;
    device.sync()?;
    let time =
        if device.kind() == DeviceKind::Dry { "-".into() } else { format!("{} ms", started.elapsed().as_millis()) };
    let stats = device.memory_stats();
    println!("{mode:<14}{:>16}{:>16}{time:>12}", stats.peak_allocated, stats.peak_reserved);
    Ok(result)
}

fn flatten(model: &MaskRcnn, gradients: &Gradients) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for gradient in model.parameters().iter().filter_map(|(_, param)| gradients.get(param)) {
        values.extend(gradient.to_vec::<f32>()?);
    }
    Ok(values)
}
