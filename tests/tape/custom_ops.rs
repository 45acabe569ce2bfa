//! Ops written with the public API alone. One counts its launches, which shows how much a replay does.

use ebbtide::{
    DType, Device, Error, Tensor, checkpoint,
    op::{Call, Kernel, TapeEntry},
};
use ebbtide_testing::{Case, assert_close, cases, check_gradients};

use crate::{
    kernels::{Halve, launches, square_and_cube},
    support::{chain, op_by_op, random, read},
};

pub fn cases() -> Vec<Case> {
    cases![
        a_custom_kernel_runs_and_differentiates,
        a_custom_op_with_two_outputs,
        a_missing_kernel_is_an_error,
        a_replay_runs_each_call_once,
        nested_regions_replay_once_a_level,
        forks_and_joins_replay_once,
        a_replay_makes_only_what_is_needed,
    ]
}

fn a_custom_kernel_runs_and_differentiates(device: &Device) {
    let (x, halve) = (random([3, 5], 1, device), Halve::default());
    let expected: Vec<_> = read(&x).iter().map(|x| 0.5 * x).collect();
    assert_close(&halve.apply(x.clone().cast(DType::BF16)), &expected, 0.0);
    check_gradients(&[x], |x| checkpoint(|| halve.apply(x[0].clone().transpose(0, 1)).exp()));
}

/// `x²` and `x³`. Saves `x`.
fn powers(x: Tensor) -> Vec<Tensor> {
    let entry = TapeEntry::new([&x]);
    let (saved, x) = (entry.save_for(0, &x), x.detach());
    let square = x.clone() * x.clone();
    entry.record_many(vec![square.clone(), square * x], move |gradients, slots| {
        let x = saved.unwrap().take();
        for (gradient, slope) in gradients.into_iter().zip([x.clone() * 2.0, x.clone() * x * 3.0]) {
            gradient.into_iter().for_each(|gradient| slots.add(0, gradient * slope.clone()));
        }
    })
}

fn a_custom_op_with_two_outputs(device: &Device) {
    let inputs = [random([9], 1, device)];
    check_gradients(&inputs, |x| Tensor::cat(checkpoint(|| powers(x[0].clone().tanh())), 0));
    check_gradients(&inputs, |x| Tensor::cat(checkpoint(|| square_and_cube(x[0].clone().tanh())), 0));
    for used in 0..2 {
        check_gradients(&inputs, |x| checkpoint(|| powers(x[0].clone().tanh())).remove(used));
    }
}

fn a_missing_kernel_is_an_error(device: &Device) {
    struct Unwritten;
    impl Kernel for Unwritten {
        fn name(&self) -> &'static str {
            "the unwritten op"
        }
    }
    let y = Call::new(device, Unwritten).output([4], DType::F32).run().relu();
    assert!(matches!(y.to_vec::<f32>(), Err(Error::Unavailable(message)) if message.contains("the unwritten op")));
}

fn chain_launches(device: &Device, counts: &[usize]) -> [usize; 2] {
    launches(device, |x, halve| chain(x, counts, &|x| halve.apply(x).tanh()))
}

fn a_replay_runs_each_call_once(device: &Device) {
    assert_eq!(chain_launches(device, &[64]), [64, 0]);
    assert_eq!(chain_launches(device, &[1, 64]), [64, 64]);
    // A region's output stays for the next region, so three calls need no replay.
    assert_eq!(chain_launches(device, &[4, 16]), [64, 64 - 3]);
}

fn nested_regions_replay_once_a_level(device: &Device) {
    assert_eq!(chain_launches(device, &[1, 1, 1, 1, 64]), [64, 64]);
    // Of five levels of regions in pairs, all but the outermost replay half of the calls to get their borders back.
    // The innermost regions then replay the 32 calls that are not at their ends. The very last output was not kept.
    assert_eq!(chain_launches(device, &[2, 2, 2, 2, 2, 2]), [64, 4 * 32 + 32 + 1]);
}

/// A replay that followed each path would take 2⁴⁰ calls.
fn forks_and_joins_replay_once(device: &Device) {
    op_by_op(device);
    let diamonds = |x, halve: &Halve| chain(x, &[40], &|x| halve.apply(x.clone()) + halve.apply(x));
    assert_eq!(launches(device, |x, halve| checkpoint(|| diamonds(x, halve).tanh() * 2.0)), [80, 80]);
}

fn a_replay_makes_only_what_is_needed(device: &Device) {
    let model = |x: Tensor, halve: &Halve| {
        checkpoint(|| {
            let _unused = halve.apply(x.clone()).exp();
            let before_a_save = halve.apply(x.clone());
            halve.apply(before_a_save.tanh()) + halve.apply(x)
        })
    };
    assert_eq!(launches(device, model), [4, 1]);
}
