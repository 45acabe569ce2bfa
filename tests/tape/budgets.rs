//! What a budget evicts, what it leaves alone, and how much it replays.

use std::cell::Cell;

use ebbtide::{DType, Device, Generator, Order, Param, PoolOptions, Tensor, checkpoint, op::TapeEntry};
use ebbtide_testing::{Case, cases};

use crate::{
    kernels::{Halve, launches},
    support::{
        BLOCK, UNIT, allocated, assert_same, backward_from_ones, chain, evicted, input, leave_room, op_by_op, peak_of,
        random, within_room,
    },
};

pub fn cases() -> Vec<Case> {
    cases![
        a_chain_needs_room_for_three_values,
        a_held_value_is_never_evicted,
        a_recipe_keeps_only_small_operands,
        zeros_and_noise_are_made_again,
        what_a_checkpoint_has_made_again_can_be_evicted,
        a_budget_keeps_no_large_input_of_a_checkpoint_longer,
        a_copy_within_an_op_does_not_stop_eviction,
        an_evicted_value_is_remade_from_the_old_weight,
        an_abandoned_pass_frees_what_eviction_held,
        room_for_the_square_root_replays_about_once,
        work_on_another_device_changes_no_choice,
        the_least_room_replays_at_most_quadratically,
        forks_and_joins_do_not_multiply_replays,
    ]
}

fn gradient(x: &Tensor, model: impl FnOnce(Tensor) -> Tensor) -> ebbtide::Result<Vec<f32>> {
    backward_from_ones(model(x.clone()))?.of(x).unwrap().to_vec()
}

/// The gradient, a value, and the one that it is made from.
fn a_chain_needs_room_for_three_values(device: &Device) {
    let x = input(device).tracked();
    let step = || gradient(&x, |x| chain(x, &[30], &Tensor::tanh));
    let expected = step().unwrap();
    assert_same(&within_room(3 * UNIT, device, step).unwrap(), &expected, DType::F32, device);
}

fn a_held_value_is_never_evicted(device: &Device) {
    op_by_op(device);
    let x = input(device).tracked();
    let _ballast = leave_room(8 * UNIT, device);
    let mut held = vec![x.clone()];
    for _ in 0..8 {
        held.push(held[held.len() - 1].clone().tanh());
    }
    assert!(held[8].clone().tanh().check().is_err());
    assert_eq!(evicted(device), 0);
    held.remove(3).check().unwrap();
    held[7].clone().tanh().check().unwrap();
    assert_eq!(evicted(device), UNIT);
}

fn a_recipe_keeps_only_small_operands(device: &Device) {
    op_by_op(device);
    let x = input(device).tracked();
    for (times_smaller, is_kept) in [(16, true), (8, false)] {
        let columns = UNIT / 4 / times_smaller;
        let model = |x: Tensor| {
            chain(x.reshape([times_smaller, columns]), &[10], &|x| (x + random([columns], 2, device)).tanh())
        };
        let (before, y) = (allocated(device), model(x.clone()));
        assert_eq!(allocated(device) - before, 10 * (UNIT + if is_kept { BLOCK } else { 0 }));
        drop(y);
        let expected = is_kept.then(|| gradient(&x, model).unwrap());
        assert_eq!(within_room(5 * UNIT, device, || gradient(&x, model)), expected);
    }
}

fn zeros_and_noise_are_made_again(device: &Device) {
    let (x, shape) = (input(device).tracked(), [UNIT / 4]);
    let everywhere = Tensor::arange(0..shape[0] as i32, DType::I32, device);
    let ops: [&dyn Fn(Tensor) -> Tensor; 2] =
        [&|x| x + Tensor::normal(shape, 0.0, 0.1, &mut Generator::new(3), device), &|x| {
            x.zeros_like().scatter_add(0, everywhere.clone(), x)
        }];
    for op in ops {
        let step = || gradient(&x, |x| chain(x, &[20], &|x| op(x).tanh()));
        let (expected, room) = (step().unwrap(), peak_of(device, step) - 12 * UNIT);
        assert_same(&within_room(room, device, step).unwrap(), &expected, DType::F32, device);
    }
}

/// Passes the gradient on, and needs this many units more while it does.
fn greedy_in_backward(x: Tensor, units: usize) -> Tensor {
    TapeEntry::new([&x]).record(x, move |dy, slots| {
        let scratch = Tensor::zeros([units * UNIT], DType::U8, dy.device());
        slots.add(0, if scratch.check().is_ok() { dy } else { scratch.slice(0, ..UNIT / 4).cast(DType::F32) });
    })
}

/// The region's replay fits in each room but the least, and only later does backward run short.
fn what_a_checkpoint_has_made_again_can_be_evicted(device: &Device) {
    let x = input(device).tracked();
    let region = |x| greedy_in_backward(chain(x, &[12], &Tensor::tanh), 6).tanh();
    let step = || gradient(&x, |x| checkpoint(|| region(x)));
    let expected = step().unwrap();
    for units in 10..20 {
        assert_same(&within_room(units * UNIT, device, step).unwrap(), &expected, DType::F32, device);
    }
}

/// Only the region's recipes hold its input, so the input is gone by the time of the peak.
fn a_budget_keeps_no_large_input_of_a_checkpoint_longer(device: &Device) {
    let x = input(device).tracked();
    let region = |wide: Tensor| greedy_in_backward((wide.slice(0, ..UNIT / 4) + x.clone()).tanh(), 12).tanh();
    let step = || {
        gradient(&x, |_| {
            let wide = random([2 * UNIT], 2, device);
            checkpoint(|| region(wide))
        })
    };
    let (expected, peak) = (step().unwrap(), peak_of(device, step));
    assert!(peak < 16 * UNIT);
    assert_same(&within_room(peak, device, step).unwrap(), &expected, DType::F32, device);
}

/// Each op gets a view that it has to copy before its kernel can run.
fn a_copy_within_an_op_does_not_stop_eviction(device: &Device) {
    const SHAPE: [usize; 4] = [2, 8, 8, 8];
    let weights = random([8, 8], 2, device).broadcast_to(SHAPE) * 0.5;
    let labels = Tensor::zeros([128], DType::I32, device);
    let ops: [(&str, &dyn Fn(Tensor) -> Tensor); 10] = [
        ("a user's op that copies on the tape", &|x| {
            TapeEntry::new([&x]).record(x.contiguous() * 0.9, |dy, slots| slots.add(0, dy * 0.9))
        }),
        ("reshape", &|x| x.flatten(1).reshape(SHAPE)),
        ("matmul", &|x| x.matmul(weights.clone())),
        ("sort", &|x| x.sort(3, Order::Ascending).0),
        ("max_pool2d", &|x| x.max_pool2d(PoolOptions::new(1))),
        ("avg_pool2d", &|x| x.avg_pool2d(PoolOptions::new(1))),
        ("adaptive_max_pool2d", &|x| x.adaptive_max_pool2d(8)),
        ("upsample_nearest", &|x| x.upsample_nearest(8)),
        ("upsample_bilinear", &|x| x.upsample_bilinear(8, false)),
        ("cross_entropy_each", &|x| {
            let logits = x.clone().transpose(1, 2).reshape([8, 128]).transpose(0, 1);
            logits.cross_entropy_each(labels.clone()).reshape([2, 8, 8, 1]) * 0.1 + x
        }),
    ];
    let x = input(device).reshape(SHAPE).tracked();
    for (name, op) in ops {
        let model = |x| chain(x, &[24], &|x| op(x.transpose(1, 2)).tanh());
        let step = || gradient(&x, model);
        let (expected, before, output) = (step().unwrap(), allocated(device), model(x.clone()));
        let saved = allocated(device) - before;
        drop(output);
        // The peak includes a GPU's workspaces.
        let room = peak_of(device, step) - saved * 5 / 8;
        let actual = within_room(room, device, step).unwrap_or_else(|| panic!("{name} ran out of memory"));
        assert_same(&actual, &expected, DType::F32, device);
    }
}

fn an_evicted_value_is_remade_from_the_old_weight(device: &Device) {
    op_by_op(device);
    let (x, weight) = (input(device).tracked(), Param::new(random([UNIT / 4], 2, device)));
    let model = |x| chain(x, &[12], &|x| (x + weight.tensor()).tanh());
    let expected = gradient(&x, model).unwrap();
    let _ballast = leave_room(7 * UNIT, device);
    let changing_the_weight = |x| {
        let y = model(x);
        weight.update(|value| value * 0.5);
        y
    };
    assert_same(&gradient(&x, changing_the_weight).unwrap(), &expected, DType::F32, device);
    assert!(evicted(device) > 0);
}

fn an_abandoned_pass_frees_what_eviction_held(device: &Device) {
    for counts in [&[2][..], &[2, 2], &[1, 2, 2]] {
        let abandon = || {
            let layer = |x: Tensor| (x * 0.5).tanh();
            let y = chain(chain(input(device).tracked(), counts, &layer), &[20], &layer);
            checkpoint(|| y.exp()).check()
        };
        within_room(6 * UNIT, device, abandon).unwrap();
    }
    assert!(evicted(device) > 0);
}

/// The calls that backward replays. The model's input takes one more unit.
fn replays(units: usize, device: &Device, model: impl Fn(Tensor, &Halve) -> Tensor) -> usize {
    within_room((units + 1) * UNIT, device, || Ok(launches(device, model)[1])).unwrap()
}

fn chain_replays(length: usize, units: usize, device: &Device) -> usize {
    replays(units, device, |x, halve| chain(x, &[length], &|x| halve.apply(x).tanh()))
}

fn room_for_the_square_root_replays_about_once(device: &Device) {
    for length in [64_usize, 256, 1024] {
        let replays = chain_replays(length, 2 * length.isqrt() + 1, device);
        assert!((1..=length * 5 / 4).contains(&replays), "{replays} replays of {length} calls");
    }
}

fn work_on_another_device_changes_no_choice(device: &Device) {
    let elsewhere = Tensor::zeros([1], DType::F32, &Device::dry()).tracked();
    let (length, units) = (256, 33);
    for busy_at in [16, 64, 200] {
        let layers = Cell::new(0);
        let disturbed = replays(units, device, |x, halve| {
            chain(x, &[length], &|x| {
                if layers.replace(layers.get() + 1) == busy_at {
                    drop(chain(elsewhere.clone(), &[5000], &Tensor::tanh));
                }
                halve.apply(x).tanh()
            })
        });
        assert_eq!(disturbed, chain_replays(length, units, device), "with other work before layer {busy_at}");
    }
}

fn the_least_room_replays_at_most_quadratically(device: &Device) {
    for (length, units) in [(20, 3), (60, 3), (60, 4), (60, 6)] {
        let replays = chain_replays(length, units, device);
        assert!(replays <= length * length / 2, "{replays} replays of {length} calls in {units} units");
    }
}

/// A replay that followed each path would take 2⁴⁰ calls.
fn forks_and_joins_do_not_multiply_replays(device: &Device) {
    let diamonds = |x, halve: &Halve| chain(x, &[40], &|x| (halve.apply(x.clone()) + halve.apply(x)).tanh());
    for (units, most) in [(4, 40 * 40), (8, 4 * 80), (16, 80)] {
        let replays = replays(units, device, diamonds);
        assert!((1..=most).contains(&replays), "{replays} replays in {units} units");
    }
}
