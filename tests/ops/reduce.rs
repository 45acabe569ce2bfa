use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases, random_values};

use crate::{
    check::{Check, assert_exactly, only},
    input::{FLOATS, Lie, activation},
    reference::Array,
};

pub fn cases() -> Vec<Case> {
    cases![
        sums_and_means_over_every_set_of_axes,
        sums_and_means_of_everything,
        sums_and_means_that_keep_their_axes,
        sums_of_nothing,
        long_sums,
        bf16_is_summed_in_f32,
        sums_repeat_bit_for_bit,
        softmax,
        softmax_of_extreme_logits,
        means_of_whole_numbers_are_exact
    ]
}

fn sum(x: &Array, axes: &[usize]) -> Array {
    let sizes = || x.shape.iter().enumerate().map(|(axis, &size)| (!axes.contains(&axis)).then_some(size));
    let kept: Vec<_> = sizes().map(|size| size.unwrap_or(1)).collect();
    x.sum_to(&kept).reshape(&sizes().flatten().collect::<Vec<_>>())
}

fn check_sum(device: &Device, shape: &[usize], axes: &[usize]) {
    let check = Check::new(format!("sum over {axes:?}"), [activation(shape).shaped_by(|value| value + 0.25)]);
    check.keeps_f32().run(device, |x| only(x).sum(axes), |x| sum(&x[0], axes));
}

fn sums_and_means_over_every_set_of_axes(device: &Device) {
    for shape in [[2, 3, 1, 5], [2, 8, 3, 8]] {
        for set in 0..16 {
            let axes: Vec<usize> = (0..4).rev().filter(|axis| set >> axis & 1 == 1).collect();
            check_sum(device, &shape, &axes);
            let terms = axes.iter().map(|&axis| shape[axis] as f64).product::<f64>();
            let check = Check::new(format!("mean over {axes:?}"), [activation(&shape)]);
            check.run(device, |x| only(x).mean(&axes[..]), |x| sum(&x[0], &axes).map(|sum| sum / terms));
        }
    }
}

fn sums_and_means_of_everything(device: &Device) {
    for shape in [&[][..], &[1], &[7], &[2, 8, 3, 2], &[4099], &[40_000]] {
        let input = activation(shape).positive();
        Check::new("sum_all", [input.clone()]).run(device, |x| only(x).sum_all(), |x| x[0].sum_to(&[]));
        Check::new("mean_all", [input]).run(device, |x| only(x).mean_all(), |x| x[0].mean());
    }
}

fn sums_and_means_that_keep_their_axes(device: &Device) {
    let input = activation(&[2, 3, 8]);
    for (axes, kept) in [(&[][..], [2, 3, 8]), (&[1], [2, 1, 8]), (&[2, 0], [1, 3, 1]), (&[0, 1, 2], [1, 1, 1])] {
        let terms = (input.count() / kept.iter().product::<usize>()) as f64;
        let check = |op: &str| Check::new(format!("{op} over {axes:?}"), [input.clone().positive()]);
        check("sum_keep_axes").run(device, |x| only(x).sum_keep_axes(axes), |x| x[0].sum_to(&kept));
        let mean = |x: &[Array]| x[0].sum_to(&kept).map(|sum| sum / terms);
        check("mean_keep_axes").run(device, |x| only(x).mean_keep_axes(axes), mean);
    }
}

fn sums_of_nothing(device: &Device) {
    for axes in [&[0][..], &[1], &[0, 1], &[1, 2], &[0, 1, 2]] {
        check_sum(device, &[3, 0, 8], axes);
    }
    assert_exactly("the mean of nothing", &Tensor::zeros([0], DType::F32, device).mean_all(), &[f32::NAN]);
}

/// These take many blocks, or two stages.
fn long_sums(device: &Device) {
    check_sum(device, &[1 << 20], &[0]);
    check_sum(device, &[3, 50_001], &[1]);
    check_sum(device, &[20_011, 5], &[0]);
    check_sum(device, &[20_011, 5], &[1]);
    check_sum(device, &[2, 24, 50, 61], &[0, 2, 3]);
    check_sum(device, &[3, 700, 40], &[1]);
    check_sum(device, &[2, 40_000], &[0]);
}

/// A `bf16` total would stop growing at 256.
fn bf16_is_summed_in_f32(device: &Device) {
    let ones = Tensor::full([4096, 8], 1.0, DType::BF16, device);
    assert_exactly("sum of ones", &ones.clone().sum([0]), &[4096.0; 8]);
    assert_exactly("sum_all of ones", &ones.sum_all(), &[32_768.0]);
}

/// The reciprocals of these counts round down in `f32`. The last two take two stages on a GPU, and pass `f16`'s range.
fn means_of_whole_numbers_are_exact(device: &Device) {
    for count in [41, 47, 55, 61, 41 << 10, 47 << 11] {
        for (dtype, value) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1.0), (dtype, 7.0)]) {
            let (x, label) = (Tensor::full([count, 2], value.into(), dtype, device), format!("{count} × {dtype}"));
            assert_exactly(&format!("mean of {label}"), &x.clone().mean([0]), &[value; 2]);
            assert_exactly(&format!("mean_all of {label}"), &x.clone().mean_all(), &[value]);
            assert_exactly(&format!("variance of {label}"), &x.variance([0], 1), &[0.0; 2]);
        }
        let x = Tensor::zeros([count], DType::F32, device).tracked();
        let gradients = (x.clone().mean_all() * count as f32).backward().unwrap();
        assert_exactly("the mean's gradient", gradients.of(&x).unwrap(), &vec![1.0; count]);
    }
    let signs = Tensor::from_slice(&[1.0_f32, -1.0].repeat(41), [82], device);
    assert_exactly("the variance of signs", &signs.variance([0], 0), &[1.0]);
}

fn sums_repeat_bit_for_bit(device: &Device) {
    let x = Tensor::from_slice(&random_values(400_000, 1), [50_000, 8], device).exp();
    let sums = || [x.clone().sum([0]), x.clone().sum_all()].map(|sum| sum.to_vec::<f32>().unwrap());
    let first = sums();
    (0..5).for_each(|_| assert_eq!(sums(), first));
}

fn softmax(device: &Device) {
    let cases: [(&[usize], usize); 9] = [
        (&[5], 0),
        (&[3, 1], 1),
        (&[4, 91], 1),
        (&[4, 16], 0),
        (&[2, 3, 4, 5], 1),
        (&[3, 5000], 1),
        (&[3000, 3], 1),
        (&[0, 4], 1),
        (&[4, 0], 1),
    ];
    for (shape, axis) in cases {
        let mut kept = shape.to_vec();
        kept[axis] = 1;
        let reference = |x: &[Array]| {
            let powers = x[0].map(|x| x.exp());
            powers.zip(&powers.sum_to(&kept), |power, total| power / total)
        };
        let check = Check::new(format!("softmax on axis {axis}"), [activation(shape).shaped_by(|value| value * 2.0)]);
        check.run(device, |x| only(x).softmax(axis), reference);
    }
}

fn softmax_of_extreme_logits(device: &Device) {
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    let logits = [[1e4, 1e4, 0.0], [-1e4, low, -1e4], [low, low, 3.0], [0.0, nan, 1.0]];
    let expected = [[0.5, 0.5, 0.0], [0.5, 0.0, 0.5], [0.0, 0.0, 1.0], [nan; 3]];
    for dtype in FLOATS {
        let y = Lie::RowMajor.floats(logits.as_flattened(), &[4, 3], dtype, device).softmax(1);
        assert_exactly("softmax", &y, expected.as_flattened());
    }
}
