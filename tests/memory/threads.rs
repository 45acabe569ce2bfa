//! Models on several threads share one device, and each gets what it gets alone.

use std::{sync::Barrier, thread};

use ebbtide::{Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    classifier::{Classifier, images},
    support::{
        KIB, UNIT, allocated, assert_same, backward_from_ones, chain, evicted, op_by_op, peak_of, random, within_room,
    },
};

pub fn cases() -> Vec<Case> {
    cases![
        three_models_train_at_once,
        three_models_share_a_budget,
        threads_evict_each_others_values,
        a_thread_gets_its_own_errors_only
    ]
}

const BLOCKS: usize = 12;
const SIDE: usize = 16;
const MAP_BYTES: usize = 2 * 8 * SIDE * SIDE * 4;

/// The weights after a few steps.
fn train(index: usize, device: &Device) -> Result<Vec<f32>> {
    let (mut model, images) = (Classifier::new(BLOCKS, index as u64, device), images(SIDE, device));
    let mut optimizer = Sgd::new(0.02).momentum(0.9);
    (0..6).try_for_each(|_| model.train(&images, index == 2, &mut optimizer))?;
    Ok(model.values(true))
}

fn at_once<R: Send>(work: impl Fn(usize) -> Result<R> + Sync) -> Result<Vec<R>> {
    let start = Barrier::new(3);
    let work = |index| {
        start.wait();
        work(index)
    };
    thread::scope(|scope| {
        let workers = [0, 1, 2].map(|index| scope.spawn(move || work(index)));
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    })
}

fn assert_as_alone(together: Vec<Vec<f32>>, device: &Device) {
    for (index, weights) in together.iter().enumerate() {
        assert_same(weights, &train(index, device).unwrap(), DType::F32, device);
    }
    assert_eq!(allocated(device), 0);
}

fn three_models_train_at_once(device: &Device) {
    assert_as_alone(at_once(|index| train(index, device)).unwrap(), device);
}

/// Each model's share is its peak less a third of its tape. A fourth tape is already there and fills the budget, so
/// that there is pressure however the threads take turns.
fn three_models_share_a_budget(device: &Device) {
    let share = peak_of(device, || train(0, device).unwrap()) - 2 * BLOCKS / 3 * MAP_BYTES;
    let idle_rows = 3 * share / 64 / KIB;
    let together = within_room(3 * share + (idle_rows + 1) * KIB, device, || {
        let x = random([256], 1, device).broadcast_to([idle_rows, 256]).tracked();
        let _idle = chain(x.clone(), &[64], &Tensor::tanh);
        at_once(|index| train(index, device))
    });
    assert!(evicted(device) > 0);
    assert_as_alone(together.expect("the budget holds three working sets"), device);
}

/// Small ops and a budget under one thread's tape, so that most allocations evict while another thread replays.
/// A replay holds the saved values that it starts from, which here is one, so three always fit.
fn threads_evict_each_others_values(device: &Device) {
    // Fused, only each third layer keeps a value.
    evict_at_once(180, device);
    op_by_op(device);
    evict_at_once(60, device);
}

fn evict_at_once(layers: usize, device: &Device) {
    let before = evicted(device);
    let inputs = [0, 1, 2].map(|seed| random([UNIT / 4], seed, device).tracked());
    let gradient = |index: usize| {
        let y = chain(inputs[index].clone(), &[layers], &|x| (x * 1.1).tanh());
        backward_from_ones(y)?.of(&inputs[index]).unwrap().to_vec::<f32>()
    };
    let alone = [0, 1, 2].map(|index| gradient(index).unwrap());
    let repeat = |index: usize| {
        (0..60).try_for_each(|_| gradient(index).map(|found| assert_same(&found, &alone[index], DType::F32, device)))
    };
    within_room(24 * UNIT, device, || Ok(at_once(repeat).unwrap())).unwrap();
    assert!(evicted(device) - before > 60 * 60 * UNIT);
}

fn a_thread_gets_its_own_errors_only(device: &Device) {
    device.set_budget(Bytes(4 << 20)).unwrap();
    let too_large = || Tensor::zeros([8 << 20], DType::F32, device);
    drop(too_large());
    let other = || {
        device.sync().unwrap();
        assert!(too_large().check().is_err() && device.sync().is_ok());
        drop(too_large());
    };
    thread::scope(|scope| scope.spawn(other).join().unwrap());
    assert!(device.sync().is_err() && device.sync().is_ok());
}
