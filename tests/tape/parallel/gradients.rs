//! Each rank checks the averaged gradients against one process's, which it computes itself on the whole batch.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use ebbtide::{Error, Result, op::TapeEntry, parallel::World, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use super::{BUCKET, Body, Rank, succeed};
use crate::support::{KIB, allocated, evicted, leave_room, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        two_ranks_train_as_one_process_with_twice_the_batch,
        ranks_may_differ_in_graphs_and_parts,
        buckets_are_exchanged_before_backward_ends,
        a_rank_out_of_memory_leaves_all_in_step,
        blocks_move_and_are_evicted_while_buckets_are_sent,
    ]
}

pub const BODIES: &[Body] =
    &[("train", train), ("differ", differ), ("overlap", overlap), ("run_out", run_out), ("squeeze", squeeze)];

/// The convolution and the body are each larger than a bucket, and the rest share.
#[derive(Module)]
pub struct Net {
    conv: Conv2d,
    body: Linear,
    tied: [Linear; 2],
    extra: Linear,
    unused: Linear,
    head: Linear,
}

impl Net {
    pub fn new(seed: u64, device: &Device) -> Self {
        let init = &mut Init::new(device, seed);
        let (tied, mut twin) = (Linear::new(8, 8, init), Linear::new(8, 8, init));
        twin.weight = tied.weight.clone();
        let [body, extra, unused, head] =
            [(128, 8), (8, 8), (8, 8), (8, 3)].map(|(from, to)| Linear::new(from, to, init));
        Self { conv: Conv2d::new(8, 8, 3, init), body, tied: [tied, twin], extra, unused, head }
    }

    fn loss_of(&self, (images, labels): (Tensor, Tensor), with_extra: bool) -> Tensor {
        let x = checkpoint(|| self.body.forward(self.conv.forward(images).tanh().flatten(1)));
        let x = self.tied.iter().fold(x, |x, layer| layer.forward(x).tanh());
        self.head.forward(if with_extra { self.extra.forward(x) } else { x }).cross_entropy(labels)
    }

    pub fn loss(&self, batch: (Tensor, Tensor)) -> Tensor {
        self.loss_of(batch, false)
    }
}

/// Some of a step's eight images.
pub fn batch(step: u64, first: usize, count: usize, device: &Device) -> (Tensor, Tensor) {
    let labels = Vec::from_iter((first..first + count).map(|image| ((image as u64 * 5 + step) % 3) as i32));
    (random([8, 8, 6, 6], step, device).narrow(0, first, count), Tensor::from_slice(&labels, [count], device))
}

#[track_caller]
fn assert_same(model: &dyn Module, actual: &Gradients, expected: &Gradients) {
    for (name, param) in model.parameters() {
        assert_eq!(actual.get(&param).is_some(), expected.get(&param).is_some(), "{name}");
        actual
            .get(&param)
            .zip(expected.get(&param))
            .inspect(|(actual, expected)| assert_close(actual, &read(expected), 1e-4));
    }
}

fn two_ranks_train_as_one_process_with_twice_the_batch(device: &Device) {
    let said = succeed(Rank::start_all("train", 2, device, &[]));
    let weights = |rank: usize| said[rank].lines().find(|line| line.starts_with("weights")).unwrap();
    assert_eq!(weights(0), weights(1));
}

fn train(world: World) -> Result<()> {
    let (device, rank) = (world.device(), world.rank());
    let (mut net, mut optimizer) = (Net::new(rank as u64, device), AdamW::new(0.01));
    world.broadcast(&net)?;
    assert_eq!(read(&net.conv.weight.tensor()), read(&Net::new(0, device).conv.weight.tensor()));
    for step in 0..5 {
        let (whole, own) = (net.loss(batch(step, 0, 8, device)), net.loss(batch(step, 4 * rank, 4, device)));
        assert_close(&(world.all_reduce(own.clone())? * 0.5), &read(&whole), 1e-4);
        let gradients = world.backward(&net, own)?;
        assert_same(&net, &gradients, &whole.backward()?);
        optimizer.step(&mut net, gradients)?;
    }
    let weights = net.parameters().into_iter().flat_map(|(_, param)| read(&param.tensor()));
    println!("weights {:x?}", Vec::from_iter(weights.map(f32::to_bits)));
    device.sync()
}

fn ranks_may_differ_in_graphs_and_parts(device: &Device) {
    succeed(Rank::start_all("differ", 3, device, &[]));
}

/// Rank 0 uses `extra` only in its first part, rank 1 in its only one, and rank 2 not at all.
fn differ(world: World) -> Result<()> {
    let (device, net) = (world.device(), Net::new(0, world.device()));
    let part = |index: usize| net.loss_of(batch(0, 2 * index, 2, device), index.is_multiple_of(2));
    let expected = ((0..4).map(part).reduce(|a, b| a + b).unwrap() * (1.0 / 3.0)).backward()?;
    let earlier = if world.rank() == 0 { part(0).backward()? } else { Gradients::default() };
    assert_same(&net, &world.backward_onto(&net, part(world.rank() + 1), earlier)?, &expected);

    let counts = Tensor::from_slice(&[world.rank() as i32, 7, 1 << 24 | 1, -1], [2, 2], device).transpose(0, 1);
    assert_eq!(world.all_reduce(counts)?.to_vec::<i32>()?, [3, 3 << 24 | 3, 21, -3]);
    assert_eq!(read(&world.all_reduce(Tensor::ones([BUCKET.0], DType::BF16, device))?), [3.0; BUCKET.0]);
    assert_eq!(world.all_reduce(Tensor::ones([0, 2], DType::F32, device))?.dims(), [0, 2]);
    assert_eq!([world.any(world.rank() == 2)?, world.any(false)?], [true, false]);
    device.sync()
}

fn buckets_are_exchanged_before_backward_ends(device: &Device) {
    succeed(Rank::start_all("overlap", 2, device, &[]));
}

/// Backward stands still before the convolution until buckets of the later layers have been summed.
fn overlap(world: World) -> Result<()> {
    let (world, started) = (Arc::new(world), Instant::now());
    let (net, before, watched) = (Net::new(0, world.device()), world.exchanged(), world.clone());
    let features = net.conv.forward(batch(0, 0, 4, world.device()).0);
    let gated = TapeEntry::new([&features]).record(features, move |dy, slots| {
        while watched.exchanged() < before + 2 {
            assert!(started.elapsed() < Duration::from_secs(45), "no bucket was exchanged within backward");
            thread::sleep(Duration::from_millis(1));
        }
        slots.add(0, dy);
    });
    let gradients = world.backward(&net, net.head.forward(net.body.forward(gated.flatten(1))).sum_all())?;
    assert!(gradients.get(&net.conv.weight).is_some() && world.exchanged() > before + 2);
    Ok(())
}

fn a_rank_out_of_memory_leaves_all_in_step(device: &Device) {
    succeed(Rank::start_all("run_out", 2, device, &[]));
}

/// Each allocation of a step fails in turn, on one rank or the other.
fn run_out(world: World) -> Result<()> {
    let (device, net) = (world.device(), Net::new(0, world.device()));
    let (expected, own) = (net.loss(batch(0, 0, 8, device)).backward()?, batch(0, 4 * world.rank(), 4, device));
    let before = allocated(device);
    for failing in 0.. {
        let fails_here = failing % 2 == world.rank();
        // A chain that finds no room tries once more, op by op.
        device.fail_allocations(failing..failing + 2 * usize::from(fails_here));
        let loss = net.loss(own.clone());
        let outcome = world.backward(&net, loss.clone());
        device.fail_allocations(0..0);
        drop(loss);
        match outcome {
            Ok(gradients) => {
                assert!(failing > 20, "a step has more than {failing} allocations");
                assert_same(&net, &gradients, &expected);
                break;
            }
            Err(Error::OutOfMemory(_)) if fails_here => {}
            Err(Error::RankFailed { rank, cause, .. }) if rank == failing % 2 => {
                assert!(cause.contains("out of memory"))
            }
            Err(other) => return Err(other),
        }
        assert_eq!(allocated(device), before, "allocation {failing} failed, and left memory behind");
    }
    Ok(())
}

fn blocks_move_and_are_evicted_while_buckets_are_sent(device: &Device) {
    succeed(Rank::start_all("squeeze", 2, device, &[]));
}

/// After each layer's rule, all blocks slide together. The 24 layers would save 6 MiB, and have room for half.
fn squeeze(world: World) -> Result<()> {
    const WIDTH: usize = 256;
    let device = world.device();
    crate::support::op_by_op(device);
    let scales = Vec::from_iter((0..24).map(|seed| Param::new(random([WIDTH], seed, device) * 0.2 + 1.5)));
    let loss = |x: &Tensor| {
        let layer = |x: Tensor, scale: &Param| {
            let y = (x * scale.tensor()).tanh();
            TapeEntry::new([&y]).record(y, |dy, slots| {
                dy.device().empty_cache().unwrap();
                slots.add(0, dy);
            })
        };
        scales.iter().fold(x.clone(), layer).mean_all()
    };
    let inputs = [100, 101].map(|seed| random([256, WIDTH], seed, device));
    let expected = ((loss(&inputs[0]) + loss(&inputs[1])) * 0.5).backward()?;
    let (_ballast, moved) = (leave_room(3072 * KIB, device), device.memory_stats().moved);
    let gradients = world.backward(&scales, loss(&inputs[world.rank()]))?;
    assert!(evicted(device) > 0 && device.memory_stats().moved > moved);
    assert_same(&scales, &gradients, &expected);
    Ok(())
}
