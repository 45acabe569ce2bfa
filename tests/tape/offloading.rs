//! Tensors move to the host and back, and nobody can tell.

use std::{thread, time::Duration};

use ebbtide::{Error, Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    kernels::square_and_cube,
    support::{KIB, MIB, assert_same, leave_room, op_by_op, random, read},
};

pub fn cases() -> Vec<Case> {
    cases![
        a_model_larger_than_its_budget_trains_to_the_same_weights,
        updates_during_backward_and_compact_ones_reach_the_same_weights,
        shards_load_straight_to_the_host,
        a_recurrent_layer_trains_to_the_same_weights,
        a_users_own_optimiser_streams,
        the_host_needs_less_than_the_whole_state,
        a_step_that_fits_moves_nothing,
        a_failure_at_each_host_allocation_loses_nothing,
        the_host_limit_holds_and_is_named,
        a_gradient_that_is_not_finite_changes_nothing_on_the_host,
        a_lower_budget_sends_live_tensors_away,
        offloading_stops_when_the_budget_is_raised_or_the_job_shrinks,
        budgets_change_while_other_threads_train,
        threads_share_a_device_that_offloads,
        a_nan_that_clipping_spreads_reaches_no_weight,
        a_job_that_fits_the_card_goes_on_after_it_has_filled_the_host,
    ]
}

const WIDTH: usize = 256;
/// Twelve weights of 256 KiB. With gradients and AdamW's state they take 12 MiB.
const LAYERS: usize = 12;
pub const HOST: Bytes = Bytes(64 * MIB);

pub struct Job {
    pub weights: Vec<Param>,
    x: Tensor,
}

impl Job {
    pub fn new(seed: u64, device: &Device) -> Self {
        let weight = |layer| Param::new(random([WIDTH, WIDTH], layer as u64, device) * 0.1);
        Self { weights: (0..LAYERS).map(weight).collect(), x: random([8, WIDTH], 100 + seed, device) }
    }

    /// The first weight is used twice, and one op is a user's.
    pub fn loss(&self) -> Tensor {
        let layer = |x: Tensor, weight: &Param| (x.clone().matmul(weight.tensor()) + x).tanh();
        let y = self.weights.iter().chain(&self.weights[..1]).fold(self.x.clone(), layer);
        square_and_cube(y).remove(0).mean_all()
    }

    fn step(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        let gradients = self.loss().backward()?;
        optimizer.step(&mut self.weights, gradients)
    }

    pub fn values(&self) -> Vec<f32> {
        self.weights.iter().flat_map(|weight| read(&weight.tensor())).collect()
    }
}

/// The room that a GPU's workspaces need besides.
fn workspaces(device: &Device) -> usize {
    if device.kind() == DeviceKind::Cpu { 0 } else { 32 * MIB }
}

/// Leaves `room` bytes for tensors, and lets the rest go to the host.
pub fn confine(room: usize, device: &Device) -> Result<()> {
    device.set_host_limit(HOST)?;
    device.set_budget(Bytes(room + workspaces(device)))
}

/// Gives the weights that `train` reaches without a budget, once it has reached the same within each.
fn compare(rooms: &[usize], device: &Device, train: impl Fn(&mut Job) -> Result<()>) {
    let trained = || {
        let mut job = Job::new(0, device);
        train(&mut job).and(device.sync()).unwrap();
        job.values()
    };
    let plain = trained();
    for &room in rooms {
        confine(room, device).unwrap();
        device.reset_peak();
        assert_same(&trained(), &plain, DType::F32, device);
        let stats = device.memory_stats();
        assert!(Some(stats.peak_reserved) <= stats.budget && stats.peak_on_host.0 > 0, "{stats}");
        assert_eq!((stats.allocated, stats.on_host, stats.blocks), (Bytes(0), Bytes(0), 0));
    }
}

fn a_model_larger_than_its_budget_trains_to_the_same_weights(device: &Device) {
    compare(&[8 * MIB, 4 * MIB, 2 * MIB], device, |job| {
        let (mut adam, mut sgd) = (AdamW::new(1e-3), Sgd::new(0.1).momentum(0.9));
        (0..4).try_for_each(|_| job.step(&mut adam))?;
        (0..4).try_for_each(|_| {
            let mut gradients = job.loss().backward_onto(job.loss().backward()?)?;
            gradients.clip_norm(0.01);
            sgd.step(&mut job.weights, gradients)
        })
    });
    let stats = device.memory_stats();
    assert!(stats.fetched_from_host.0 > 0 && (stats.updated_on_host.0 > 0 || workspaces(device) > 0), "{stats:?}");
}

fn updates_during_backward_and_compact_ones_reach_the_same_weights(device: &Device) {
    for is_compact in [false, true] {
        compare(if is_compact { &[2 * MIB] } else { &[4 * MIB, 2 * MIB] }, device, |job| {
            let mut optimizer = AdamW::new(1e-3);
            if is_compact {
                job.weights.freeze_as(DType::BF16)?;
                job.weights.unfreeze();
                (job.x, optimizer) = (job.x.clone().cast(DType::BF16), optimizer.compact());
            }
            (0..4).try_for_each(|_| {
                let loss = job.loss();
                optimizer.step_during_backward(&mut job.weights, loss).map(drop)
            })
        });
    }
}

fn shards_load_straight_to_the_host(device: &Device) {
    let (folder, saved) = (tempfile::tempdir().unwrap(), Job::new(0, device));
    ebbtide::nn::save_shards(&saved.weights, folder.path(), Bytes(MIB)).unwrap();
    let expected = saved.values();
    drop(saved);
    device.set_host_limit(HOST).and(device.set_budget(Bytes(2 * MIB))).unwrap();
    device.reset_peak();
    let zeros = |_| Param::new(Tensor::zeros([WIDTH, WIDTH], DType::F32, device));
    let weights = Vec::from_iter((0..LAYERS).map(zeros));
    weights.load(folder.path()).unwrap();
    let stats = device.memory_stats();
    assert!(stats.on_host.0 >= MIB && stats.peak_allocated.0 <= 4 * MIB, "{stats}");
    assert_eq!(Vec::from_iter(weights.iter().flat_map(|weight| read(&weight.tensor()))), expected);
}

fn a_recurrent_layer_trains_to_the_same_weights(device: &Device) {
    compare(&[2 * MIB], device, |job| {
        let mut lstm = Lstm::new(WIDTH, 64, RecurrentOptions::new().layers(2), &mut Init::new(device, 0));
        let mut optimizer = AdamW::new(1e-2);
        for _ in 0..3 {
            let loss = lstm.forward(job.x.clone().reshape([4, 2, WIDTH])).0.mean_all();
            optimizer.step(&mut lstm, loss.backward()?)?;
        }
        job.weights.extend(lstm.parameters().into_iter().map(|(_, weight)| weight));
        Ok(())
    });
}

/// Of 12 MiB, each side has room for 8. Ties between blocks fall differently from run to run, so it takes many.
fn the_host_needs_less_than_the_whole_state(device: &Device) {
    compare(&[8 * MIB; 16], device, |job| {
        device.set_host_limit(Bytes(8 * MIB))?;
        let mut optimizer = AdamW::new(1e-3);
        (0..10).try_for_each(|_| job.step(&mut optimizer))
    });
}

fn a_users_own_optimiser_streams(device: &Device) {
    compare(&[4 * MIB, 2 * MIB], device, |job| {
        let mut means: Vec<_> = job.weights.iter().map(|weight| weight.tensor().zeros_like()).collect();
        for _ in 0..4 {
            let mut gradients = job.loss().backward()?;
            for (weight, mean) in job.weights.iter().zip(&mut means) {
                *mean = mean.clone() * 0.9 + gradients.remove(weight).unwrap().detach();
                no_grad(|| weight.update(|value| value - mean.clone().tanh() * 0.1));
            }
        }
        Ok(())
    });
}

fn a_step_that_fits_moves_nothing(device: &Device) {
    op_by_op(device);
    device.set_host_limit(HOST).unwrap();
    let x = random([16 * KIB], 0, device).tracked();
    // It fits only by recomputing.
    let _ballast = leave_room(MIB, device);
    let y = (0..40).fold(x, |x, _| x.tanh());
    crate::support::backward_from_ones(y).unwrap();
    let stats = device.memory_stats();
    assert!(stats.evicted.0 > 0 && stats.reserved_on_host.0 == 0 && stats.sent_to_host.0 == 0, "{stats}");
}

fn a_failure_at_each_host_allocation_loses_nothing(device: &Device) {
    let train = |failing: std::ops::Range<usize>| {
        let (mut job, mut optimizer, mut failures) = (Job::new(0, device), AdamW::new(1e-3), 0);
        device.fail_host_allocations(failing);
        for _ in 0..2 {
            if let Err(error) = job.step(&mut optimizer) {
                assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
                failures += 1;
                device.fail_host_allocations(0..0);
                job.step(&mut optimizer).unwrap();
            }
        }
        device.fail_host_allocations(0..0);
        assert!(matches!(device.sync(), Ok(()) | Err(Error::OutOfMemory(_))));
        (job.values(), failures)
    };
    let plain = train(0..0).0;
    confine(2 * MIB, device).unwrap();
    for first in 0.. {
        let (values, failures) = train(first..usize::MAX);
        assert_same(&values, &plain, DType::F32, device);
        assert_eq!(device.memory_stats().blocks, 0);
        if failures == 0 {
            return assert!(first > 3 * LAYERS || workspaces(device) > 0, "only {first} allocations");
        }
    }
}

fn the_host_limit_holds_and_is_named(device: &Device) {
    device.set_host_limit(Bytes(3 * MIB)).and(device.set_budget(Bytes(2 * MIB))).unwrap();
    let new = |seed| random([MIB / 4], seed, device);
    let held: Vec<_> = (0..5).map(new).collect();
    let error = new(5).check().unwrap_err().to_string();
    assert!(error.contains("The host holds 3.00 MiB of its limit of 3.00 MiB"), "{error}");
    assert!(device.set_host_limit(Bytes(MIB)).unwrap_err().to_string().contains("3.00 MiB"));
    let report = device.memory_report();
    assert_eq!(report.on_host.values().map(|bytes| bytes.0).sum::<usize>(), 3 * MIB);
    let values: Vec<_> = held.into_iter().map(|tensor| read(&tensor)).collect();
    assert!((0..5).all(|seed| values[seed] == read(&new(seed as u64))));
}

fn a_gradient_that_is_not_finite_changes_nothing_on_the_host(device: &Device) {
    compare(&[2 * MIB], device, |job| {
        let mut optimizer = AdamW::new(1e-3);
        (0..3).try_for_each(|_| job.step(&mut optimizer))?;
        let before = job.values();
        let poisoned = job.loss() + job.weights[5].tensor().sum_all() * f32::INFINITY;
        let mut scaled = job.loss().backward()?;
        scaled.scale(f32::INFINITY);
        for gradients in [poisoned.backward()?, scaled] {
            let outcome = optimizer.step(&mut job.weights, gradients).and(device.sync());
            assert!(matches!(outcome, Err(Error::NotFinite(_))), "{outcome:?}");
        }
        assert!(job.values() == before);
        job.step(&mut optimizer)
    });
}

fn a_lower_budget_sends_live_tensors_away(device: &Device) {
    let job = Job::new(0, device);
    let before = job.values();
    assert!(device.set_budget(Bytes(2 * MIB)).is_err());
    let allocated = device.memory_stats().allocated;
    device.set_host_limit(HOST).and(device.set_budget(Bytes(2 * MIB))).unwrap();
    assert_eq!(device.memory_stats().allocated, allocated);
    assert!(device.memory_stats().on_host.0 >= MIB && job.values() == before);
}

fn offloading_stops_when_the_budget_is_raised_or_the_job_shrinks(device: &Device) {
    compare(&[2 * MIB], device, |job| {
        let (mut optimizer, budget) = (AdamW::new(1e-3), device.memory_stats().budget);
        for raised in [None, Some(Bytes(16 * MIB + workspaces(device)))] {
            budget.map_or(Ok(()), |budget| device.set_budget(budget))?;
            (0..2).try_for_each(|_| job.step(&mut optimizer))?;
            assert_eq!(device.is_offloading(), budget.is_some());
            match raised {
                Some(raised) => device.set_budget(raised)?,
                None => device.clear_budget(),
            }
            let before = device.memory_stats();
            (0..2).try_for_each(|_| job.step(&mut optimizer))?;
            let after = device.memory_stats();
            assert!(!device.is_offloading() && after.reserved_on_host.0 == 0, "{after}");
            assert_eq!([after.sent_to_host, after.fetched_from_host], [before.sent_to_host, before.fetched_from_host]);
            device.clear_budget();
        }
        budget.map_or(Ok(()), |budget| device.set_budget(budget))?;
        device.reset_peak();
        job.step(&mut optimizer)
    });

    let (mut job, mut optimizer) = (Job::new(0, device), Sgd::new(0.1));
    job.weights.truncate(1);
    assert!(device.is_offloading());
    (0..24).try_for_each(|_| job.step(&mut optimizer)).unwrap();
    assert!(!device.is_offloading() && device.memory_stats().reserved_on_host.0 == 0);
}

fn budgets_change_while_other_threads_train(device: &Device) {
    let train = |seed| {
        let (mut job, mut optimizer) = (Job::new(seed, device), AdamW::new(1e-3));
        (0..6).try_for_each(|_| job.step(&mut optimizer)).and(device.sync()).unwrap();
        job.values()
    };
    let plain = [0, 1].map(train);
    device.set_host_limit(HOST).unwrap();
    let disturbed = thread::scope(|scope| {
        let threads = [0, 1].map(|seed| scope.spawn(move || train(seed)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            // It is refused if a step holds more than that on the card just now.
            device.set_budget(Bytes(16 * MIB + 2 * workspaces(device))).ok();
            thread::sleep(Duration::from_millis(2));
            device.clear_budget();
        }
        threads.map(|thread| thread.join().unwrap())
    });
    disturbed.iter().zip(&plain).for_each(|(got, plain)| assert_same(got, plain, DType::F32, device));
}

fn threads_share_a_device_that_offloads(device: &Device) {
    let train = |seed| {
        let (mut job, mut optimizer) = (Job::new(seed, device), AdamW::new(1e-3));
        (0..4).try_for_each(|_| job.step(&mut optimizer)).and(device.sync()).unwrap();
        job.values()
    };
    let plain = [0, 1, 2].map(train);
    device.set_host_limit(HOST).and(device.set_budget(Bytes(6 * MIB + 4 * workspaces(device)))).unwrap();
    let confined = thread::scope(|scope| [0, 1, 2].map(|seed| scope.spawn(move || train(seed))).map(|it| it.join()));
    confined.into_iter().zip(plain).for_each(|(got, plain)| assert_same(&got.unwrap(), &plain, DType::F32, device));
}

fn a_nan_that_clipping_spreads_reaches_no_weight(device: &Device) {
    confine(2 * MIB, device).unwrap();
    let (mut job, mut optimizer) = (Job::new(0, device), AdamW::new(1e-3));
    let (before, other) = (job.values(), Param::new(random([4], 0, device)));
    let mut gradients = (job.loss() + other.tensor().sum_all() * f32::NAN).backward().unwrap();
    gradients.clip_norm(1.0);
    let outcome = optimizer.step(&mut job.weights, gradients).and(device.sync());
    assert!(matches!(outcome, Err(Error::NotFinite(_))), "{outcome:?}");
    assert!(job.values() == before);
}

fn a_job_that_fits_the_card_goes_on_after_it_has_filled_the_host(device: &Device) {
    let budget = 16 * MIB + workspaces(device);
    for host in [1000 * KIB, 4200 * KIB, 8300 * KIB] {
        device.set_host_limit(Bytes(host)).and(device.set_budget(Bytes(budget))).unwrap();
        let (mut job, mut optimizer) = (Job::new(0, device), AdamW::new(1e-3));
        job.step(&mut optimizer).unwrap();
        assert!(Tensor::zeros([budget], DType::U8, device).check().is_err());
        (0..3).try_for_each(|_| job.step(&mut optimizer)).unwrap();
        assert!(matches!(device.sync(), Ok(()) | Err(Error::OutOfMemory(_))));
    }
}
