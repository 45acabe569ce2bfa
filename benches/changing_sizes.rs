//! What it costs when the image size and the number of objects change at every step.
//!
//!     cargo bench --bench changing_sizes
//!
//! It times the same eight batches twice: each repeated on its own, and all in turn.

use std::time::Instant;

use ebbtide::{
    Result,
    prelude::*,
    vision::{Batch, Image, MaskRcnn, MaskRcnnOptions, data::Mask},
};

const IMAGES: usize = 36;
const ROUNDS: usize = 4;
/// Height, width and objects an image.
const BATCHES: [[usize; 3]; 8] = [
    [800, 800, 10],
    [800, 1056, 3],
    [1184, 800, 25],
    [800, 864, 7],
    [992, 800, 14],
    [800, 1312, 5],
    [800, 928, 40],
    [1088, 800, 1],
];

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let mut init = Init::new(&device, 0);
    let mut model = MaskRcnn::new(MaskRcnnOptions::new(90).dtype(DType::BF16), &mut init);
    let mut optimizer = Sgd::new(1e-4).momentum(0.9);
    let batches = BATCHES.map(|[height, width, objects]| random_batch([width, height], objects, &mut init));

    let mut seconds = |batch: &Batch| -> Result<f64> {
        let started = Instant::now();
        let gradients = model.losses(batch, init.generator())?.total().backward()?;
        optimizer.step(&mut model, gradients).and(device.sync())?;
        Ok(started.elapsed().as_secs_f64())
    };
    let mut fixed = 0.0;
    for batch in &batches {
        (0..3).try_for_each(|_| seconds(batch).map(drop))?;
        fixed += (0..ROUNDS).map(|_| seconds(batch)).sum::<Result<f64>>()?;
    }
    let changing = batches.iter().cycle().take(ROUNDS * batches.len()).map(seconds).sum::<Result<f64>>()?;
    let [fixed_ms, changing_ms] = [fixed, changing].map(|total| total * 1e3 / (ROUNDS * batches.len()) as f64);
    println!("fixed {fixed_ms:.1} ms, changing {changing_ms:.1} ms a step: {:.3}×", changing / fixed);
    Ok(())
}

/// The objects of a square random batch, on larger images.
fn random_batch(size: [usize; 2], objects: usize, init: &mut Init) -> Batch {
    let device = init.device().clone();
    let mut batch = Batch::random(IMAGES, 800, objects, 90, init.generator(), &device);
    for image in &mut batch.images {
        *image = Image::new(image.name(), Tensor::uniform([3, size[1], size[0]], 0.0, 1.0, init.generator(), &device));
    }
    for mask in batch.targets.iter_mut().flat_map(|target| &mut target.masks) {
        *mask = Mask::from_fn(size, mask.window(), |x, y| mask.get(x, y));
    }
    batch
}
