//! What the ranks share besides plain gradients, and what stays each one's own.

use ebbtide::{Error, Result, nn::Weights, parallel::World, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use super::{Body, OTHER_BUCKET, Rank, succeed};
use crate::{
    offloading::{Job, confine},
    support::{MIB, assert_same, random, read},
};

pub fn cases() -> Vec<Case> {
    cases![masks_statistics_odd_weights_and_loss_scales_behave_as_documented, ranks_offload_to_the_same_weights]
}

pub const BODIES: &[Body] = &[
    ("state", |world| {
        [layers, odd_weights, overflow, bad_batches, resumed_masks].iter().try_for_each(|part| part(&world))
    }),
    ("offloading", offloading),
];

fn masks_statistics_odd_weights_and_loss_scales_behave_as_documented(device: &Device) {
    succeed(Rank::start_all("state", 2, device, &[]));
}

fn ranks_offload_to_the_same_weights(device: &Device) {
    succeed(Rank::start_all("offloading", 2, device, &[(OTHER_BUCKET, "512KiB")]));
}

fn offloading(world: World) -> Result<()> {
    let device = world.device();
    let train = || -> Result<Vec<f32>> {
        let (mut job, mut optimizer) = (Job::new(world.rank() as u64, device), AdamW::new(1e-3));
        for _ in 0..3 {
            let gradients = world.backward(&job.weights, job.loss())?;
            optimizer.step(&mut job.weights, gradients)?;
        }
        Ok(job.values())
    };
    let plain = train()?;
    confine(2 * MIB, device)?;
    assert_same(&train()?, &plain, DType::F32, device);
    assert!(device.memory_stats().fetched_from_host.0 > 0);
    Ok(())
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

/// Only rank 1 has a label past the classes, and then a gradient that is not finite.
fn bad_batches(world: &World) -> Result<()> {
    let (device, rank) = (world.device(), world.rank());
    let (mut weight, mut optimizer) = (Param::new(Tensor::zeros([1, 2], DType::F32, device)), Sgd::new(1.0));
    let mut step = |labels: [i32; 2], factors: [f32; 2]| {
        let loss = weight.tensor().cross_entropy(Tensor::from_slice(&[labels[rank]], [1], device)) * factors[rank];
        let gradients = world.backward(&weight, loss)?;
        optimizer.step(&mut weight, gradients)
    };
    assert!(step([0, 2], [1.0; 2]).unwrap_err().to_string().contains("the label 2 is past an axis of 2"));
    assert!(matches!(step([0; 2], [1.0, f32::NAN]), Err(Error::NotFinite(_))));
    step([0; 2], [1.0; 2])?;
    assert_close(&weight.tensor(), &[0.5, -0.5], 1e-6);
    let picked = weight.tensor().select_rows(Tensor::from_slice(&[rank as i32], [1], device));
    assert!(world.all_reduce(picked).unwrap_err().to_string().contains("the index 1 is past an axis of 1"));
    assert_close(&world.all_reduce(Tensor::ones([40_001], DType::F16, device).sum_all())?, &[80_002.0], 0.0);
    Ok(())
}

/// Each rank loads what another has saved, and goes on with its own masks.
fn resumed_masks(world: &World) -> Result<()> {
    let (device, rank, folder) = (world.device(), world.rank() as u64, tempfile::tempdir().unwrap());
    let path = folder.path().join("state.safetensors");
    let new =
        |seed| (Param::new(Tensor::ones([64], DType::F32, device)), Dropout::new(0.5, &mut Init::new(device, seed)));
    let mask = |net: &(Param, Dropout)| net.1.forward(net.0.tensor());
    let (own, others, resumed) = (new(rank), new(1 - rank), new(rank));
    for net in [&own, &others] {
        world.backward(net, mask(net).sum_all())?;
    }
    Sgd::new(0.1).save(&others, &path, &[])?;
    Sgd::new(0.1).load(&resumed, &Weights::open(&path)?)?;
    assert_eq!(read(&mask(&resumed)), read(&mask(&own)));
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
        let loss = weight.tensor().cast(DType::F16).sum_all().cast(DType::F32) * [0.5, 1.5][world.rank()];
        let gradients = world.backward(&weight, scale.scale(loss))?;
        scale.unscale(gradients).map(|gradients| gradients.map(|it| read(it.get(&weight).unwrap())))
    };
    assert_eq!([step()?, step()?], [None, Some(vec![1.0])]);
    Ok(())
}
