//! Runs one Mask R-CNN step under `no_grad`, plain, checkpointed and within a budget, and compares memory, time and
//! gradients. It also draws the three training steps in `compare_memory.svg`.
//!
//!     cargo run --release --example compare_memory

use std::{fs, time::Instant};

use ebbtide::{
    Error, Result, Timeline,
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions},
};

const CLASSES: usize = 90;
const OBJECTS: usize = 10;
const CHART: &str = "compare_memory.svg";

fn main() -> Result<()> {
    let mut device = Device::best()?;
    if device.kind() != DeviceKind::Cuda {
        println!("There is no GPU, so this measures a small batch on the CPU, and then predicts a large one.\n");
        compare(&device, 1, 320, DType::F32, "416MiB".parse()?)?;
        device = Device::dry();
    }
    let dtype = if device.kind() == DeviceKind::Cuda { device.preferred_dtype() } else { DType::BF16 };
    let chart = compare(&device, 36, 800, dtype, "5GiB".parse()?)?;
    fs::write(CHART, chart).map_err(|cause| Error::file(CHART, cause))?;
    println!("wrote {CHART}");
    Ok(())
}

/// Prints a table, and gives a chart.
fn compare(device: &Device, images: usize, size: usize, dtype: DType, budget: Bytes) -> Result<String> {
    let is_real = device.kind() != DeviceKind::Dry;
    let source = if is_real { format!("measured on {}", device.name()) } else { "predicted by the dry device".into() };
    println!("batch {images} at {size} px in {dtype}, {source}");
    println!("{:<20}{:>16}{:>15}{:>10}{:>24}", "", "peak allocated", "peak reserved", "time", "gradient's difference");

    let mut init = Init::new(device, 0);
    // The dry device cannot count mask RoIs. With random weights a real batch of 36 has about this many.
    let options = MaskRcnnOptions::new(CLASSES).size(size).dtype(dtype).dry_mask_rois(420);
    let mut model = MaskRcnn::new(options, &mut init);
    let batch = Batch::random(images, size, OBJECTS, CLASSES, init.generator(), device);
    // The same seed each time, so that every mode samples the same anchors and RoIs.
    let loss = |model: &MaskRcnn| model.losses(&batch, &mut Generator::new(1)).map(|losses| losses.total());

    println!("{:<20}{}", "no_grad", measure(device, || no_grad(|| loss(&model)?.check()))?.0);
    let budgeted = format!("budget {budget}");
    let (mut timelines, mut plain) = (Vec::new(), None);
    for mode in ["plain", "checkpointed", &budgeted] {
        model.set_checkpointed(mode == "checkpointed");
        if mode == budgeted {
            device.set_budget(budget)?;
        }
        let (row, gradients, timeline) = measure(device, || loss(&model)?.backward())?;
        let mut difference = "-".to_string();
        if is_real {
            // On the host, so that they do not count towards the next peak.
            let values = flatten(&model, &gradients)?;
            difference = format!("{:.1e}", relative_distance(&values, plain.get_or_insert_with(|| values.clone())));
        }
        println!("{mode:<20}{row}{difference:>24}");
        timelines.push((mode, timeline));
    }
    println!();
    Ok(Timeline::chart(&timelines.iter().map(|(mode, timeline)| (*mode, timeline)).collect::<Vec<_>>()))
}

/// Times the second run, since the first builds plans and grows the cache. A third gives the timeline.
fn measure<T>(device: &Device, step: impl Fn() -> Result<T>) -> Result<(String, T, Timeline)> {
    device.empty_cache()?;
    device.reset_peak();
    step().and(device.sync())?;
    let started = Instant::now();
    step().and(device.sync())?;
    let elapsed = started.elapsed();
    let (result, timeline) = device.timeline(&step)?;
    let time = if timeline.predicted { "-".into() } else { format!("{} ms", elapsed.as_millis()) };
    let stats = device.memory_stats();
    Ok((format!("{:>16}{:>15}{time:>10}", stats.peak_allocated, stats.peak_reserved), result, timeline))
}

fn flatten(model: &MaskRcnn, gradients: &Gradients) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for gradient in model.parameters().iter().filter_map(|(_, param)| gradients.get(param)) {
        values.extend(gradient.to_vec::<f32>()?);
    }
    Ok(values)
}

fn relative_distance(values: &[f32], plain: &[f32]) -> f64 {
    let difference: f64 = values.iter().zip(plain).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (difference / plain.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}
