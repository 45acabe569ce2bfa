//! Deferred ops: what runs as one kernel, what that holds, and that it changes no bits.

use std::{
    hint,
    sync::{Barrier, mpsc},
    thread,
};

use ebbtide::{
    Bytes, DType, Device, DeviceKind, Error, Generator, Param, Phase, Result, Tensor, checkpoint,
    nn::{Optimizer, Sgd},
    no_grad,
};
use ebbtide_testing::{Case, assert_values_close, cases, new_device_like, tolerance};

use crate::{
    offloading::confine,
    random_chain::RandomChain,
    support::{MIB, UNIT, allocated, backward_from_ones, checkpoint_if, input, peak_of, random, read},
};

pub fn cases() -> Vec<Case> {
    cases![
        random_chains_have_the_bits_of_their_ops_one_by_one,
        a_rotary_embedding_is_one_kernel_each_way,
        a_gate_is_one_kernel_each_way_and_saves_only_its_inputs,
        dropout_and_numbers_take_no_memory,
        a_product_takes_in_its_scale_and_its_sum,
        a_product_rounds_alike_wherever_a_checkpoint_ends,
        waiting_takes_no_more_memory,
        under_a_budget_forward_skips_what_it_would_only_evict,
        a_chain_in_place_counts_its_read_and_its_write,
        an_error_names_the_line_of_a_deferred_op,
        a_deferred_op_reads_the_weight_from_before_a_step,
        threads_share_a_deferred_value,
        a_product_that_another_thread_makes_still_gets_its_scale_and_sum,
        a_product_rounds_alike_whatever_is_done_with_the_gradients,
        an_error_that_was_read_is_not_reported_again,
        what_an_ended_thread_deferred_frees_its_operands,
    ]
}

pub fn bits(tensor: &Tensor) -> Vec<u32> {
    read(tensor).into_iter().map(f32::to_bits).collect()
}

/// The result, and the names of the kernels that gave it.
pub fn launches<R>(device: &Device, work: impl FnOnce() -> Result<R>) -> (R, Vec<&'static str>) {
    let (result, timeline) = device.timeline(work).unwrap();
    (result, timeline.points.iter().map(|point| point.op).collect())
}

pub fn unfused<R>(device: &Device, work: impl FnOnce() -> R) -> R {
    device.set_fusion(false);
    let result = work();
    device.set_fusion(true);
    result
}

fn random_chains_have_the_bits_of_their_ops_one_by_one(device: &Device) {
    // A card compiles a kernel for nearly each chain.
    let seeds = if device.kind() == DeviceKind::Cpu { 600 } else { 24 };
    let (mut fused_launches, mut plain_launches) = (0, 0);
    for seed in 0..seeds {
        // One device fuses only so many forms at first sight.
        let device = &new_device_like(device);
        let chain = RandomChain::new(seed, device);
        let run = |is_checkpointed| {
            let (results, launches) = launches(device, || chain.run(is_checkpointed));
            (Vec::from_iter(results.iter().map(bits)), launches.len())
        };
        let (plain, fused) = (unfused(device, || run(false)), run(false));
        assert!(fused.0 == plain.0, "seed {seed}");
        assert!(run(true).0 == plain.0, "seed {seed} in a checkpoint");
        (fused_launches, plain_launches) = (fused_launches + fused.1, plain_launches + plain.1);
    }
    assert!(3 * fused_launches < 2 * plain_launches, "{fused_launches} of {plain_launches} launches");
}

fn a_rotary_embedding_is_one_kernel_each_way(device: &Device) {
    let [x, dy] = [1, 2].map(|seed| random([2, 5, 3 * 16], seed, device).cast(DType::BF16));
    let (x, [cos, sin]) = (x.tracked(), [3, 4].map(|seed| random([5, 16], seed, device).cast(DType::BF16)));
    let run = || {
        let heads = x.clone().reshape([2, 5, 3, 16]).transpose(1, 2);
        let [first, second] = heads.clone().chunk(3, 2).try_into().unwrap();
        let y = heads * cos.clone() + Tensor::cat([-second, first], 3) * sin.clone();
        y.check()?;
        let gradients = y.clone().backward_from(dy.clone().reshape([2, 5, 3, 16]).transpose(1, 2))?;
        Ok([y, gradients.of(&x).unwrap().clone()])
    };
    let (results, kernels) = launches(device, run);
    assert_eq!(kernels, ["fused elementwise ops"; 2]);
    assert_eq!(results.each_ref().map(bits), unfused(device, run).unwrap().each_ref().map(bits));
}

fn a_gate_is_one_kernel_each_way_and_saves_only_its_inputs(device: &Device) {
    let (x, dy) = (random([32, 32], 1, device), random([32, 32], 2, device));
    let [gate, up, down] = [3, 4, 5].map(|seed| Param::new(random([32, 32], seed, device)));
    let project = |x: Tensor, weight: &Param| x.linear(weight.tensor(), None);
    let before = allocated(device);
    let (y, kernels) =
        launches(device, || Ok(project(project(x.clone(), &gate).silu() * project(x.clone(), &up), &down)));
    let elementwise = |kernels: Vec<_>| Vec::from_iter(kernels.into_iter().filter(|&name| name != "a matrix product"));
    assert_eq!(elementwise(kernels), ["fused elementwise ops"]);
    assert_eq!(allocated(device) - before, 4 * UNIT, "both projections, their gated product, and the result");
    assert_eq!(elementwise(launches(device, || y.backward_from(dy)).1), ["fused elementwise ops"]);
}

fn dropout_and_numbers_take_no_memory(device: &Device) {
    let x = input(device).tracked();
    let before = allocated(device);
    let (y, kernels) = launches(device, || Ok((x.clone() / 3.0).dropout(0.5, &mut Generator::new(0)) + x.clone()));
    assert_eq!((kernels.len(), allocated(device) - before), (1, UNIT));
    let slopes = read(backward_from_ones(y.clone()).unwrap().of(&x).unwrap());
    let expected = Vec::from_iter(read(&x).iter().zip(slopes).map(|(x, slope)| x * slope));
    assert_values_close(&read(&y), &expected, 1e-6);
}

/// A frozen layer with a bias, a scaled adapter, and a residual sum.
fn adapted(x: &Tensor, [base, bias, down, up]: &[Tensor; 4], regions: [bool; 3]) -> Tensor {
    let hidden = checkpoint_if(regions[0], || x.clone().tanh().linear(base.clone(), Some(bias.clone())));
    let hidden = x.clone() + hidden;
    let change = checkpoint_if(regions[1], || x.clone().linear(down.clone(), None).linear(up.clone(), None));
    checkpoint_if(regions[2], || hidden + change * 0.3).tanh()
}

fn adapter(dtype: DType, device: &Device) -> (Tensor, [Tensor; 4]) {
    let shapes: [&[usize]; 4] = [&[24, 24], &[24], &[8, 24], &[24, 8]];
    let weights = shapes.map(|shape| (random(shape, shape[0] as u64, device) * 0.2).cast(dtype).tracked());
    (random([2, 7, 24], 1, device).cast(dtype).tracked(), weights)
}

fn a_product_takes_in_its_scale_and_its_sum(device: &Device) {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let (x, weights) = adapter(dtype, device);
        let before = bits(&x);
        let (y, kernels) = launches(device, || Ok(adapted(&x, &weights, [false; 3])));
        let (tanh, product) = ("an elementwise op", "a matrix product");
        assert_eq!(kernels, [tanh, product, product, product, tanh]);
        let expected = unfused(device, || adapted(&x, &weights, [false; 3]));
        assert_values_close(&read(&y), &read(&expected), tolerance(dtype));
        assert_eq!(bits(&x), before, "the sum left its other operand as it was");
    }
}

fn a_product_rounds_alike_wherever_a_checkpoint_ends(device: &Device) {
    let (x, weights) = adapter(DType::BF16, device);
    let run = |regions| {
        let y = adapted(&x, &weights, regions);
        let gradients = backward_from_ones(y.clone()).unwrap();
        Vec::from_iter(weights.iter().chain([&x]).map(|leaf| gradients.of(leaf).unwrap()).chain([&y]).map(bits))
    };
    let plain = run([false; 3]);
    for choice in 1..8 {
        let regions = [1, 2, 4].map(|bit| choice & bit != 0);
        assert!(run(regions) == plain && checkpoint(|| run(regions)) == plain, "{regions:?}");
    }
}

fn waiting_takes_no_more_memory(device: &Device) {
    let x = input(device);
    // Each term is a kernel's result, so a sum that waited for all would hold them all.
    let sum = || (0..50).fold(x.clone(), |total, _| total + x.clone().softmax(0) * 2.0).check().unwrap();
    let halves = || Vec::from_iter((0..50).map(|_| x.clone().softmax(0).cast(DType::BF16)));
    assert!(peak_of(device, || no_grad(sum)) <= unfused(device, || peak_of(device, || no_grad(sum))));
    assert!(peak_of(device, halves) <= unfused(device, || peak_of(device, halves)));
}

fn an_error_names_the_line_of_a_deferred_op(device: &Device) {
    device.set_budget(Bytes(2 * MIB)).unwrap();
    let (column, row) = (random([1024, 1], 1, device), random([1024], 2, device));
    let (outer, line) = (column.exp() * row, line!());
    let Err(Error::OutOfMemory(error)) = outer.clone().sum_all().check() else { panic!("4 MiB fit in 2") };
    assert_eq!(error.place, format!("{}:{line}", file!()));
    assert!(outer.check().is_err(), "the value keeps its error");

    let unread = random([1024, 1], 1, device) + random([1024], 2, device);
    assert!(matches!(device.sync(), Err(Error::OutOfMemory(_))), "{unread:?} was never asked for");
}

fn a_deferred_op_reads_the_weight_from_before_a_step(device: &Device) {
    let mut weights = [Param::new(input(device))];
    let gradients = backward_from_ones(weights[0].tensor() * 1.0).unwrap();
    let (before, doubled) = (read(&weights[0].tensor()), no_grad(|| weights[0].tensor() * 2.0));
    Sgd::new(1.0).step(&mut weights, gradients).unwrap();
    assert_eq!(read(&doubled), Vec::from_iter(before.iter().map(|x| x * 2.0)));
    assert_eq!(read(&weights[0].tensor()), Vec::from_iter(before.iter().map(|x| x - 1.0)));
}

fn threads_share_a_deferred_value(device: &Device) {
    const THREADS: usize = 4;
    let start = || random([1 << 14], 1, device).tanh() * 2.0;
    let expected = [0, 1].map(|shift| bits(&(start() + shift as f32)));
    for _ in 0..50 {
        let (shared, barrier) = (start(), Barrier::new(THREADS));
        thread::scope(|scope| {
            for shift in (0..THREADS).map(|index| index % 2) {
                let (shared, barrier, expected) = (&shared, &barrier, &expected);
                scope.spawn(move || {
                    barrier.wait();
                    let seen = if shift == 0 { shared.clone() } else { shared.clone() + 1.0 };
                    assert!(bits(&seen) == expected[shift]);
                });
            }
        });
    }
}

fn a_product_that_another_thread_makes_still_gets_its_scale_and_sum(device: &Device) {
    let [ones, tens] = [1.0, 10.0].map(|value| Tensor::from_slice(&[value as f32; 4], [2, 2], device));
    let (sender, products) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        scope.spawn(move || {
            for turn in 0..5000 {
                sender.send(ones.clone().matmul(ones.clone())).unwrap();
                (0..turn % 200).for_each(|_| hint::spin_loop());
                // An upload makes this thread's product.
                drop(Tensor::from_slice(&[0], [1], device));
            }
        });
        products.into_iter().for_each(|product| assert_eq!(read(&(product * 3.0 + tens.clone())), [16.0; 4]));
    });
}

fn a_product_rounds_alike_whatever_is_done_with_the_gradients(device: &Device) {
    let trained = |is_offloaded: bool, is_during_backward: bool| {
        let device = &new_device_like(device);
        if is_offloaded {
            confine(2 * MIB, device).unwrap();
        }
        let mut weights = Vec::from_iter((0..12).map(|seed| Param::new(random([256, 256], seed, device) * 0.1)));
        let layer = |x: Tensor, weight: &Param| ((x.clone() * 0.3).linear(weight.tensor(), None) + x).tanh();
        let loss = weights.iter().fold(random([8, 256], 99, device).cast(DType::BF16), layer).sum_all();
        match is_during_backward {
            true => drop(Sgd::new(0.1).step_during_backward(&mut weights, loss).unwrap()),
            false => Sgd::new(0.1).step(&mut weights, loss.backward().unwrap()).unwrap(),
        }
        assert_eq!(device.memory_stats().peak_on_host.0 > 0, is_offloaded);
        Vec::from_iter(weights.iter().flat_map(|weight| bits(&weight.tensor())))
    };
    let plain = trained(false, false);
    assert!(trained(true, false) == plain && trained(false, true) == plain && trained(true, true) == plain);
}

fn an_error_that_was_read_is_not_reported_again(device: &Device) {
    device.set_host_limit(Bytes(0)).unwrap();
    device.set_budget(Bytes(2 * MIB)).unwrap();
    let large = random([1024, 1], 0, device) + random([1024], 1, device);
    let later = large.clone().tanh();
    assert!(matches!(large.check(), Err(Error::OutOfMemory(_))));
    device.sync().unwrap();
    assert!(later.check().is_err());
}

fn what_an_ended_thread_deferred_frees_its_operands(device: &Device) {
    let first_row = |device: Device| thread::spawn(move || random([256, 1024], 0, &device).slice(0, ..1) * 2.0);
    let _rows = [(); 8].map(|()| first_row(device.clone()).join().unwrap());
    device.sync().unwrap();
    assert!(device.memory_stats().allocated < Bytes(MIB));
}

fn a_chain_in_place_counts_its_read_and_its_write(device: &Device) {
    let x = random([1024], 0, device);
    let (_, profile) = device.profile(|| x.tanh().check()).unwrap();
    assert_eq!(profile.by_op[0].bytes, Bytes(2 * 4096));
}

fn under_a_budget_forward_skips_what_it_would_only_evict(_: &Device) {
    let forward_ms = |budget: usize| {
        let device = &Device::dry();
        device.set_budget(Bytes(budget * MIB)).unwrap();
        let weight = Tensor::zeros([64, 128], DType::F32, device).tracked();
        let gated = |x: Tensor, _| {
            let [gate, value] = x.matmul(weight.clone()).chunk(1, 2).try_into().unwrap();
            gate.sigmoid() * value.tanh()
        };
        let x = Tensor::zeros([1 << 16, 64], DType::F32, device);
        let (_, timeline) = device.timeline(|| (0..40).fold(x, gated).sum_all().backward()).unwrap();
        timeline.points.iter().take_while(|point| point.phase == Phase::Forward).last().unwrap().ms
    };
    let [short, ample] = [512, 4096].map(forward_ms);
    assert!(short < 0.9 * ample, "{short} against {ample}");
}
