use ebbtide::{DType, Device, Tensor, checkpoint, no_grad};
use ebbtide_testing::{Case, assert_close, cases, random_values, relative_distance, tolerance};

use crate::{
    check::{Check, assert_exactly, split},
    input::{Lie, activation, weight},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        linear_cross_entropy,
        the_padding_is_no_class,
        small_f16_gradients_survive,
        it_never_holds_all_the_logits,
        cross_entropy_overwrites_its_logits,
        impossible_classes_add_nothing,
    ]
}

fn random(shape: [usize; 2], seed: u64, device: &Device) -> Tensor {
    Tensor::from_slice(&random_values(shape[0] * shape[1], seed), shape, device)
}

/// The bytes that `work` adds to the peak.
pub fn extra_peak(device: &Device, work: impl FnOnce()) -> usize {
    let before = device.memory_stats().allocated;
    device.reset_peak();
    work();
    device.memory_stats().peak_allocated.0 - before.0
}

fn linear_cross_entropy(device: &Device) {
    // One chunk and several, with and without padding.
    let sizes: [(&[usize], usize, usize); 5] =
        [(&[2, 3], 5, 7), (&[4], 8, 64), (&[150], 16, 67), (&[], 3, 4), (&[0], 4, 3)];
    for (rows, k, classes) in sizes {
        let labels: Vec<_> =
            (1..=rows.iter().product::<usize>()).map(|row| (row * 3 % (classes + 1)) as i32 - 1).collect();
        let reference = |x: &[Array]| {
            let hidden = x[0].reshape(&[labels.len(), k]);
            let logit = |row, class| (0..k).map(|i| hidden.at(&[row, i]) * x[1].at(&[class, i])).sum::<Real>();
            let loss =
                |row, label| (0..classes).map(|class| logit(row, class).exp()).sum::<Real>().ln() - logit(row, label);
            let counted = labels.iter().enumerate().filter(|(_, label)| **label >= 0);
            let total = counted.clone().map(|(row, &label)| loss(row, label as usize)).sum::<Real>();
            Array::from_fn(&[], |_| total / counted.clone().count().max(1) as f64)
        };
        let op = |x| {
            let [hidden, weight] = split(x);
            hidden.linear_cross_entropy(weight, Lie::Unaligned.upload(&labels, 0, rows, device))
        };
        let inputs = [activation(&[rows, &[k]].concat()), weight(&[classes, k])];
        let check = |name| Check::new(name, inputs.clone()).gives(DType::F32).rounds_within();
        check("linear_cross_entropy").run(device, op, reference);
        check("linear_cross_entropy in a checkpoint").run(device, |x| checkpoint(|| op(x)), reference);
    }
}

fn the_padding_is_no_class(device: &Device) {
    let (hidden, weight) = (random([1, 8], 1, device), random([3, 8], 2, device));
    for hidden in [hidden.clone(), hidden.tracked()] {
        let loss = hidden.linear_cross_entropy(weight.clone(), Tensor::from_slice(&[3], [1], device));
        assert!(loss.item::<f32>().unwrap_err().to_string().contains("the label 3 is past an axis of 3"));
    }
}

fn small_f16_gradients_survive(device: &Device) {
    // The logits are about 17 apart, so the second class's probability is below what `f16` can hold.
    let hidden = Tensor::from_slice(&[1.0_f32, 0.0], [1, 2], device).cast(DType::F16).tracked();
    let weight = Tensor::from_slice(&[8.0_f32, 0.0, -10.0, 1.0], [2, 2], device);
    let loss = hidden.clone().linear_cross_entropy(weight, Tensor::zeros([1], DType::I32, device));
    let gradients = (loss * 65536.0).backward().unwrap();
    let second = gradients.of(&hidden).unwrap().clone().narrow(1, 1, 1);
    assert_close(&second, &[65536.0 * (-18.0_f32).exp()], tolerance(DType::F16));
}

fn it_never_holds_all_the_logits(device: &Device) {
    let ([rows, k], classes) = ([1024, 8], 3001);
    let (hidden, weight) = (random([rows, k], 1, device).tracked(), random([classes, k], 2, device).tracked());
    let labels = Tensor::arange(0..rows as i32, DType::I32, device);
    let fused = || hidden.clone().linear_cross_entropy(weight.clone(), labels.clone());
    let plain = || hidden.clone().linear(weight.clone(), None).cross_entropy(labels.clone());
    let peaks = [&fused as &dyn Fn() -> Tensor, &plain].map(|loss| extra_peak(device, || drop(loss().backward())));
    assert!(peaks[0] + rows * classes * 4 / 2 < peaks[1], "{peaks:?}");

    assert_close(&no_grad(fused), &plain().to_vec().unwrap(), tolerance(DType::F32));
    let gradients = [fused(), plain()].map(|loss| loss.backward().unwrap());
    for input in [&hidden, &weight] {
        let [fused, plain] = gradients.each_ref().map(|all| all.of(input).unwrap().to_vec().unwrap());
        assert!(relative_distance(&fused, &plain) < 1e-5);
    }
}

fn cross_entropy_overwrites_its_logits(device: &Device) {
    let labels = Tensor::arange(0..5, DType::I32, device);
    let logits = random([5, 50_257], 1, device).tracked();
    let kept = logits.clone().cross_entropy(labels.clone()).backward().unwrap();
    let (loss, mut given_up) = ((logits.clone() + 0.0).cross_entropy(labels), None);
    assert!(extra_peak(device, || given_up = loss.backward().ok()) < logits.count());
    assert_exactly("in place", given_up.unwrap().of(&logits).unwrap(), &kept.of(&logits).unwrap().to_vec().unwrap());
}

fn impossible_classes_add_nothing(device: &Device) {
    let mut logits = [f32::NEG_INFINITY; 100];
    (logits[70], logits[99]) = (3.0, 3.0);
    let loss = Tensor::from_slice(&logits, [1, 100], device).cross_entropy(Tensor::from_slice(&[70], [1], device));
    assert_close(&loss, &[2_f32.ln()], tolerance(DType::F32));
}
