use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, assert_exactly, split},
    input::{activation, weight},
    reference::{Array, Real, broadcast},
};

pub fn cases() -> Vec<Case> {
    cases![
        matrices,
        batches_broadcast,
        one_matrix_on_the_right_is_not_repeated,
        empty_products,
        linear,
        linear_with_odd_sizes,
        empty_linear,
        linear_of_low_rank,
        linear_with_an_adapter,
        a_master_weights_gradient_is_never_rounded,
        with_tf32,
        without_tf32_every_digit_counts,
    ]
}

/// TF32 keeps ten binary places of each operand.
pub const TF32_TOLERANCE: f32 = 1.0 / 512.0;

/// Values that `bf16` holds are exact in TF32 too, so this makes ones that are not.
pub fn with_long_digits(x: Tensor) -> Tensor {
    x * 1.001
}

fn product(x: &[Array]) -> Array {
    let ([left @ .., m, k], [right @ .., _, n]) = (&x[0].shape[..], &x[1].shape[..]) else { unreachable!() };
    Array::from_fn(&[broadcast(left, right), vec![*m, *n]].concat(), |index| {
        let (mut a, mut b, last) = (index.to_vec(), index.to_vec(), index.len() - 1);
        let term = |inner| {
            (a[last], b[last - 1]) = (inner, inner);
            x[0].at(&a) * x[1].at(&b)
        };
        (0..*k).map(term).sum()
    })
}

fn check_matmul(device: &Device, a: &[usize], b: &[usize]) {
    Check::new("matmul", [activation(a), activation(b)]).run(device, |x| x[0].clone().matmul(x[1].clone()), product);
}

fn matrices(device: &Device) {
    for [m, k, n] in [[1, 1, 1], [3, 5, 7], [1, 9, 4], [6, 1, 5], [5, 8, 1], [16, 24, 8], [130, 72, 65], [3, 2000, 5]] {
        check_matmul(device, &[m, k], &[k, n]);
    }
}

fn batches_broadcast(device: &Device) {
    check_matmul(device, &[3, 3, 5], &[3, 5, 7]);
    check_matmul(device, &[2, 8, 16], &[16, 8]);
    check_matmul(device, &[3, 4], &[2, 4, 5]);
    check_matmul(device, &[2, 3, 4], &[1, 1, 4, 5]);
    check_matmul(device, &[2, 1, 3, 4], &[3, 4, 2]);
}

fn one_matrix_on_the_right_is_not_repeated(_: &Device) {
    let peak = |shape: &[usize]| {
        let dry = Device::dry();
        let [x, weight] = [shape, &[1024, 1024]].map(|shape| Tensor::zeros(shape, DType::F32, &dry).tracked());
        x.matmul(weight).sum_all().backward().unwrap();
        dry.memory_stats().peak_allocated
    };
    assert_eq!(peak(&[64, 16, 1024]), peak(&[64 * 16, 1024]));
}

fn empty_products(device: &Device) {
    check_matmul(device, &[0, 8], &[8, 3]);
    check_matmul(device, &[3, 0], &[0, 8]);
    check_matmul(device, &[3, 8], &[8, 0]);
    check_matmul(device, &[0, 2, 3], &[3, 4]);
}

fn check_linear(device: &Device, shape: &[usize], n: usize) {
    let (&k, rows) = shape.split_last().unwrap();
    for (has_bias, relu) in [(false, false), (true, false), (false, true), (true, true)] {
        let op = |mut x: Vec<Tensor>| {
            let bias = has_bias.then(|| x.remove(2));
            let [x, weight] = split(x);
            if relu { x.linear_relu(weight, bias) } else { x.linear(weight, bias) }
        };
        let reference = |x: &[Array]| {
            let flat = Array::from_fn(&[rows.iter().product(), n], |i| {
                let terms = (0..k).map(|inner| x[0].values[i[0] * k + inner] * x[1].at(&[i[1], inner]));
                terms.chain(x.get(2).map(|bias| bias.at(i))).sum::<Real>()
            });
            flat.reshape(&[rows, &[n]].concat())
        };
        let inputs = [activation(shape), weight(&[n, k])].into_iter().chain(has_bias.then(|| weight(&[n])));
        Check::new(format!("linear with relu {relu}"), inputs).then_relu(relu).run(device, op, reference);
    }
}

fn linear(device: &Device) {
    check_linear(device, &[8, 16], 24);
    check_linear(device, &[2, 3, 8], 16);
    check_linear(device, &[75, 128], 40);
}

fn linear_with_odd_sizes(device: &Device) {
    check_linear(device, &[5], 3);
    check_linear(device, &[7, 3], 1);
    check_linear(device, &[4, 1], 5);
    check_linear(device, &[5, 16], 91);
}

fn empty_linear(device: &Device) {
    check_linear(device, &[0, 8], 16);
    check_linear(device, &[3, 0], 8);
}

fn linear_of_low_rank(device: &Device) {
    check_linear(device, &[70, 72], 16);
    check_linear(device, &[70, 8], 40);
    check_linear(device, &[9, 30], 3);
}

fn linear_with_an_adapter(device: &Device) {
    let times = |x: &Array, weight: &Array| {
        product(&[x.clone(), Array::from_fn(&[weight.shape[1], weight.shape[0]], |i| weight.at(&[i[1], i[0]]))])
    };
    for [rows, k, n, rank] in [[20, 40, 32, 8], [5, 13, 17, 3]] {
        let inputs = [activation(&[rows, k]), weight(&[n, k]), weight(&[n]), weight(&[rank, k]), weight(&[n, rank])];
        let op = |x: Vec<Tensor>| {
            let [x, base, bias, down, up] = split(x);
            x.clone().linear(base, Some(bias)) + x.linear(down, None).linear(up, None) * 0.25
        };
        let reference = |x: &[Array]| {
            let change = times(&times(&x[0], &x[3]), &x[4]).map(|value| value * Real::new(0.25));
            times(&x[0], &x[1]).zip(&x[2], |a, b| a + b).zip(&change, |a, b| a + b)
        };
        Check::new("linear with an adapter", inputs).rounds_within().run(device, op, reference);
    }
}

fn a_master_weights_gradient_is_never_rounded(device: &Device) {
    let [weight, bias] = [&[8, 8][..], &[8]].map(|shape| Tensor::zeros(shape, DType::F32, device).tracked());
    let y = Tensor::full([257, 8], 1.0, DType::BF16, device).linear(weight.clone(), Some(bias.clone()));
    let gradients = y.sum_all().backward().unwrap();
    assert_exactly("the weight's gradient", gradients.of(&weight).unwrap(), &[257.0; 64]);
    assert_exactly("the bias's gradient", gradients.of(&bias).unwrap(), &[257.0; 8]);
}

fn check_long_digits(device: &Device, tolerance: f32) {
    Check::new("matmul of long digits", [activation(&[64, 96]), activation(&[96, 80])]).rounds_to(tolerance).run(
        device,
        |x| with_long_digits(x[0].clone()).matmul(x[1].clone()),
        |x| product(x).map(|y| y * 1.001),
    );
}

fn with_tf32(device: &Device) {
    device.set_tf32(true);
    check_long_digits(device, TF32_TOLERANCE);
    check_linear(device, &[32, 64], 48);
}

fn without_tf32_every_digit_counts(device: &Device) {
    check_long_digits(device, 0.0);
}
