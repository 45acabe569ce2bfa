use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{
    check::{Check, assert_exactly, only, split},
    failure::named,
    input::{FLOATS, Lie, activation},
    reference::Real,
};

pub fn cases() -> Vec<Case> {
    cases![
        a_number_over_a_tensor,
        activations,
        functions_of_positive_numbers,
        operators_with_a_number,
        operators_broadcast,
        one_tensor_on_both_sides,
        casts_between_floats,
        a_million_elements,
        nans_are_kept,
        extreme_inputs_saturate,
        gradients_at_kinks,
        a_quotient_by_a_number_is_rounded_once,
        gradients_at_bounds_and_at_nan
    ]
}

const SHAPES: [&[usize]; 7] = [&[], &[0, 3], &[7], &[64], &[2, 3, 5, 7], &[2, 16, 3, 8], &[2, 1, 3, 2, 2, 3]];

type Unary = (&'static str, fn(Tensor) -> Tensor, fn(Real) -> Real);
type Binary = (&'static str, fn(Tensor, Tensor) -> Tensor, fn(Real, Real) -> Real);

const OPERATORS: [Binary; 4] = [
    ("+", |a, b| a + b, |a, b| a + b),
    ("-", |a, b| a - b, |a, b| a - b),
    ("*", |a, b| a * b, |a, b| a * b),
    ("/", |a, b| a / b, |a, b| a / b),
];

fn check_unary(device: &Device, positive: bool, ops: &[Unary]) {
    for &(name, op, reference) in ops {
        for input in SHAPES.map(activation) {
            let input = if positive { input.positive() } else { input.off_grid() };
            Check::new(name, [input]).run(device, |x| op(only(x)), |x| x[0].map(reference));
        }
    }
}

fn activations(device: &Device) {
    let clamp = |x: Real| if (-0.25..=0.5).contains(&x.value) { x } else { Real::new(x.value.clamp(-0.25, 0.5)) };
    let ops: [Unary; 5] = [
        ("relu", Tensor::relu, Real::relu),
        ("sigmoid", Tensor::sigmoid, Real::sigmoid),
        ("tanh", Tensor::tanh, |x| ((x * 2.0).exp() - 1.0) / ((x * 2.0).exp() + 1.0)),
        ("exp", Tensor::exp, Real::exp),
        ("clamp", |x| x.clamp(-0.25, 0.5), clamp),
    ];
    check_unary(device, false, &ops);
}

fn functions_of_positive_numbers(device: &Device) {
    check_unary(device, true, &[("log", Tensor::log, Real::ln), ("sqrt", Tensor::sqrt, Real::sqrt)]);
}

fn operators_with_a_number(device: &Device) {
    let ops: [Unary; 8] = [
        ("-x", |x| -x, |x| x * -1.0),
        ("x + 3", |x| x + 3.0, |x| x + 3.0),
        ("x - 3", |x| x - 3.0, |x| x - 3.0),
        ("x * 3", |x| x * 3.0, |x| x * 3.0),
        ("x / 3", |x| x / 3.0, |x| x / 3.0),
        ("3 + x", |x| 3.0 + x, |x| x + 3.0),
        ("3 - x", |x| 3.0 - x, |x| Real::new(3.0) - x),
        ("3 * x", |x| 3.0 * x, |x| x * 3.0),
    ];
    check_unary(device, false, &ops);
}

fn operators_broadcast(device: &Device) {
    let broadcasts: [[&[usize]; 2]; 8] = [
        [&[3, 5], &[]],
        [&[16], &[3, 16]],
        [&[4, 1], &[1, 8]],
        [&[2, 5, 3, 4], &[5, 1, 1]],
        [&[2, 16, 3, 8], &[16, 1, 1]],
        [&[2, 1, 3, 1], &[2, 8, 3, 8]],
        [&[2, 1, 3, 1, 2, 1], &[3, 1, 2, 1, 3]],
        [&[0, 8], &[8]],
    ];
    for (name, op, reference) in OPERATORS {
        for [a, b] in SHAPES.map(|shape| [shape; 2]).into_iter().chain(broadcasts) {
            let op = |x| {
                let [a, b] = split(x);
                op(a, b)
            };
            Check::new(name, [activation(a), activation(b).positive()]).run(device, op, |x| x[0].zip(&x[1], reference));
        }
    }
}

fn one_tensor_on_both_sides(device: &Device) {
    for (name, op, reference) in OPERATORS {
        Check::new(format!("x {name} xᵀ"), [activation(&[8, 8]).positive()]).run(
            device,
            |x| op(x[0].clone().transpose(0, 1), only(x)),
            |x| crate::view::permute(&x[0], &[1, 0]).zip(&x[0], reference),
        );
    }
    Check::new("x * x", [activation(&[3, 8])]).run(device, |x| x[0].clone() * only(x), |x| x[0].map(|x| x * x));
}

fn casts_between_floats(device: &Device) {
    for shape in SHAPES {
        for dtype in FLOATS {
            let check = Check::new(format!("cast to {dtype}"), [activation(shape)]).gives(dtype).without_differences();
            check.run(device, |x| only(x).cast(dtype), |x| x[0].clone());
        }
    }
}

/// An odd count leaves a tail after the vectors.
fn a_million_elements(device: &Device) {
    let inputs = [activation(&[1_000_003]), activation(&[1_000_003])];
    Check::new("*", inputs).run(device, |x| x[0].clone() * x[1].clone(), |x| x[0].zip(&x[1], |a, b| a * b));
}

fn nans_are_kept(device: &Device) {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    for (dtype, repeats) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 8)]) {
        let x = Lie::RowMajor.floats(&[nan, -1.0, 1.0, inf, -inf].repeat(repeats), &[5 * repeats], dtype, device);
        let expect = |name, y: Tensor, values: [f32; 5]| assert_exactly(name, &y, &values.repeat(repeats));
        expect("relu", x.clone().relu(), [nan, 0.0, 1.0, inf, 0.0]);
        expect("clamp", x.clone().clamp(-0.5, 2.0), [nan, -0.5, 1.0, 2.0, -0.5]);
        expect("log", x.clone().log(), [nan, nan, 0.0, inf, nan]);
        expect("sqrt", x.clone().sqrt(), [nan, nan, 1.0, inf, nan]);
        expect("x / 0", x.clone() / x.zeros_like(), [nan, -inf, inf, inf, -inf]);
        expect("casts", x.cast(DType::BF16).cast(DType::F32), [nan, -1.0, 1.0, inf, -inf]);
    }
}

fn extreme_inputs_saturate(device: &Device) {
    for dtype in FLOATS {
        let x = Lie::RowMajor.floats(&[-1e30, -200.0, 0.0, 200.0, 1e30, f32::NAN], &[6], dtype, device);
        let expect = |name, y: Tensor, values: [f32; 6]| {
            named(format!("{name} in {dtype}"), || assert_close(&y, &values, tolerance(DType::F32)));
        };
        expect("sigmoid", x.clone().sigmoid(), [0.0, 0.0, 0.5, 1.0, 1.0, f32::NAN]);
        expect("tanh", x.clone().tanh(), [-1.0, -1.0, 0.0, 1.0, 1.0, f32::NAN]);
        expect("exp", x.exp(), [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY, f32::NAN]);
    }
}

fn gradients_at_kinks(device: &Device) {
    for dtype in FLOATS {
        let x = Lie::RowMajor.floats(&[-1.0, 0.0, 1.0, 2.0, f32::NAN], &[5], dtype, device).tracked();
        let expect = |name, y: Tensor, values: [f32; 5]| {
            assert_exactly(name, y.sum_all().backward().unwrap().of(&x).unwrap(), &values);
        };
        expect("relu", x.clone().relu(), [0.0, 0.0, 1.0, 1.0, 0.0]);
        expect("clamp", x.clone().clamp(0.0, 1.0), [0.0, 1.0, 1.0, 0.0, 0.0]);
    }
}

fn a_number_over_a_tensor(device: &Device) {
    for (shape, number) in [(&[][..], 1.0), (&[2, 8, 3, 2], -0.3), (&[5], 0.0), (&[0, 3], 2.0)] {
        let check = Check::new(format!("{number} / x"), [activation(shape).positive()]);
        check.run(device, |x| number / only(x), |x| x[0].map(|x| Real::new(f64::from(number)) / x));
    }
    let edges = Tensor::from_slice(&[0.0, -0.0, f32::INFINITY, f32::NAN], [4], device);
    assert_exactly("2 / x", &(2.0 / edges), &[f32::INFINITY, f32::NEG_INFINITY, 0.0, f32::NAN]);
}

fn a_quotient_by_a_number_is_rounded_once(device: &Device) {
    let values = Vec::from_iter((0..=255_u8).map(f32::from));
    // 16 bits hold neither 257 nor 1e5, and `f32` does not hold the reciprocal of 1e-39.
    for (dtype, divisor) in FLOATS.into_iter().flat_map(|dtype| [41.0, -3.0, 257.0, 1e5, 1e-39].map(|by| (dtype, by))) {
        let rounded = |values: &[f32]| Tensor::from_slice(values, [values.len()], device).cast(dtype);
        let expected = rounded(&Vec::from_iter(values.iter().map(|value| value / divisor))).to_vec().unwrap();
        let x = rounded(&values).tracked();
        let y = x.clone() / divisor;
        assert_exactly(&format!("{dtype} / {divisor}"), &y, &expected);
        assert_exactly("its gradient", y.backward_from(rounded(&values)).unwrap().of(&x).unwrap(), &expected);
    }
    let one = (Tensor::from_slice(&[41.0_f32], [1], device) / 41).cast(DType::I32);
    assert_eq!(one.item::<i32>().unwrap(), 1);
}

fn gradients_at_bounds_and_at_nan(device: &Device) {
    for dtype in FLOATS {
        let x = Lie::RowMajor.floats(&[-1.0, 0.0, 1.0, 2.0, f32::NAN], &[5], dtype, device).tracked();
        let gradient = |y: Tensor| y.sum_all().backward().unwrap().of(&x).unwrap().clone();
        assert_exactly("relu", &gradient(x.clone().relu()), &[0.0, 0.0, 1.0, 1.0, 0.0]);
        assert_exactly("clamp", &gradient(x.clone().clamp(0.0, 1.0)), &[0.0, 1.0, 1.0, 0.0, 0.0]);
    }
}
