//! What the tape holds, and when it lets go.

use std::sync::mpsc;

use ebbtide::{DType, Device, Generator, Param, PoolOptions, Tensor, no_grad, op::TapeEntry};
use ebbtide_testing::{Case, cases};

use crate::support::{
    BLOCK, KIB, MAP, Net, UNIT, allocated, backward_from_ones, chain, checkpoint_if, conv, conv_weight, input,
    op_by_op, random,
};

pub fn cases() -> Vec<Case> {
    cases![
        no_grad_saves_nothing,
        ops_save_what_their_docs_say,
        a_frozen_convolution_saves_no_input,
        a_relu_shares_its_output_with_the_next_layer,
        memory_falls_as_backward_runs,
        abandoned_forward_passes_leave_nothing,
        kept_losses_hold_only_themselves,
        a_detached_output_pins_no_region,
        a_steady_step_makes_no_driver_call,
    ]
}

/// The bytes of a row-major `f32` map.
const MAP_BYTES: usize = KIB;

/// What stays allocated for as long as the result of `work` lives.
fn held_by<R>(device: &Device, work: impl FnOnce() -> R) -> usize {
    let before = allocated(device);
    let _result = work();
    allocated(device) - before
}

fn no_grad_saves_nothing(device: &Device) {
    let net = Net::new(DType::F32, device);
    for depth in 0..3 {
        assert_eq!(held_by(device, || no_grad(|| net.loss(depth))), BLOCK);
        assert!(!no_grad(|| net.loss(depth)).is_tracked());
    }
}

fn ops_save_what_their_docs_say(device: &Device) {
    let new = || random([1, 4, 16, 16], 1, device).channels_last();
    // The sum lets go of the op's output, and takes a block itself.
    let saved = |op: &dyn Fn(Tensor) -> Tensor| held_by(device, || op(new().tracked()).sum_all()) - BLOCK;
    assert_eq!(saved(&|x| x + new().tracked() - new()), 0);
    assert_eq!(saved(&|x| x.cast(DType::BF16).contiguous().narrow(1, 1, 2)), 0);
    assert_eq!(saved(&|x| Tensor::cat([x.clone(), x], 1)), 0);
    assert_eq!(saved(&|x| x.avg_pool2d(PoolOptions::new(2)).upsample_nearest(16)), 0);
    // An operand of at most 1/16 of the output is kept for the recipe's sake.
    assert_eq!(saved(&|x| x.avg_pool2d(PoolOptions::new(2)).upsample_nearest(32)), UNIT / 4);
    assert_eq!(saved(&|x| x.max_pool2d(PoolOptions::new(2))), UNIT / 16);
    assert_eq!(saved(&|x| x.dropout(0.5, &mut Generator::new(0))), 0);
    for op in
        [Tensor::relu, Tensor::sigmoid, Tensor::tanh, Tensor::exp, Tensor::log, Tensor::sqrt, |x: Tensor| x.softmax(1)]
    {
        assert_eq!(saved(&op), UNIT);
    }
    for op in [|a, b| a * b, |a, b| a / b, Tensor::matmul] {
        assert_eq!(saved(&|x| op(x, new())), UNIT);
        assert_eq!(saved(&|x| op(x, new().tracked())), 2 * UNIT);
    }
    assert_eq!(saved(&|x| x.mse(new())), UNIT);
    assert_eq!(saved(&|x| x.bce_with_logits(new())), 2 * UNIT);
}

fn a_frozen_convolution_saves_no_input(device: &Device) {
    let weight = conv_weight(1, device);
    let held = || held_by(device, || chain(random(MAP, 2, device).tracked(), &[5], &|x| conv(x, &weight)));
    assert_eq!(held(), 6 * MAP_BYTES);
    weight.set_trainable(false);
    assert_eq!(held(), MAP_BYTES);
}

fn a_relu_shares_its_output_with_the_next_layer(device: &Device) {
    let (weight, images) = (conv_weight(1, device), random(MAP, 2, device).channels_last());
    assert_eq!(held_by(device, || chain(images.clone(), &[5], &|x| conv(x, &weight).relu())), 5 * MAP_BYTES);
}

fn memory_falls_as_backward_runs(device: &Device) {
    op_by_op(device);
    let units_in_backward = |counts: &[usize]| {
        let (x, (sender, readings)) = (input(device).tracked(), mpsc::channel());
        let before = allocated(device);
        let probed_tanh = |x: Tensor| {
            let sender = sender.clone();
            let probed = TapeEntry::new([&x]).record(x, move |dy, slots| {
                sender.send((allocated(dy.device()) - before) / UNIT).unwrap();
                slots.add(0, dy);
            });
            probed.tanh()
        };
        backward_from_ones(chain(x.clone(), counts, &probed_tanh)).unwrap();
        readings.try_iter().collect::<Vec<_>>()
    };
    assert_eq!(units_in_backward(&[6]), [6, 5, 4, 3, 2, 1]);
    // The first region's last op finds its output kept, so that region's replay comes one op later.
    assert_eq!(units_in_backward(&[2, 3]), [4, 3, 2, 1, 2, 1]);
}

fn abandoned_forward_passes_leave_nothing(device: &Device) {
    let weight = Param::new(input(device));
    let before = device.memory_stats();
    for pass in 0..10_000 {
        let counts = [&[2][..], &[2, 1], &[1, 2, 1]][pass % 3];
        drop(chain(input(device), counts, &|x| (x * weight.tensor()).tanh()));
    }
    let after = device.memory_stats();
    assert_eq!((after.allocated, after.blocks, after.reserved), (before.allocated, before.blocks, before.reserved));
}

/// The weight changes each step, so a loss that pinned its graph would pin an old weight too.
fn kept_losses_hold_only_themselves(device: &Device) {
    for (with_checkpoints, detached) in [(false, false), (true, false), (true, true)] {
        let weight = Param::new(input(device));
        let step = |_| {
            let loss = checkpoint_if(with_checkpoints, || (input(device) * weight.tensor()).tanh().exp().mean_all());
            let kept = if detached { loss.clone().detach() } else { loss.clone() };
            let gradient = loss.backward().unwrap().remove(&weight).unwrap();
            let allocations = device.memory_stats().allocations;
            weight.update(|value| value * 0.99);
            assert_eq!(device.memory_stats().allocations, allocations, "the old weight is still held");
            weight.update(|value| no_grad(|| value - gradient));
            kept
        };
        assert_eq!(held_by(device, || (0..1000).map(step).collect::<Vec<_>>()), 1000 * BLOCK);
    }
}

fn a_detached_output_pins_no_region(device: &Device) {
    assert_eq!(held_by(device, || chain(input(device).tracked(), &[3, 2, 2], &Tensor::tanh).detach()), UNIT);
}

fn a_steady_step_makes_no_driver_call(device: &Device) {
    let net = Net::new(DType::F32, device);
    let step = || {
        net.loss(1).backward().unwrap();
        let stats = device.memory_stats();
        (stats.driver_calls, stats.allocated, stats.peak_allocated)
    };
    let first = step();
    (0..10).for_each(|_| assert_eq!(step(), first));
}
