//! Burn makes the data, ebbtide trains on it, and Burn scores the result. Run it with `--features burn-flex`.

use burn_tensor::{Device as BurnDevice, Distribution, Int, Tensor as BurnTensor};
use ebbtide::{Result, burn, prelude::*};

/// Points in a square, each labelled with its quarter.
fn batch(count: usize, device: &BurnDevice) -> (BurnTensor<2>, BurnTensor<1, Int>) {
    let points = BurnTensor::<2>::random([count, 2], Distribution::Uniform(-1.0, 1.0), device);
    let is_positive = |axis| points.clone().narrow(1, axis, 1).greater_elem(0.0).int().reshape([count]);
    let quarters = is_positive(0) * 2 + is_positive(1);
    (points, quarters)
}

fn main() -> Result<()> {
    let (device, burn_device) = (Device::best()?, BurnDevice::flex());
    burn_device.seed(0);
    let (mut net, mut optimizer) = (Linear::new(2, 4, &mut Init::new(&device, 0)), AdamW::new(0.1));

    for _ in 0..200 {
        let (points, labels) = batch(64, &burn_device);
        let logits = net.forward(burn::from_data(&points.into_data(), &device)?);
        let loss = logits.cross_entropy(burn::from_data(&labels.into_data(), &device)?);
        optimizer.step(&mut net, loss.backward()?)?;
    }

    let (points, labels) = batch(1000, &burn_device);
    let points = burn::from_data(&points.into_data(), &device)?;
    let logits = BurnTensor::<2>::from_data(burn::to_data(&no_grad(|| net.forward(points)))?, &burn_device);
    let accuracy: f32 = logits.argmax(1).reshape([1000]).equal(labels).float().mean().into_scalar();
    println!("accuracy, as Burn counts it: {:.1}%", 100.0 * accuracy);
    Ok(())
}
