//! Comparisons, masks, choices, and arithmetic on integers.

use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases, random_values};

use crate::{
    check::{Check, assert_exactly, only, split},
    input::{FLOATS, Lie, activation},
    reference::{Array, Real, broadcast},
};

pub fn cases() -> Vec<Case> {
    cases![
        comparisons_of_floats,
        comparisons_of_integers,
        long_masks,
        logic,
        choices,
        choices_keep_what_they_pass_over_out,
        maximum_and_minimum,
        integer_arithmetic,
        bytes_are_exact_within_their_range,
    ]
}

/// Neighbours that `f32` cannot tell apart, and the ends of the range.
pub const INTEGERS: [i32; 9] = [i32::MIN, i32::MIN + 1, -7, -1, 0, 1 << 24, (1 << 24) + 1, i32::MAX - 1, i32::MAX];
const SPECIAL: [f32; 8] = [f32::NEG_INFINITY, -1.5, -0.0, 0.0, 0.25, 3.0, f32::INFINITY, f32::NAN];

type Comparison = (fn(Tensor, Tensor) -> Tensor, fn(&f64, &f64) -> bool);
const COMPARISONS: [Comparison; 6] = [
    (Tensor::eq, f64::eq),
    (Tensor::ne, f64::ne),
    (Tensor::lt, f64::lt),
    (Tensor::le, f64::le),
    (Tensor::gt, f64::gt),
    (Tensor::ge, f64::ge),
];

/// `op` of each value with each, row by row.
fn table<T: Copy, R>(values: &[T], op: impl Fn(T, T) -> R) -> Vec<R> {
    values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).map(|(a, b)| op(a, b)).collect()
}

fn column_and_row(x: &Tensor) -> [Tensor; 2] {
    [x.clone().unsqueeze(1), x.clone()]
}

#[track_caller]
fn assert_mask(mask: Tensor, expected: impl IntoIterator<Item = bool>) {
    assert_eq!(mask.dtype(), DType::U8);
    assert_eq!(mask.to_vec::<u8>().unwrap(), expected.into_iter().map(u8::from).collect::<Vec<_>>());
}

#[track_caller]
pub fn assert_integers(actual: &Tensor, expected: &[i32]) {
    assert_eq!(actual.dtype(), DType::I32);
    let actual = actual.to_vec::<i32>().unwrap();
    let wrong = actual.iter().zip(expected).enumerate().find(|(_, (a, e))| a != e);
    assert_eq!((actual.len(), wrong), (expected.len(), None), "the count, and the first that differs");
}

fn comparisons_of_floats(device: &Device) {
    for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| Lie::ALL.map(|lie| (dtype, lie))) {
        let x = lie.floats(&SPECIAL, &[8], dtype, device).tracked();
        for (op, reference) in COMPARISONS {
            let [a, b] = column_and_row(&x);
            assert_mask(op(a, b), table(&SPECIAL, |a, b| reference(&a.into(), &b.into())));
        }
        assert_mask(x.clone().gt(0.25), SPECIAL.map(|x| x > 0.25));
        assert_mask(x.clone().le(3), SPECIAL.map(|x| x <= 3.0));
        assert!(!x.eq(0).is_tracked());
        assert_mask(Tensor::full([2], 0.1, dtype, device).eq(0.1), [true; 2]);
        assert_mask(Tensor::zeros([0, 3], dtype, device).lt(1.0), []);
    }
}

fn comparisons_of_integers(device: &Device) {
    for lie in Lie::ALL {
        let x = lie.upload(&INTEGERS, 5, &[9], device);
        for (op, reference) in COMPARISONS {
            let [a, b] = column_and_row(&x);
            assert_mask(op(a, b), table(&INTEGERS, |a, b| reference(&a.into(), &b.into())));
        }
        assert_mask(x.eq(i32::MAX - 1), INTEGERS.map(|x| x == i32::MAX - 1));
        let bytes = lie.upload(&[0_u8, 44, 127, 128, 255], 9, &[5], device);
        assert_mask(bytes.clone().gt(127.5), [false, false, false, true, true]);
        assert_mask(bytes.clone().eq(300), [false; 5]);
        assert_mask(bytes.gt(-1), [true; 5]);
    }
}

/// An odd count leaves a tail after the vectors.
fn long_masks(device: &Device) {
    let values = random_values(300_003, 1);
    let mask = Tensor::from_slice(&values, [values.len()], device).gt(0.5);
    assert_mask(!mask.clone(), values.iter().map(|&x| x <= 0.5));
    assert_mask(mask, values.iter().map(|&x| x > 0.5));
}

fn logic(device: &Device) {
    let values = [0_u8, 1, 2, 255];
    let x = Tensor::from_slice(&values, [4], device);
    let [a, b] = column_and_row(&x);
    assert_mask(a.clone() & b.clone(), table(&values, |a, b| a != 0 && b != 0));
    assert_mask(a.clone() | b.clone(), table(&values, |a, b| a != 0 || b != 0));
    assert_mask(a ^ b, table(&values, |a, b| (a != 0) != (b != 0)));
    assert_mask(!x, values.map(|a| a == 0));
}

fn choices(device: &Device) {
    let shapes: [[&[usize]; 3]; 5] = [
        [&[], &[], &[]],
        [&[0, 3], &[3], &[]],
        [&[2, 8, 3, 2]; 3],
        [&[5, 8], &[2, 5, 8], &[8]],
        [&[3, 1, 1], &[4, 1], &[5]],
    ];
    for [mask_shape, a, b] in shapes {
        let bytes: Vec<_> = random_values(mask_shape.iter().product(), 7).iter().map(|x| (x * 4.0) as u8).collect();
        let mask = Tensor::from_slice(&bytes, mask_shape, device);
        let choose = |a: &Array, b: &Array| {
            let mask = Array::new(mask_shape, &bytes.iter().map(|&byte| byte.into()).collect::<Vec<_>>());
            let shape = broadcast(mask_shape, &broadcast(&a.shape, &b.shape));
            Array::from_fn(&shape, |at| if mask.at(at).value != 0.0 { a.at(at) } else { b.at(at) })
        };
        let op = |x| {
            let [a, b] = split(x);
            mask.clone().if_else(a, b)
        };
        Check::new("if_else", [activation(a), activation(b)]).run(device, op, |x| choose(&x[0], &x[1]));
        let check = Check::new("masked_fill", [activation(&broadcast(mask_shape, a))]);
        check.run(device, |x| only(x).masked_fill(mask.clone(), -2), |x| choose(&Array::new(&[], &[-2.0]), &x[0]));
    }

    let x = Tensor::from_slice(&INTEGERS, [9], device);
    let negative = x.clone().lt(0);
    assert_integers(
        &x.masked_fill(negative.clone(), i32::MAX - 2),
        &INTEGERS.map(|x| if x < 0 { i32::MAX - 2 } else { x }),
    );
    assert_integers(&negative.clone().if_else(-1, 1), &INTEGERS.map(|x| if x < 0 { -1 } else { 1 }));
    assert_exactly("numbers", &negative.if_else(0.5, 1), &INTEGERS.map(|x| if x < 0 { 0.5 } else { 1.0 }));
}

fn choices_keep_what_they_pass_over_out(device: &Device) {
    let x = Tensor::from_slice(&[f32::NAN, f32::INFINITY, 2.0], [3], device).tracked();
    let y = x.clone().masked_fill(Tensor::from_slice(&[1_u8, 1, 0], [3], device), 0.0);
    assert_exactly("the values", &y, &[0.0, 0.0, 2.0]);
    assert_exactly("the gradient", y.backward_from(x.clone()).unwrap().of(&x).unwrap(), &[0.0, 0.0, 2.0]);
}

fn maximum_and_minimum(device: &Device) {
    // Few values, so that there are ties.
    let coarse = |shape| activation(shape).shaped_by(|value| (value * 2.0).round());
    let greater = |a: Real, b: Real| match a.value - b.value {
        0.0 => (a + b) / 2.0,
        lead => [b, a][usize::from(lead > 0.0)],
    };
    for (a, b) in [(&[2, 8, 3, 2][..], &[2, 8, 3, 2][..]), (&[4, 1], &[8]), (&[0], &[])] {
        let check = |name| Check::new(name, [coarse(a), coarse(b)]).without_differences();
        check("maximum").run(device, |x| x[0].clone().maximum(x[1].clone()), |x| x[0].zip(&x[1], greater));
        let lesser = |x: &[Array]| x[0].zip(&x[1], |a, b| a + b - greater(a, b));
        check("minimum").run(device, |x| x[0].clone().minimum(x[1].clone()), lesser);
    }
    let [a, b] = column_and_row(&Tensor::from_slice(&SPECIAL, [8], device));
    let unless_nan =
        |op: fn(f32, f32) -> f32| table(&SPECIAL, |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { op(a, b) });
    assert_exactly("maximum", &a.clone().maximum(b.clone()), &unless_nan(f32::max));
    assert_exactly("minimum", &a.minimum(b), &unless_nan(f32::min));
}

fn integer_arithmetic(device: &Device) {
    type Operator = (fn(Tensor, Tensor) -> Tensor, fn(i64, i64) -> i64);
    let operators: [Operator; 5] = [
        (|a, b| a + b, |a, b| a + b),
        (|a, b| a - b, |a, b| a - b),
        (|a, b| a * b, |a, b| a * b),
        (Tensor::maximum, i64::max),
        (Tensor::minimum, i64::min),
    ];
    for lie in Lie::ALL {
        let x = lie.upload(&INTEGERS, 5, &[9], device);
        for (op, reference) in operators {
            let ([a, b], expected) =
                (column_and_row(&x), table(&INTEGERS, |a, b| reference(a.into(), b.into()) as i32));
            assert_integers(&op(a.clone(), b.clone()), &expected);
            // These can be overwritten.
            assert_integers(&op(a.clone().broadcast_to([9, 9]).contiguous(), b.clone()), &expected);
            assert_integers(&op(a, b.broadcast_to([9, 9]).contiguous()), &expected);
        }
        let ([a, b], or_one) = (column_and_row(&x), |b| if b == 0 { 1 } else { b });
        assert_integers(&(a / b.clone().eq(0).if_else(1, b)), &table(&INTEGERS, |a, b| a.wrapping_div(or_one(b))));
        assert_integers(&-x.clone(), &INTEGERS.map(i32::wrapping_neg));
        assert_integers(&x.clone().abs(), &INTEGERS.map(i32::wrapping_abs));
        assert_integers(&((x.clone() / 2 + 1) * 3 - 4), &INTEGERS.map(|x| (x / 2 + 1).wrapping_mul(3) - 4));
        assert_integers(&(100 / (5 - x)), &INTEGERS.map(|x| 100 / 5_i32.wrapping_sub(x)));
    }
    assert_exactly("floats", &(1 - Tensor::from_slice(&[3.0_f32], [1], device) / 2), &[-0.5]);
}

fn bytes_are_exact_within_their_range(device: &Device) {
    let values = [0_u8, 3, 14, 15];
    let [a, b] = column_and_row(&Tensor::from_slice(&values, [4], device));
    assert_eq!((a.clone() + b.clone()).to_vec::<u8>().unwrap(), table(&values, |a, b| a + b));
    assert_eq!((a * b.clone()).to_vec::<u8>().unwrap(), table(&values, |a, b| a * b));
    assert_eq!((255 - b).to_vec::<u8>().unwrap(), values.map(|value| 255 - value));
}
