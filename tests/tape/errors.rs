//! Failures are typed, free their step, and leave the loop able to go on.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
};

use ebbtide::{
    Bytes, DType, Device, DeviceKind, Error, Gradients, Param, Result, Tensor, checkpoint, is_grad_enabled, no_grad,
    op::TapeEntry,
};
use ebbtide_testing::{Case, cases, new_device_like};

use crate::support::{
    BLOCK, KIB, MIB, Net, UNIT, allocated, assert_same, backward_from_ones, chain, evicted, input, leave_room,
    op_by_op, peak_of, read,
};

pub fn cases() -> Vec<Case> {
    cases![
        out_of_memory_is_typed_and_passed_on,
        sync_reports_an_unread_error_once,
        a_failed_step_is_freed_and_the_loop_goes_on,
        a_failed_value_never_becomes_a_weight,
        a_failure_at_each_budget_of_a_chain,
        a_failure_at_each_budget_of_a_network,
        a_second_backward_is_an_error,
        a_weight_that_is_read_after_its_change_is_an_error,
        untracked_losses_are_an_error,
        scopes_are_restored_after_a_panic,
        a_panic_in_a_backward_rule_frees_the_step,
        scopes_cover_one_thread,
    ]
}

fn too_large(device: &Device) -> Tensor {
    device.set_budget(Bytes(2 * MIB)).unwrap();
    Tensor::zeros([MIB], DType::F32, device)
}

fn out_of_memory_is_typed_and_passed_on(device: &Device) {
    let (held, failed) = (input(device), too_large(device));
    let allocations = device.memory_stats().allocations;
    let y = (failed.narrow(0, 0, held.count()).relu() + held.clone()).cast(DType::BF16).reshape([32, 32]);
    assert_eq!((y.dims(), y.dtype(), device.memory_stats().allocations), ([32, 32], DType::BF16, allocations));

    let elsewhere = y.clone().to_device(&new_device_like(device));
    let (backward, read) = (backward_from_ones(y.clone()).map(drop), y.to_vec::<f32>().map(drop));
    for result in [y.check(), read, backward, elsewhere.check(), y.sum_all().item::<f32>().map(drop)] {
        let Err(Error::OutOfMemory(report)) = result else { panic!("{result:?}") };
        assert_eq!((report.requested, report.report.stats.allocated), (Bytes(4 * MIB), Bytes(UNIT)));
        let message = report.to_string();
        assert!([&device.name(), report.op, "4.00 MiB", "budget of 2.00 MiB"].iter().all(|s| message.contains(s)));
    }
}

fn sync_reports_an_unread_error_once(device: &Device) {
    drop(too_large(device));
    assert_eq!(read(&input(device).relu()).len(), UNIT / 4);
    assert!(matches!(device.sync(), Err(Error::OutOfMemory(_))));
    device.sync().unwrap();
    assert!(too_large(device).check().is_err());
    device.sync().unwrap();
}

fn a_failed_step_is_freed_and_the_loop_goes_on(device: &Device) {
    let x = input(device).tracked();
    let expected = read(backward_from_ones(chain(x.clone(), &[5], &Tensor::tanh)).unwrap().of(&x).unwrap());
    let _ballast = leave_room(8 * UNIT, device);
    let before = allocated(device);
    for _ in 0..3 {
        let hidden = chain(x.clone(), &[4], &Tensor::tanh);
        // Each sum's second operand is gone at once, so no output can be evicted and made again.
        let result = backward_from_ones(chain(hidden.clone(), &[20], &|x| (x + input(device)).tanh()));
        assert!(matches!(result, Err(Error::OutOfMemory(_))));
        assert_eq!(allocated(device), before + UNIT, "a kept tensor holds more than itself");
        drop(hidden);
        let gradients = backward_from_ones(chain(x.clone(), &[5], &Tensor::tanh)).unwrap();
        assert_eq!(read(gradients.of(&x).unwrap()), expected);
    }
}

fn a_failed_value_never_becomes_a_weight(device: &Device) {
    let weight = Param::new(input(device));
    assert!(matches!(weight.set(too_large(device).narrow(0, 0, UNIT / 4)), Err(Error::OutOfMemory(_))));
    assert_eq!(read(&weight.tensor()), read(&input(device)));
}

/// Runs a step with each amount of room near none and near its peak: between them lies only a GPU's workspace.
/// It must fail below some amount, evict from there up to the peak, and not evict at the peak.
/// Gives that amount, and the ops that failed in backward.
fn sweep(
    device: &Device,
    forward: impl Fn() -> Tensor,
    flatten: impl Fn(&Gradients) -> Vec<f32>,
) -> (usize, BTreeSet<&'static str>) {
    let expected = flatten(&backward_from_ones(forward()).unwrap());
    let peak = peak_of(device, || backward_from_ones(forward()).unwrap());
    let (before, mut least, mut failed_in_backward) = (allocated(device), None, BTreeSet::new());
    for room in (0..=peak).step_by(BLOCK).filter(|&room| room < 16 * KIB || peak - room < 64 * KIB) {
        let (ballast, evicted_before) = (leave_room(room, device), evicted(device));
        let y = forward();
        let (in_forward, result) = (y.has_failed(), backward_from_ones(y));
        device.clear_budget();
        drop(ballast);
        match result {
            Ok(gradients) => {
                least.get_or_insert(room);
                assert_eq!(evicted(device) > evicted_before, room < peak, "with {room} of {peak} bytes");
                assert_same(&flatten(&gradients), &expected, DType::F32, device);
            }
            Err(Error::OutOfMemory(report)) => {
                assert_eq!(least, None, "less passed, and {room} of {peak} bytes did not: {report}");
                failed_in_backward.extend((!in_forward).then_some(report.op));
            }
            Err(other) => panic!("with {room} bytes: {other}"),
        }
        assert_eq!(allocated(device), before, "a step with {room} bytes leaked");
        assert!(device.sync().is_ok(), "a step with {room} bytes left an error behind");
    }
    (least.expect("it passes at its peak"), failed_in_backward)
}

fn a_failure_at_each_budget_of_a_chain(device: &Device) {
    op_by_op(device);
    let x = input(device).tracked();
    let least_units = [&[12][..], &[2, 6], &[2, 2, 3]].map(|counts| {
        let forward = || chain(x.clone(), counts, &|x| x.clone().tanh() + x * 0.5);
        let (least, failed) = sweep(device, forward, |gradients| read(gradients.of(&x).unwrap()));
        assert!(!failed.is_empty(), "{counts:?}");
        least as f64 / UNIT as f64
    });
    // Both sides of a fork in a replay, and the gradients of both sides of the fork that backward has reached.
    assert_eq!(least_units, [4.0; 3]);
}

fn a_failure_at_each_budget_of_a_network(device: &Device) {
    let net = Net::new(DType::F32, device);
    for depth in 0..3 {
        let (_, failed) = sweep(device, || net.loss(depth), |gradients| net.flatten(gradients));
        // Backward runs these only in a replay, which a budget brings about without any checkpoint.
        let replayed = ["a convolution", "max pooling", "batch norm's statistics"];
        // On a card the workspace decides, and a weight's gradient holds more beside it than a replay does.
        let expected = if device.kind() == DeviceKind::Cpu {
            &replayed[..]
        } else {
            &[replayed[0], "a convolution's weight gradient"]
        };
        assert!(expected.iter().any(|op| failed.contains(op)), "{failed:?} at depth {depth}");
    }
    for (_, norm) in &net.blocks {
        assert!(read(&(norm.running_mean.tensor() + norm.running_var.tensor())).iter().all(|value| value.is_finite()));
    }
}

fn a_second_backward_is_an_error(device: &Device) {
    let x = input(device).tracked();
    for counts in [&[4][..], &[2, 2]] {
        let shared = chain(x.clone(), counts, &Tensor::tanh);
        let (first, second) = (shared.clone().exp().sum_all(), shared.sigmoid().sum_all());
        first.clone().backward().unwrap();
        assert!(matches!(first.clone().backward(), Err(Error::GraphConsumed)));
        assert!(matches!(second.clone().backward(), Err(Error::GraphConsumed)));
        assert_eq!(allocated(device), UNIT + 2 * BLOCK);
    }
    // A leaf is no graph, so it serves any number of passes.
    assert!(x.clone().sum_all().backward().unwrap().of(&x).is_some());
}

fn a_weight_that_is_read_after_its_change_is_an_error(device: &Device) {
    let takes: [fn(Tensor) -> Tensor; 4] =
        [|w| w, |w| w.unsqueeze(0).transpose(0, 1), |w| w.cast(DType::BF16), |w| w.chunk(0, 2).remove(1)];
    let changes: [fn(&Param); 2] =
        [|weight| weight.update(|value| value * 0.5), |weight| weight.set(weight.tensor() * 0.5).unwrap()];
    for (take, change) in takes.into_iter().flat_map(|take| changes.map(|change| (take, change))) {
        let weight = Param::new(input(device));
        let gradient = |y| backward_from_ones(y).map(|gradients| read(gradients.get(&weight).unwrap()));
        let kept = take(weight.tensor());
        let (expected, read_in_time) = (gradient(kept.clone().tanh()).unwrap(), kept.clone().tanh());
        change(&weight);
        assert_eq!(gradient(read_in_time.reshape([kept.count()])).unwrap(), expected);

        let before = allocated(device);
        assert!(matches!(gradient(kept.clone().tanh()), Err(Error::OutdatedWeight)));
        assert!(matches!(gradient(kept.clone().unsqueeze(0).tanh()), Err(Error::OutdatedWeight)));
        assert_eq!(allocated(device), before);
        gradient(take(weight.tensor()).tanh() * kept.detach()).unwrap();
    }
}

fn untracked_losses_are_an_error(device: &Device) {
    let (weight, frozen) = (Param::new(input(device)), Param::new(input(device)));
    frozen.set_trainable(false);
    let losses = [
        input(device).sum_all(),
        frozen.tensor().sum_all(),
        no_grad(|| weight.tensor().sum_all()),
        weight.tensor().sum_all().detach(),
        checkpoint(|| frozen.tensor().tanh().sum_all()),
    ];
    for loss in losses {
        assert!(matches!(loss.backward(), Err(Error::NotTracked)));
    }
}

/// Unwinds without a message.
fn give_up() {
    resume_unwind(Box::new(()))
}

fn expect_unwind<R>(work: impl FnOnce() -> R) {
    assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
}

/// The units that five ops keep, each of which saves its output: 5 on the plain tape, and otherwise 1.
fn units_kept(device: &Device) -> usize {
    let x = input(device).tracked();
    let before = allocated(device);
    let _y = chain(x.clone(), &[5], &Tensor::tanh);
    (allocated(device) - before) / UNIT
}

fn scopes_are_restored_after_a_panic(device: &Device) {
    op_by_op(device);
    expect_unwind(|| {
        checkpoint(|| {
            let _y = input(device).tracked().tanh();
            checkpoint(|| no_grad(give_up));
        });
    });
    assert_eq!((is_grad_enabled(), allocated(device), units_kept(device)), (true, 0, 5));
    no_grad(|| {
        expect_unwind(|| no_grad(give_up));
        assert!(!is_grad_enabled());
    });
    checkpoint(|| {
        expect_unwind(|| checkpoint(give_up));
        assert_eq!(units_kept(device), 1);
    });
    assert_eq!((is_grad_enabled(), allocated(device), units_kept(device)), (true, 0, 5));
}

fn a_panic_in_a_backward_rule_frees_the_step(device: &Device) {
    op_by_op(device);
    expect_unwind(|| -> Result<Gradients> {
        let x = chain(input(device).tracked(), &[2, 2], &Tensor::tanh);
        backward_from_ones(TapeEntry::new([&x]).record(x, |_, _| give_up()).exp())
    });
    assert_eq!((is_grad_enabled(), allocated(device), units_kept(device)), (true, 0, 5));
}

fn scopes_cover_one_thread(device: &Device) {
    op_by_op(device);
    let on_another_thread = || thread::scope(|scope| scope.spawn(|| units_kept(device)).join().unwrap());
    assert_eq!([no_grad(on_another_thread), checkpoint(on_another_thread)], [5, 5]);
}
