//! The host may update any block in the card's place, so both must give the bits of plain `f32` arithmetic.

use ebbtide::{op::Call, prelude::*};
use ebbtide_device::{
    Kernel,
    kernels::{AdamWStep, FindNotFinite, SgdStep},
};
use ebbtide_testing::{Case, cases, random_values};

use crate::support::read;

pub fn cases() -> Vec<Case> {
    cases![sgd_rounds_each_operation, adamw_rounds_each_operation, a_witness_is_zero_or_nan]
}

/// Each element keeps its magnitude from step to step, so that its moments become denormal or huge too.
pub fn awkward_values(count: usize, seed: u64) -> Vec<f32> {
    let scales = [1.0, 0.0, 1e-3, 1e-42, 1e-38, 1e-20, 1e-22, 1e10, 1e19, 1e36, 1e-8];
    random_values(count, seed).into_iter().zip(scales.into_iter().cycle()).map(|(x, scale)| x * scale).collect()
}

/// Six steps of `kernel(t)` on `N` arrays, against `rule` on each element.
fn compare<const N: usize, K: Kernel + Copy>(
    device: &Device,
    kernel: impl Fn(i32) -> K,
    rule: impl Fn(K, f32, [f32; N]) -> [f32; N],
) {
    // One is read in packs and by several threads, and the other an element at a time.
    for count in [100_000, 1237] {
        let weights = awkward_values(count, 0).into_iter().enumerate().map(|(i, x)| if i % 3 == 0 { 0.1 } else { x });
        let mut expected = Vec::from_iter(weights.map(|x| std::array::from_fn(|k| if k == 0 { x } else { 0.0 })));
        let column = |rows: &[[f32; N]], k: usize| Vec::from_iter(rows.iter().map(|row| row[k]));
        let mut arrays: [_; N] = std::array::from_fn(|k| Tensor::from_slice(&column(&expected, k), [count], device));
        for t in 1..=6 {
            let gradient = awkward_values(count, t as u64);
            expected.iter_mut().zip(&gradient).for_each(|(row, &gradient)| *row = rule(kernel(t), gradient, *row));
            let inputs = [Tensor::from_slice(&gradient, [count], device), Tensor::zeros([], DType::I32, device)];
            arrays = arrays.into_iter().fold(Call::new(device, kernel(t)).inputs(&inputs), Call::update).run_array();
            for (k, array) in arrays.iter().enumerate() {
                for (i, (got, wanted)) in read(array).into_iter().zip(column(&expected, k)).enumerate() {
                    assert!(got.to_bits() == wanted.to_bits(), "step {t}, array {k}, element {i}: {got:e}, {wanted:e}");
                }
            }
        }
    }
}

fn sgd_rounds_each_operation(device: &Device) {
    for weight_decay in [0.0, 0.013] {
        let plain = SgdStep { lr: 0.07, momentum: 0.0, weight_decay };
        compare(device, |_| plain, |k, g, [w]| [w - k.lr * (g + k.weight_decay * w)]);
        let rule = |k: SgdStep, g, [w, v]: [f32; 2]| {
            let v = k.momentum * v + (g + k.weight_decay * w);
            [w - k.lr * v, v]
        };
        compare(device, |_| SgdStep { momentum: 0.9, ..plain }, rule);
    }
}

fn adamw_rounds_each_operation(device: &Device) {
    for (eps, weight_decay) in [(1e-8, 0.1), (f32::MIN_POSITIVE, 0.0)] {
        let corrections = |t| [1.0 - 0.9_f32.powi(t), 1.0 - 0.999_f32.powi(t)];
        let kernel = |t| AdamWStep { lr: 3e-3, rates: [0.1, 0.001], corrections: corrections(t), eps, weight_decay };
        compare(device, kernel, |k, g, [w, m, v]| {
            let g = g.clamp(-AdamWStep::MAX_GRADIENT, AdamWStep::MAX_GRADIENT);
            let (m, v) = (m + k.rates[0] * (g - m), v + k.rates[1] * (g * g - v));
            let step = k.lr * (m / k.corrections[0]) / ((v / k.corrections[1]).sqrt() + k.eps);
            [w * (1.0 - k.lr * k.weight_decay) - step, m, v]
        });
    }
}

fn a_witness_is_zero_or_nan(device: &Device) {
    let witness = |inputs: &[&Tensor]| {
        let call = Call::new(device, FindNotFinite).inputs(inputs.iter().copied());
        call.output([], DType::F32).run()
    };
    let step_unless = |witness: &Tensor| {
        let [gradient, weight] = [1.0, 3.0].map(|value| Tensor::full([], value, DType::F32, device));
        let call = Call::new(device, SgdStep { lr: 1.0, momentum: 0.0, weight_decay: 0.0 });
        read(&call.inputs([&gradient, witness]).update(weight).run())[0]
    };
    let mut values = vec![60_000.0; 300_001];
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let tensor = |values: &[f32]| Tensor::from_slice(values, [values.len()], device).cast(dtype);
        let sound = tensor(&values);
        let passed = witness(&[&sound, &sound]);
        assert_eq!((read(&passed)[0].to_bits(), step_unless(&passed)), (0, 2.0));
        for (position, bad) in [(0, f32::NAN), (150_000, f32::INFINITY), (300_000, f32::NEG_INFINITY)] {
            let old = std::mem::replace(&mut values[position], bad);
            let failed = witness(&[&witness(&[&tensor(&values), &sound]), &passed]);
            assert!(read(&failed)[0].is_nan() && step_unless(&failed) == 3.0, "{dtype} at {position}");
            values[position] = old;
        }
    }
}
