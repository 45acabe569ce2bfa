//! Ranks that are lost, late, out of step, or of another job.

use std::{
    env, fs,
    io::Write,
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use ebbtide::{Error, Result, op::TapeEntry, parallel::World, prelude::*};
use ebbtide_testing::{Case, cases};

use super::{
    Body, OTHER_BUCKET, Rank, TIMEOUT, free_port,
    gradients::{Net, batch},
    succeed,
};
use crate::{
    offloading::HOST,
    support::{KIB, MIB, UNIT, backward_from_ones, input, leave_room, read},
};

const SIGN: &str = "EBBTIDE_TEST_RANK_SIGN";

pub fn cases() -> Vec<Case> {
    cases![
        a_killed_rank_is_named_on_those_that_wait_in_a_collective,
        a_stopped_rank_is_named_and_a_busy_one_is_awaited,
        ranks_out_of_step_are_told_so,
        only_the_jobs_own_ranks_are_admitted,
        a_collective_is_never_replayed,
        a_bucket_that_cannot_come_back_from_the_host_fails_only_its_step,
    ]
}

pub const BODIES: &[Body] = &[
    ("stall", stall),
    ("diverge", diverge),
    ("meet", |world| world.barrier()),
    ("evict", evict_a_sum_over_ranks),
    ("strand", strand_buckets),
];

/// The last rank never gets to send a bucket, so the others wait for it in a collective.
fn stall(world: World) -> Result<()> {
    let (net, stalls) = (Net::new(0, world.device()), world.rank() + 1 == world.size());
    world.backward(&net, net.loss(batch(0, 0, 2, world.device())))?;
    let loss = net.loss(batch(0, 0, 2, world.device()));
    let loss = TapeEntry::new([&loss]).record(loss, move |dy, slots| {
        if stalls {
            thread::sleep(Duration::from_millis(300));
            println!("stalling");
            thread::sleep(Duration::MAX);
        }
        slots.add(0, dy);
    });
    world.backward(&net, loss).map(drop)
}

fn wait_for_the_stall(ranks: &mut [Rank]) {
    let last = ranks.last_mut().unwrap();
    last.wait_until(|rank| {
        (rank.said().contains("stalling") || rank.process.try_wait().unwrap().is_some()).then_some(())
    });
    assert!(last.said().contains("stalling"), "{}", last.said());
}

fn a_killed_rank_is_named_on_those_that_wait_in_a_collective(device: &Device) {
    let mut ranks = Rank::start_all("stall", 3, device, &[]);
    wait_for_the_stall(&mut ranks);
    let killed = Instant::now();
    drop(ranks.pop());
    ranks.iter_mut().for_each(|rank| rank.assert_fails_with("rank 2 was lost: its process has ended"));
    assert!(killed.elapsed() < Duration::from_secs(15), "it took {:?}", killed.elapsed());
}

fn a_stopped_rank_is_named_and_a_busy_one_is_awaited(device: &Device) {
    let mut ranks = Rank::start_all("stall", 2, device, &[(TIMEOUT, "2")]);
    wait_for_the_stall(&mut ranks);
    thread::sleep(Duration::from_millis(2200));
    assert!(ranks[0].process.try_wait().unwrap().is_none(), "{}", ranks[0].said());
    Command::new("sh").args(["-c", &format!("kill -s STOP {}", ranks[1].process.id())]).status().unwrap();
    ranks[0].assert_fails_with("rank 1 was lost: it has been silent for 2s");
}

fn ranks_out_of_step_are_told_so(device: &Device) {
    for mut rank in Rank::start_all("diverge", 2, device, &[]) {
        rank.assert_fails_with("rank 0 is at all_reduce, f32[1], and rank 1 at all_reduce, f32[2]");
    }
}

fn diverge(world: World) -> Result<()> {
    world.all_reduce(Tensor::ones([1 + world.rank()], DType::F32, world.device())).map(drop)
}

fn only_the_jobs_own_ranks_are_admitted(device: &Device) {
    let mut lonely = Rank::start("meet", [0, 2], free_port(), device, &[(TIMEOUT, "1")]);
    let port = free_port();
    let first = Rank::start("meet", [0, 2], port, device, &[]);
    Rank::start("meet", [1, 2], port, device, &[("EBBTIDE_JOB", "other")]).assert_fails_with("belongs to another job");
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(&[0xff; 64]).unwrap();
    succeed(vec![first, Rank::start("meet", [1, 2], port, device, &[])]);

    let port = free_port();
    for mut rank in [[0, 2], [1, 3]].map(|place| Rank::start("meet", place, port, device, &[])) {
        rank.assert_fails_with("WORLD_SIZE is 3 on rank 1, and 2 on rank 0");
    }
    lonely.assert_fails_with("rank 1 did not call 127.0.0.1:");
}

fn a_collective_is_never_replayed(device: &Device) {
    succeed(Rank::start_all("evict", 2, device, &[]));
}

/// Each rank holds one of two sums, so it can evict only the other.
fn evict_a_sum_over_ranks(world: World) -> Result<()> {
    let device = world.device();
    let x = input(device).tracked();
    let sum = |value: f64| world.all_reduce(Tensor::full([UNIT / 4], value, DType::F32, device));
    let (a, b) = (sum(1.0)?, sum(10.0)?);
    let _held = if world.rank() == 0 { b.clone() } else { a.clone() };
    let y = x.clone() * a * b;
    let ballast = leave_room(0, device);
    drop(Tensor::zeros([UNIT / 4], DType::F32, device).check());
    drop(ballast);
    device.clear_budget();
    let gradient = read(backward_from_ones(y)?.of(&x).unwrap());
    assert_eq!(gradient[0], 2.0 * 20.0);
    Ok(())
}

/// Only on the CPU. Rank 0 must work while its collective is stuck, and a card then loads no kernel.
fn a_bucket_that_cannot_come_back_from_the_host_fails_only_its_step(_: &Device) {
    let (device, folder) = (&Device::cpu().unwrap(), tempfile::tempdir().unwrap());
    let sign = folder.path().join("full");
    succeed(Rank::start_all("strand", 2, device, &[(OTHER_BUCKET, "256KiB"), (SIGN, sign.to_str().unwrap())]));
}

/// Rank 0's buckets queue up while rank 1 waits. Its last rule pushes them to the host, and fills both memories.
fn strand_buckets(world: World) -> Result<()> {
    let (device, rank, sign) = (world.device().clone(), world.rank(), PathBuf::from(env::var(SIGN).unwrap()));
    let weights = Vec::from_iter((0..4).map(|_| Param::new(Tensor::ones([64 * KIB], DType::F32, &device))));
    let loss = |x: Tensor| weights.iter().fold(x, |x, weight| x + weight.tensor().sum_all());
    let x = Tensor::zeros([], DType::F32, &device).tracked();
    // No room for a product's workspace: a device would keep a share of that free, and never be nearly full.
    device.set_host_limit(HOST)?;
    device.set_budget(Bytes(4 * MIB))?;

    let ballast = Arc::new(OnceLock::new());
    let (own_ballast, own_sign) = (ballast.clone(), sign.clone());
    let first = TapeEntry::new([&x]).record(x.clone().detach(), move |dy, _| {
        if rank == 0 {
            own_ballast.set(fill_until_the_host_has(7 * 256 * KIB, dy.device())).unwrap();
            dy.device().fail_host_allocations(0..usize::MAX);
            fs::write(own_sign, "").unwrap();
        }
    });
    let last = loss(first);
    let last = TapeEntry::new([&last]).record(last, move |dy, slots| {
        while rank == 1 && !sign.exists() {
            thread::sleep(Duration::from_millis(5));
        }
        slots.add(0, dy);
    });
    match (rank, world.backward(&weights, last)) {
        (0, Err(Error::OutOfMemory(_))) | (1, Err(Error::RankFailed { rank: 0, .. })) => drop(ballast),
        (_, outcome) => panic!("{outcome:?}"),
    }

    device.fail_host_allocations(0..0);
    let gradients = world.backward(&weights, loss(x))?;
    assert!(weights.iter().all(|weight| read(gradients.get(weight).unwrap()) == [1.0; 64 * KIB]));
    Ok(())
}

/// With small blocks, which leave last. Near the brim they are the smallest, or they would wait for the pinned bucket.
fn fill_until_the_host_has(bytes: usize, device: &Device) -> Vec<Tensor> {
    let mut ballast = Vec::new();
    loop {
        let stats = device.memory_stats();
        let is_nearly_full = stats.reserved.0 - stats.on_device().0 < 128 * KIB;
        if is_nearly_full && stats.on_host.0 >= bytes {
            return ballast;
        }
        ballast.push(Tensor::zeros([if is_nearly_full { 256 } else { 16 * KIB }], DType::U8, device));
    }
}
