//! A checkpoint changes no result.

use std::thread;

use ebbtide::{DType, Device, Generator, Tensor, checkpoint, no_grad};
use ebbtide_testing::{Case, cases};

use crate::support::{Net, assert_same, backward_from_ones, chain, checkpoint_if, input, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        a_network_gets_the_plain_gradients,
        behind_a_frozen_stem,
        running_statistics_move_once,
        dropout_draws_once,
        several_outputs,
        a_value_that_leaves_its_region_and_is_saved_there_too,
        no_grad_inside,
        a_region_that_overwrites_its_input,
        the_closure_runs_once,
        a_replay_reads_the_weights_of_the_forward_pass,
        a_replay_keeps_the_precision_of_the_forward_pass,
        backward_inside_a_region,
        backward_on_another_thread,
    ]
}

/// `model` gets a tracked input, and whether to use checkpoints.
#[track_caller]
fn assert_unchanged(device: &Device, model: impl Fn(Tensor, bool) -> Tensor) {
    let x = input(device).tracked();
    let [plain, checkpointed] = [false, true].map(|wanted| {
        let y = model(x.clone(), wanted);
        [read(&y), read(backward_from_ones(y).unwrap().of(&x).unwrap())]
    });
    assert_same(&checkpointed[0], &plain[0], DType::F32, device);
    assert_same(&checkpointed[1], &plain[1], DType::F32, device);
}

fn assert_net_unchanged(device: &Device, prepare: impl Fn(&Net)) {
    for dtype in [DType::F32, DType::BF16] {
        let [plain, flat, nested] = [0, 1, 2].map(|depth| {
            let net = Net::new(dtype, device);
            prepare(&net);
            net.flatten(&net.loss(depth).backward().unwrap())
        });
        assert_same(&flat, &plain, dtype, device);
        assert_same(&nested, &plain, dtype, device);
    }
}

fn a_network_gets_the_plain_gradients(device: &Device) {
    assert_net_unchanged(device, |_| ());
}

/// The first region's input is then not tracked.
fn behind_a_frozen_stem(device: &Device) {
    assert_net_unchanged(device, |net| net.stem.set_trainable(false));
}

fn running_statistics_move_once(device: &Device) {
    let statistics = |net: &Net| -> Vec<f32> {
        let params = net.blocks.iter().flat_map(|(_, norm)| [&norm.running_mean, &norm.running_var]);
        params.flat_map(|param| read(&param.tensor())).collect()
    };
    let [plain, nested] = [0, 2].map(|depth| {
        let net = Net::new(DType::F32, device);
        for _ in 0..2 {
            let (at_first, loss) = (statistics(&net), net.loss(depth));
            let after_forward = statistics(&net);
            loss.backward().unwrap();
            assert_ne!(after_forward, at_first);
            assert_eq!(statistics(&net), after_forward);
        }
        statistics(&net)
    });
    assert_same(&nested, &plain, DType::F32, device);
}

fn dropout_draws_once(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        let mut generator = Generator::new(4);
        let y = checkpoint_if(wanted, || x.dropout(0.5, &mut generator).tanh().dropout(0.25, &mut generator).exp());
        y.dropout(0.5, &mut generator)
    });
}

fn several_outputs(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        let (a, [b, unused], view) = checkpoint_if(wanted, || {
            let shared = x.tanh() * 2.0;
            (shared.clone().exp(), [shared.clone().sigmoid(), shared.clone().relu()], shared.narrow(0, 5, 1))
        });
        drop(unused);
        checkpoint_if(wanted, || a * b.clone()).sqrt() + b * view
    });
}

fn a_value_that_leaves_its_region_and_is_saved_there_too(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        let mut smuggled = Vec::new();
        let y = checkpoint_if(wanted, || {
            let inner = checkpoint_if(wanted, || {
                smuggled.push(x.tanh());
                smuggled[0].clone().exp()
            });
            smuggled.push(inner.clone());
            inner.sigmoid()
        });
        // Both are overwritten here, while the regions still wait for their old values.
        smuggled.into_iter().fold(y, |y, value| y + value * 3.0)
    });
}

fn no_grad_inside(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        checkpoint_if(wanted, || {
            let gate = no_grad(|| checkpoint_if(wanted, || (x.clone() * 3.0).sigmoid()) + 1.0);
            assert!(!gate.is_tracked());
            // A value from the host has no recipe.
            let from_host = Tensor::from_slice(&read(&gate), gate.shape(), device);
            ((x * gate).tanh() * from_host).exp()
        })
    });
}

fn a_region_that_overwrites_its_input(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        let nobody_elses = x * 2.0;
        checkpoint_if(wanted, || {
            let [first, second] = [0, 512].map(|start| nobody_elses.clone().narrow(0, start, 512));
            (Tensor::cat([second.exp(), first], 0) + (nobody_elses + 1.0)).tanh()
        })
    });
}

fn the_closure_runs_once(device: &Device) {
    let mut runs = [0; 2];
    let y = checkpoint(|| {
        runs[0] += 1;
        let inner = checkpoint(|| {
            runs[1] += 1;
            input(device).tracked().tanh().exp()
        });
        inner.sigmoid()
    });
    assert_eq!(backward_from_ones(y).unwrap().len(), 1);
    assert_eq!(runs, [1, 1]);
}

fn a_replay_reads_the_weights_of_the_forward_pass(device: &Device) {
    let [plain, nested] = [0, 2].map(|depth| {
        let net = Net::new(DType::F32, device);
        let loss = net.loss(depth);
        for param in net.blocks.iter().flat_map(|(weight, norm)| [weight, &norm.bias]) {
            param.update(|value| value + 1.0);
        }
        net.flatten(&loss.backward().unwrap())
    });
    assert_same(&nested, &plain, DType::F32, device);
}

fn a_replay_keeps_the_precision_of_the_forward_pass(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        let weight = random([64, 64], 2, device) * 1.001;
        device.set_tf32(false);
        let y = checkpoint_if(wanted, || (x.reshape([16, 64]) * 1.001).matmul(weight).tanh() * 2.0);
        device.set_tf32(wanted);
        y
    });
}

fn backward_inside_a_region(device: &Device) {
    assert_unchanged(device, |x, wanted| {
        checkpoint_if(wanted, || {
            let hidden = x.tanh();
            let probe = hidden.clone().detach().tracked();
            let slopes = backward_from_ones(checkpoint_if(wanted, || probe.clone().exp().sigmoid())).unwrap();
            (hidden * slopes.of(&probe).unwrap().clone().detach()).exp()
        })
    });
}

fn backward_on_another_thread(device: &Device) {
    let x = input(device).tracked();
    let [plain, nested] = [&[12][..], &[2, 2, 3]].map(|counts| {
        let y = chain(x.clone(), counts, &Tensor::tanh);
        read(thread::spawn(|| backward_from_ones(y)).join().unwrap().unwrap().of(&x).unwrap())
    });
    assert_same(&nested, &plain, DType::F32, device);
}
