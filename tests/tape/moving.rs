//! Blocks move under live tensors, and nobody can tell.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use ebbtide::{Bytes, DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::support::{BLOCK, KIB, MIB, allocated, backward_from_ones, chain, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        contents_survive_small_and_large_shifts,
        many_small_blocks_slide_together,
        an_allocation_closes_gaps_to_fit_its_budget,
        a_graph_survives_empty_cache,
        threads_share_a_device_while_blocks_move,
        an_upload_larger_than_all_staging_memory,
        uploads_do_not_overtake_each_other,
    ]
}

/// No two words of one tensor are equal, so a piece that lands in the wrong place shows.
struct Marked {
    tensor: Tensor,
    seed: usize,
}

fn word(index: usize, seed: usize) -> i32 {
    (index as i32).wrapping_mul(0x3779_b9f1).wrapping_add(seed as i32)
}

impl Marked {
    fn new(bytes: usize, seed: usize, device: &Device) -> Self {
        let words: Vec<_> = (0..bytes / 4).map(|index| word(index, seed)).collect();
        Self { tensor: Tensor::from_slice(&words, [words.len()], device), seed }
    }

    #[track_caller]
    fn assert_intact(&self) {
        let words = self.tensor.to_vec::<i32>().unwrap();
        let wrong = words.iter().enumerate().position(|(index, &found)| found != word(index, self.seed));
        assert_eq!(wrong, None, "the first wrong word of {:?} with seed {}", self.tensor, self.seed);
    }
}

fn spacer(bytes: usize, device: &Device) -> Tensor {
    Tensor::zeros([bytes], DType::U8, device)
}

fn moved(device: &Device) -> usize {
    device.memory_stats().moved.0
}

fn contents_survive_small_and_large_shifts(device: &Device) {
    let moves = [
        (BLOCK, BLOCK),
        (BLOCK, 5 * BLOCK),
        (BLOCK, 40 * MIB + BLOCK),
        (33 * KIB, 3 * MIB),
        (3 * MIB + BLOCK, 40 * MIB),
        (12 * MIB, 40 * MIB),
        (33 * MIB, 70 * MIB),
        (70 * MIB, MIB),
    ];
    for (shift, bytes) in moves {
        let (below, gap) = (Marked::new(KIB, 0, device), spacer(shift, device));
        let (marked, before) = (Marked::new(bytes, shift, device), moved(device));
        drop(gap);
        device.empty_cache().unwrap();
        assert_eq!(moved(device) - before, bytes, "a shift of {shift}");
        marked.assert_intact();
        below.assert_intact();
        drop((below, marked));
        device.empty_cache().unwrap();
        assert_eq!(device.memory_stats().reserved, Bytes(0));
    }
}

fn many_small_blocks_slide_together(device: &Device) {
    let mut all: Vec<_> = (0..600).map(|seed| Marked::new(4 + seed * 7919 % (10 * KIB) * 4, seed, device)).collect();
    for divisor in [3, 5, 2] {
        all.retain(|marked| marked.seed % divisor != 0);
        device.empty_cache().unwrap();
        assert_eq!(device.memory_stats().reserved.0, allocated(device).next_multiple_of(2 * MIB));
        all.iter().for_each(Marked::assert_intact);
    }
}

fn an_allocation_closes_gaps_to_fit_its_budget(device: &Device) {
    device.set_budget(Bytes(16 * MIB)).unwrap();
    let mut all: Vec<_> = (0..16).map(|seed| Marked::new(MIB, seed, device)).collect();
    all.retain(|marked| marked.seed % 2 == 1);
    all.push(Marked::new(8 * MIB, 16, device));
    assert_eq!((allocated(device), device.memory_stats().peak_reserved), (16 * MIB, Bytes(16 * MIB)));
    assert_eq!(moved(device), 7 * MIB);
    all.iter().for_each(Marked::assert_intact);
}

/// `between` runs after the forward pass.
fn gradient(count: usize, device: &Device, between: impl FnOnce()) -> Vec<f32> {
    let gap = spacer(count, device);
    let x = random([count], 1, device).tracked();
    let y = chain(x.clone(), &[3, 3], &|x| x.clone().tanh() + x * 0.5);
    drop(gap);
    between();
    read(backward_from_ones(y).unwrap().of(&x).unwrap())
}

fn a_graph_survives_empty_cache(device: &Device) {
    let expected = gradient(50_000, device, || ());
    assert!(gradient(50_000, device, || device.empty_cache().unwrap()) == expected);
    assert!(moved(device) > 0);
}

fn threads_share_a_device_while_blocks_move(device: &Device) {
    let jobs = [1_000, 20_003, 70_000, 150_001].map(|count| (count, gradient(count, device, || ())));
    let is_done = AtomicBool::new(false);
    let work = |(count, expected): &(usize, Vec<f32>)| {
        for round in 0..15 {
            let marked = Marked::new(count * 4, round, device);
            let between = || device.empty_cache().unwrap();
            assert!(gradient(*count, device, between) == *expected, "round {round} with {count} elements");
            marked.assert_intact();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                device.empty_cache().unwrap();
                thread::yield_now();
            }
        });
        let outcomes = jobs.each_ref().map(|job| scope.spawn(|| work(job))).map(|worker| worker.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert!(moved(device) > 0 && allocated(device) == 0);
}

fn an_upload_larger_than_all_staging_memory(device: &Device) {
    let all = [Marked::new(12, 1, device), Marked::new(270 * MIB + 4, 2, device), Marked::new(12, 3, device)];
    all.iter().for_each(Marked::assert_intact);
}

/// Each upload reuses the block of the one before, while a GPU may still be reading it.
fn uploads_do_not_overtake_each_other(device: &Device) {
    let count = 3 * MIB / 4 + 1;
    let add = |total, value: u8| total + Tensor::from_slice(&vec![f32::from(value); count], [count], device);
    let total = (1..=100).fold(Tensor::zeros([count], DType::F32, device), add);
    assert!(read(&total).iter().all(|&sum| sum == 5050.0));
}
