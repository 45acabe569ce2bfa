//! Smooth activations, and other functions of one tensor.

use std::f64::consts::PI;

use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, assert_exactly, only},
    input::{FLOATS, Lie, activation},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![values_and_gradients, powers, gates_keep_the_digits_of_f32, gates_saturate_and_keep_nans, slopes_at_kinks]
}

const SHAPES: [&[usize]; 4] = [&[], &[0, 3], &[3, 5, 7], &[2, 16, 3, 2]];

type Function = (&'static str, fn(Tensor) -> Tensor, fn(Real) -> Real);

/// `first + first * ratio(1) + first * ratio(1) * ratio(2) + ...`
fn series(first: Real, ratio: impl Fn(f64) -> Real) -> Real {
    let next = |&(term, n): &(Real, f64)| Some((term * ratio(n), n + 1.0));
    std::iter::successors(Some((first, 1.0)), next).take(80).map(|(term, _)| term).sum()
}

fn gelu(x: Real) -> Real {
    x * ((x * x * -0.5).exp() / (2.0 * PI).sqrt() * series(x, |n| x * x / (2.0 * n + 1.0)) + 0.5)
}

fn gelu_tanh(x: Real) -> Real {
    let doubled = ((x + x * x * x * 0.044715) * (2.0 / PI).sqrt() * 2.0).exp();
    x * 0.5 * ((doubled - 1.0) / (doubled + 1.0) + 1.0)
}

fn hardsigmoid(x: Real) -> Real {
    ((x + 3.0).relu() - (x - 3.0).relu()) / 6.0
}

const GATES: [Function; 5] = [
    ("gelu", Tensor::gelu, gelu),
    ("gelu_tanh", Tensor::gelu_tanh, gelu_tanh),
    ("silu", Tensor::silu, |x| x * x.sigmoid()),
    ("hardswish", Tensor::hardswish, |x| x * hardsigmoid(x)),
    ("hardsigmoid", Tensor::hardsigmoid, hardsigmoid),
];

fn values_and_gradients(device: &Device) {
    let others: [Function; 3] = [
        ("abs", Tensor::abs, |x| x.relu() + (x * -1.0).relu()),
        ("sin", Tensor::sin, |x| series(x, |n| x * x / (-2.0 * n * (2.0 * n + 1.0)))),
        ("cos", Tensor::cos, |x| series(Real::new(1.0), |n| x * x / (-2.0 * n * (2.0 * n - 1.0)))),
    ];
    for (name, op, reference) in GATES.into_iter().chain(others) {
        for shape in SHAPES {
            // From -4 to 4, between the kinks.
            let input = activation(shape).shaped_by(|value| ((value * 16.0).floor() + 0.5) / 4.0);
            Check::new(name, [input]).run(device, |x| op(only(x)), |x| x[0].map(reference));
        }
    }
}

fn powers(device: &Device) {
    for shape in SHAPES {
        for exponent in [-1.5, 0.0, 0.5, 1.0, 2.0] {
            let check = Check::new(format!("x^{exponent}"), [activation(shape).positive()]);
            check.run(device, |x| only(x).powf(exponent), |x| x[0].map(|x| (x.ln() * f64::from(exponent)).exp()));
        }
        Check::new("x^3", [activation(shape)]).run(device, |x| only(x).powf(3.0), |x| x[0].map(|x| x * x * x));
    }
}

/// Each value against its own size, which a check against the largest would not see in the left tail.
fn gates_keep_the_digits_of_f32(device: &Device) {
    let values: Vec<_> = (-500..500).map(|step| (step as f32 + 0.5) / 100.0).collect();
    for (name, op, reference) in &GATES[..3] {
        let inputs = [Array::new(&[values.len()], &values)];
        let output = inputs[0].map(reference);
        let (expected, slopes) = (output.to_f32(), output.gradients(&vec![1.0; values.len()], &inputs).remove(0));
        let x = Tensor::from_slice(&values, [values.len()], device).tracked();
        let y = op(x.clone());
        let actual = y.to_vec::<f32>().unwrap();
        let gradient = y.sum_all().backward().unwrap().of(&x).unwrap().to_vec::<f32>().unwrap();
        for (i, x) in values.iter().enumerate() {
            // Rounding the exponent, which grows as x² or so, costs any formula that much.
            let allowed = f32::EPSILON * (8.0 + x * x);
            assert!((actual[i] / expected[i] - 1.0).abs() <= allowed, "{name}({x}): {} for {}", actual[i], expected[i]);
            assert!((gradient[i] - slopes[i]).abs() <= allowed, "{name}'({x}): {} for {}", gradient[i], slopes[i]);
        }
    }
}

fn gates_saturate_and_keep_nans(device: &Device) {
    for (name, op, _) in &GATES[..4] {
        for dtype in FLOATS {
            let values = [-32768.0, -200.0, -128.0, 0.0, 64.0, 200.0, 32768.0, f32::NAN];
            let x = Lie::RowMajor.floats(&values, &[8], dtype, device);
            assert_exactly(name, &op(x.clone()), &[0.0, 0.0, 0.0, 0.0, 64.0, 200.0, 32768.0, f32::NAN]);
            let x = x.slice(0, ..7).tracked();
            let gradients = op(x.clone()).cast(DType::F32).sum_all().backward().unwrap();
            assert_exactly(name, gradients.of(&x).unwrap(), &[0.0, 0.0, 0.0, 0.5, 1.0, 1.0, 1.0]);
        }
    }
}

fn slopes_at_kinks(device: &Device) {
    let x = Tensor::from_slice(&[-3.0_f32, 0.0, 3.0], [3], device).tracked();
    let expect = |name, y: Tensor, slopes: [f32; 3]| {
        assert_exactly(name, y.sum_all().backward().unwrap().of(&x).unwrap(), &slopes);
    };
    expect("hardswish", x.clone().hardswish(), [0.0, 0.5, 1.0]);
    expect("hardsigmoid", x.clone().hardsigmoid(), [0.0, 1.0 / 6.0, 0.0]);
    expect("abs", x.clone().abs(), [-1.0, 0.0, 1.0]);
    expect("x^0", x.clone().powf(0.0), [0.0; 3]);
}
