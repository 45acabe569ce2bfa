//! The host may update any block in the card's place, so both must give the bits of plain `f32` arithmetic.

use ebbtide::{
    nn::{ParamGroup, Selection},
    op::Call,
    prelude::*,
};
use ebbtide_device::kernels::{AdamWStep, FindNotFinite, SgdStep, UpdateWeights, WeightStep};
use ebbtide_testing::{Case, cases, random_values};

use crate::support::read;

pub fn cases() -> Vec<Case> {
    cases![
        sgd_rounds_each_operation,
        adamw_rounds_each_operation,
        many_weights_take_one_call_and_get_the_bits_of_each_alone,
        a_witness_is_zero_or_nan
    ]
}

/// Each element keeps its magnitude from step to step, so that its moments become denormal or huge too.
pub fn awkward_values(count: usize, seed: u64) -> Vec<f32> {
    let scales = [1.0, 0.0, 1e-3, 1e-42, 1e-38, 1e-20, 1e-22, 1e10, 1e19, 1e36, 1e-8];
    random_values(count, seed).into_iter().zip(scales.into_iter().cycle()).map(|(x, scale)| x * scale).collect()
}

/// Six steps of `kernel(t)` on `N` arrays, against `rule` on each element.
fn compare<const N: usize, K: Copy>(
    device: &Device,
    kind: fn(K) -> WeightStep,
    kernel: impl Fn(i32) -> K,
    rule: impl Fn(K, f32, [f32; N]) -> [f32; N],
) {
    // One is read by several threads, and the other ends within a pack.
    for count in [100_000, 1237] {
        let weights = awkward_values(count, 0).into_iter().enumerate().map(|(i, x)| if i % 3 == 0 { 0.1 } else { x });
        let mut expected = Vec::from_iter(weights.map(|x| std::array::from_fn(|k| if k == 0 { x } else { 0.0 })));
        let column = |rows: &[[f32; N]], k: usize| Vec::from_iter(rows.iter().map(|row| row[k]));
        let mut arrays: [_; N] = std::array::from_fn(|k| Tensor::from_slice(&column(&expected, k), [count], device));
        for t in 1..=6 {
            let gradient = awkward_values(count, t as u64);
            expected.iter_mut().zip(&gradient).for_each(|(row, &gradient)| *row = rule(kernel(t), gradient, *row));
            let inputs = [Tensor::from_slice(&gradient, [count], device), Tensor::zeros([], DType::I32, device)];
            let call = Call::new(device, UpdateWeights(vec![kind(kernel(t))])).inputs(&inputs);
            arrays = arrays.into_iter().fold(call, Call::update).run_array();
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
        compare(device, WeightStep::Sgd, |_| plain, |k, g, [w]| [w - k.lr * (g + k.weight_decay * w)]);
        let rule = |k: SgdStep, g, [w, v]: [f32; 2]| {
            let v = k.momentum * v + (g + k.weight_decay * w);
            [w - k.lr * v, v]
        };
        compare(device, WeightStep::Sgd, |_| SgdStep { momentum: 0.9, ..plain }, rule);
    }
}

fn adamw_rounds_each_operation(device: &Device) {
    for (eps, weight_decay) in [(1e-8, 0.1), (f32::MIN_POSITIVE, 0.0)] {
        let corrections = |t| [1.0 - 0.9_f32.powi(t), 1.0 - 0.999_f32.powi(t)];
        let kernel = |t| AdamWStep { lr: 3e-3, rates: [0.1, 0.001], corrections: corrections(t), eps, weight_decay };
        compare(device, WeightStep::AdamW, kernel, |k, g, [w, m, v]| {
            let g = g.clamp(-AdamWStep::MAX_GRADIENT, AdamWStep::MAX_GRADIENT);
            let (m, v) = (m + k.rates[0] * (g - m), v + k.rates[1] * (g * g - v));
            let step = k.lr * (m / k.corrections[0]) / ((v / k.corrections[1]).sqrt() + k.eps);
            [w * (1.0 - k.lr * k.weight_decay) - step, m, v]
        });
    }
}

/// They fill several launches, and differ in size, dtype, settings and count of steps.
fn many_weights_take_one_call_and_get_the_bits_of_each_alone(device: &Device) {
    let group = || ParamGroup::new(|name| name.ends_with('3')).lr_factor(0.3).weight_decay(0.2);
    let new_optimizer = |kind| -> Box<dyn Optimizer> {
        match kind {
            0 => Box::new(Sgd::new(0.1).group(group())),
            1 => Box::new(Sgd::new(0.1).momentum(0.9).group(group())),
            2 => Box::new(AdamW::new(0.01).group(group())),
            _ => Box::new(AdamW::new(0.01).compact().group(group())),
        }
    };
    for kind in 0..4 {
        let values = |weight: usize, step: usize| {
            let count = [1, 2048, 7, 0, 2049, 64, 5003, 8, 4095][weight % 9];
            let dtype = if kind == 3 && weight.is_multiple_of(2) { DType::BF16 } else { DType::F32 };
            Tensor::from_slice(&random_values(count, (4 * weight + step) as u64), [count], device).cast(dtype)
        };
        let train = |weights_a_step: usize| {
            let weights = Vec::from_iter((0..100).map(|weight| (weight, Param::new(values(weight, 0)))));
            for part in weights.chunks(weights_a_step) {
                let mut model = Selection::from_iter(part.iter().map(|(at, param)| (at.to_string(), param.clone())));
                let mut optimizer = new_optimizer(kind);
                for step in 1..4 {
                    let mut gradients = Gradients::default();
                    for (at, param) in part.iter().filter(|(at, _)| at % 7 != step) {
                        gradients.insert(param, values(*at, step));
                    }
                    if !gradients.is_empty() {
                        let ((), timeline) = device.timeline(|| optimizer.step(&mut model, gradients)).unwrap();
                        assert!(timeline.points.iter().filter(|point| point.op.ends_with(" step")).count() <= 1);
                    }
                }
            }
            Vec::from_iter(weights.iter().flat_map(|(_, param)| read(&param.tensor())).map(f32::to_bits))
        };
        assert!(train(100) == train(1), "optimiser {kind}");
    }
}

fn a_witness_is_zero_or_nan(device: &Device) {
    let witness = |inputs: &[&Tensor]| {
        let call = Call::new(device, FindNotFinite).inputs(inputs.iter().copied());
        call.output([], DType::F32).run()
    };
    let step_unless = |witness: &Tensor| {
        let [gradient, weight] = [1.0, 3.0].map(|value| Tensor::full([], value, DType::F32, device));
        let step = WeightStep::Sgd(SgdStep { lr: 1.0, momentum: 0.0, weight_decay: 0.0 });
        let call = Call::new(device, UpdateWeights(vec![step]));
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
