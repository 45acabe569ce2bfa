//! What the ranks share besides plain gradients, and what stays each one's own.

use ebbtide::{Result, parallel::World, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use super::{Body, Rank, succeed};
use crate::support::{random, read};

pub fn cases() -> Vec<Case> {
    cases![masks_statistics_odd_weights_and_loss_scales_behave_as_documented]
}

pub const BODIES: &[Body] =
    &[("state", |world| layers(&world).and_then(|()| odd_weights(&world)).and_then(|()| overflow(&world)))];

fn masks_statistics_odd_weights_and_loss_scales_behave_as_documented(device: &Device) {
    succeed(Rank::start_all("state", 2, device, &[]));
}

#[derive(Module)]
struct Layers {
    norm: BatchNorm2d,
    dropout: Dropout,
}

fn layers(world: &World) -> Result<()> {
    let (device, rank) = (world.device(), world.rank());
    let init = &mut Init::new(device, rank as u64);
    let net = Layers { norm: BatchNorm2d::new(1, init), dropout: Dropout::new(0.5, init) };
    drop(net.norm.forward(Tensor::full([2, 1, 2, 2], 10.0 * (rank + 1) as f64, DType::F32, device)));
    assert_close(&net.norm.running_mean.tensor(), &[(rank + 1) as f32], 1e-5);
    world.broadcast(&net)?;
    assert_close(&net.norm.running_mean.tensor(), &[1.0], 1e-5);

    // A kept element is 2, so a sum of 2 was kept on one rank alone.
    let kept = net.dropout.forward(Tensor::ones([64], DType::F32, device));
    assert!(read(&world.all_reduce(kept)?).contains(&2.0));
    Ok(())
}

/// Without axes, without elements, in 16 bits, and transposed and larger than a bucket.
fn odd_weights(world: &World) -> Result<()> {
    let device = world.device();
    let weights = [
        Tensor::ones([], DType::F32, device),
        Tensor::ones([0, 3], DType::F32, device),
        Tensor::ones([3, 1, 5], DType::BF16, device),
        Tensor::ones([30, 20], DType::F32, device).transpose(0, 1),
    ]
    .map(Param::new);
    world.broadcast(&weights)?;
    let slope = |weight: &Param| random(weight.tensor().shape(), 0, device);
    let terms = weights.iter().map(|weight| (weight.tensor().cast(DType::F32) * slope(weight)).sum_all());
    let gradients = world.backward(&weights, terms.reduce(|a, b| a + b).unwrap() * (2 * world.rank()) as f32)?;
    for weight in &weights {
        let (gradient, dtype) = (gradients.get(weight).unwrap(), weight.tensor().dtype());
        assert_eq!((gradient.dtype(), read(gradient)), (dtype, read(&slope(weight).cast(dtype))));
    }
    Ok(())
}

/// Only rank 1's gradient passes `f16`'s range, and only at the first factor.
fn overflow(world: &World) -> Result<()> {
    let (weight, mut scale) = (Param::new(Tensor::ones([1], DType::F32, world.device())), LossScale::new());
    let mut step = || {
        let loss = weight.tensor().cast(DType::F16).cast(DType::F32).sum_all() * [0.5, 1.5][world.rank()];
        let gradients = world.backward(&weight, scale.scale(loss))?;
        scale.unscale(gradients).map(|gradients| gradients.map(|it| read(it.get(&weight).unwrap())))
    };
    assert_eq!([step()?, step()?], [None, Some(vec![1.0])]);
    Ok(())
}
