//! Nothing recurses along a chain. These run on a dry device, on a stack with less room for each op than any call takes.

use std::thread;

use ebbtide::{Bytes, Device, Tensor};
use ebbtide_device::Need;
use ebbtide_testing::{Case, cases, dry_without_host};

use crate::support::{KIB, UNIT, allocated, backward_from_ones, chain, checkpoint_if, input};

pub fn cases() -> Vec<Case> {
    cases![
        a_million_ops_drop,
        plain,
        evicted,
        within_a_checkpoint,
        of_regions_within_a_region,
        through_a_failed_backward
    ]
}

const OPS: usize = 40_000;

fn on_a_small_stack(work: impl FnOnce(Tensor) + Send) {
    let dry = dry_without_host();
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(256 * KIB);
        worker.spawn_scoped(scope, || work(input(&dry).tracked())).unwrap();
    });
    assert_eq!(allocated(&dry), 0);
}

/// The last op saves its output, so a replay has to cross all the others.
fn drop_and_differentiate(counts: &[usize], is_checkpointed: bool) {
    on_a_small_stack(|x| {
        let forward = || checkpoint_if(is_checkpointed, || chain(x.clone(), counts, &|x| -x).tanh());
        drop(forward());
        assert!(backward_from_ones(forward()).unwrap().of(&x).is_some());
    });
}

fn a_million_ops_drop(_: &Device) {
    on_a_small_stack(|x| drop(chain(x, &[1_000_000], &|x| -x)));
}

/// Each evicted value holds on to the one before it.
fn evicted(_: &Device) {
    on_a_small_stack(|x| {
        crate::support::op_by_op(x.device());
        let forward = || {
            let y = chain(x.clone(), &[OPS], &Tensor::tanh);
            assert_eq!(x.device().reclaim(usize::MAX, Need::All), (OPS - 1) * UNIT);
            y
        };
        // A device without a budget would say that it is full.
        x.device().set_budget(Bytes(1 << 40)).unwrap();
        drop(forward());
        assert!(backward_from_ones(forward()).unwrap().of(&x).is_some());
    });
}

fn plain(_: &Device) {
    drop_and_differentiate(&[OPS], false);
}

fn within_a_checkpoint(_: &Device) {
    drop_and_differentiate(&[OPS], true);
}

fn of_regions_within_a_region(_: &Device) {
    drop_and_differentiate(&[OPS, 1], true);
}

fn through_a_failed_backward(_: &Device) {
    on_a_small_stack(|x| {
        let y = chain(x, &[OPS], &|x| -x);
        let failed = y.zeros_like().to_device(&dry_without_host()).to_device(y.device());
        assert!(y.backward_from(failed).is_err());
    });
}
