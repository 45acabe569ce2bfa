use ebbtide::{Bytes, DType, Device, Tensor};
use ebbtide_testing::{Case, assert_close, cases, random_values};

use crate::{
    check::{Check, split},
    input::{Input, activation, weight},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        layer_norm,
        rms_norm,
        group_norm,
        a_large_mean_costs_no_digits,
        an_outlier_costs_no_digits,
        many_rows_match_a_few_at_a_time,
        equal_values_give_the_bias,
        a_residual_gradient_is_added_in_place
    ]
}

const EPS: f32 = 0.01;
/// Teams within a warp and across warps, idle threads, odd widths, rows too long for a block, and enough rows to split
/// the parameters' sums.
const ROWS: [&[usize]; 13] = [
    &[7],
    &[3, 1],
    &[2, 3, 16],
    &[0, 8],
    &[3, 0],
    &[37, 77],
    &[2, 9001],
    &[91, 576],
    &[13, 4096],
    &[2200, 24],
    &[13, 4104],
    &[1700, 31],
    &[1, 2100, 264],
];

/// `(x - mean) / sqrt(variance + eps)` within each run of `len` values.
fn normalised(x: &Array, len: usize, centred: bool) -> Array {
    let of_run = |run: &[Real]| {
        let mean = if centred { run.iter().copied().sum::<Real>() / len as f64 } else { Real::new(0.0) };
        let variance = run.iter().map(|&x| (x - mean) * (x - mean)).sum::<Real>() / len as f64;
        let deviation = (variance + f64::from(EPS)).sqrt();
        run.iter().map(|&x| (x - mean) / deviation).collect::<Vec<_>>()
    };
    Array { shape: x.shape.clone(), values: x.values.chunks(len.max(1)).flat_map(of_run).collect() }
}

fn off_centre(shape: &[usize]) -> Input {
    activation(shape).shaped_by(|value| value + 0.5)
}

fn layer_norm(device: &Device) {
    // One value a row has a gradient of exactly 0, against which no rounding is small.
    for shape in ROWS.into_iter().filter(|shape| shape.last() != Some(&1)) {
        let vector = weight(&shape[shape.len() - 1..]);
        let scaled = |x: &[Array]| normalised(&x[0], vector.count(), true).zip(&x[1], |x, weight| x * weight);
        let op = |x| {
            let [x, weight, bias] = split(x);
            x.layer_norm(weight, Some(bias), EPS)
        };
        let check = Check::new("layer_norm", [off_centre(shape), vector.clone(), vector.clone()]);
        check.run(device, op, |x| scaled(x).zip(&x[2], |x, bias| x + bias));
        if shape.len() != 2 {
            let check = Check::new("layer_norm without a bias", [off_centre(shape), vector.clone()]);
            check.run(device, |x| x[0].clone().layer_norm(x[1].clone(), None, EPS), scaled);
        }
    }
}

fn rms_norm(device: &Device) {
    for shape in &ROWS[..9] {
        let vector = weight(&shape[shape.len() - 1..]);
        Check::new("rms_norm", [activation(shape), vector.clone()]).run(
            device,
            |x| x[0].clone().rms_norm(x[1].clone(), EPS),
            |x| normalised(&x[0], vector.count(), false).zip(&x[1], |x, weight| x * weight),
        );
    }
}

fn group_norm(device: &Device) {
    let maps = [
        ([2, 6, 3, 5], 3),
        ([1, 16, 4, 2], 1),
        ([3, 8, 2, 3], 8),
        ([2, 12, 1, 1], 2),
        ([2, 32, 48, 47], 4),
        ([1, 600, 12, 11], 2),
        ([0, 4, 2, 2], 2),
    ];
    for (shape @ [_, channels, height, width], groups) in maps {
        let op = |x| {
            let [x, weight, bias] = split(x);
            x.group_norm(groups, weight, Some(bias), EPS)
        };
        Check::new("group_norm", [off_centre(&shape), weight(&[channels]), weight(&[channels])]).run(device, op, |x| {
            let [weight, bias] = [&x[1], &x[2]].map(|vector| vector.reshape(&[channels, 1, 1]));
            let x = normalised(&x[0], channels / groups * height * width, true);
            x.zip(&weight, |x, weight| x * weight).zip(&bias, |x, bias| x + bias)
        });
        let op = |x| {
            let [x, weight] = split(x);
            x.group_norm(groups, weight, None, EPS)
        };
        Check::new("group_norm without a bias", [off_centre(&shape), weight(&[channels])]).run(device, op, |x| {
            let weight = x[1].reshape(&[channels, 1, 1]);
            normalised(&x[0], channels / groups * height * width, true).zip(&weight, |x, weight| x * weight)
        });
    }
}

fn a_large_mean_costs_no_digits(device: &Device) {
    let values: Vec<_> = random_values(512, 1).iter().map(|value| value + 1000.0).collect();
    let expected = normalised(&Array::new(&[512], &values), 256, true).to_f32();
    let (x, ones) = (Tensor::from_slice(&values, [2, 256], device), |len| Tensor::ones([len], DType::F32, device));
    assert_close(&x.clone().layer_norm(ones(256), None, EPS), &expected, 1e-3);
    assert_close(&x.reshape([1, 8, 8, 8]).group_norm(2, ones(8), None, EPS), &expected, 1e-3);
}

fn an_outlier_costs_no_digits(device: &Device) {
    let mut values = random_values(512 * 512, 1);
    values[0] = 1000.0;
    let expected = normalised(&Array::new(&[values.len()], &values), values.len(), true).to_f32();
    let x = Tensor::from_slice(&values, [1, 1, 512, 512], device);
    assert_close(&x.group_norm(1, Tensor::ones([1], DType::F32, device), None, EPS), &expected, 1e-4);
}

/// On a card, a block then takes several turns.
fn many_rows_match_a_few_at_a_time(device: &Device) {
    let draw = |shape: &[usize], seed| Tensor::from_slice(&random_values(shape.iter().product(), seed), shape, device);
    let (x, weight, dy) = (draw(&[17_000, 264], 0).tracked(), draw(&[264], 1).tracked(), draw(&[17_000, 264], 2));
    let [whole, in_parts] = [1, 17].map(|parts| {
        let y = Tensor::cat(x.clone().chunk(0, parts).into_iter().map(|x| x.layer_norm(weight.clone(), None, EPS)), 0);
        let (values, gradients) = (y.clone().detach(), y.backward_from(dy.clone()).unwrap());
        [values, gradients.of(&x).unwrap().clone(), gradients.of(&weight).unwrap().clone()]
    });
    whole.iter().zip(in_parts).for_each(|(whole, parts)| assert_close(whole, &parts.to_vec::<f32>().unwrap(), 1e-3));
}

fn equal_values_give_the_bias(device: &Device) {
    for width in [24, 77, 576, 768] {
        let [x, weight, bias] = [(&[3, width][..], 7.0), (&[width], 1.0), (&[width], 0.5)]
            .map(|(shape, value)| Tensor::full(shape, value, DType::F32, device));
        assert_close(&x.layer_norm(weight, Some(bias), 1e-12), &vec![0.5; 3 * width], 0.0);
    }
}

fn a_residual_gradient_is_added_in_place(device: &Device) {
    let (shape, bytes) = ([4, 64, 256], 4 * 64 * 256 * 4);
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device);
    let x = ones(&shape).tracked();
    let y = x.clone().layer_norm(ones(&[256]), None, EPS) * 2.0 + x;
    let dy = ones(&shape);
    let before = device.memory_stats().allocated;
    device.reset_peak();
    // The output is freed first, and the branch's gradient takes its place.
    y.backward_from(dy).unwrap();
    assert!(device.memory_stats().peak_allocated < Bytes(before.0 + bytes / 2));
}
