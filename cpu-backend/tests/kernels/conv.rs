use ebbtide_device::{
    Element, Layout, bf16,
    kernels::{ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad},
};

use crate::{Data, assert_same, launch, row_major, whole_numbers};

/// Checks the three passes against a plain loop.
fn check<T: Element + PartialEq + std::fmt::Debug>(
    narrow: fn(f32) -> T,
    [n, c, h, w]: [usize; 4],
    [k, r, s]: [usize; 3],
    stride: [usize; 2],
    padding: [usize; 2],
) {
    let (p, q) = ((h + 2 * padding[0] - r) / stride[0] + 1, (w + 2 * padding[1] - s) / stride[1] + 1);
    let [x, dx_before] = [0, 1].map(|seed| whole_numbers(seed, n * h * w * c));
    let [dy, residual] = [2, 3].map(|seed| whole_numbers(seed, n * p * q * k));
    let (weights, bias) = (whole_numbers(4, k * r * s * c), whole_numbers(5, k));

    let (mut y, mut dx, mut dw) = (residual.clone(), vec![0.0; x.len()], vec![0.0; weights.len()]);
    for (index, (y, dy)) in y.iter_mut().zip(&dy).enumerate() {
        let (pixel, filter) = (index / k, index % k);
        for tap in 0..r * s {
            let row = (pixel / q % p * stride[0] + tap / s).wrapping_sub(padding[0]);
            let column = (pixel % q * stride[1] + tap % s).wrapping_sub(padding[1]);
            if row < h && column < w {
                let (at, weight) = (((pixel / (p * q) * h + row) * w + column) * c, (filter * r * s + tap) * c);
                for channel in 0..c {
                    *y += x[at + channel] * weights[weight + channel];
                    dx[at + channel] += dy * weights[weight + channel];
                    dw[weight + channel] += dy * x[at + channel];
                }
            }
        }
        *y = (*y + bias[filter]).max(0.0);
    }

    let device = ebbtide_cpu::device().unwrap();
    let narrow = |values: &[f32]| values.iter().copied().map(narrow).collect::<Vec<_>>();
    let map =
        |values: &[f32], shape: [usize; 4]| Data::new(&device, &narrow(values), Layout::channels_last(shape.into()));
    let stale = |shape: [usize; 4]| map(&vec![f32::NAN; shape.iter().product()], shape);
    let (x_shape, w_shape, y_shape) = ([n, c, h, w], [k, c, r, s], [n, k, p, q]);
    let (x, weights, dy) = (map(&x, x_shape), map(&weights, w_shape), map(&dy, y_shape));
    let (stride, padding) = ([1, stride[0], stride[1]], [0, padding[0], padding[1]]);
    let settings = ConvSettings { stride, padding, dilation: [1; 3], groups: 1, tf32: false };
    let compare = |got: Data, expected: &[f32], name: &str| {
        assert_same(&got.read(), &narrow(expected), &format!("{name} of {x_shape:?}, {w_shape:?}, {settings:?}"));
    };

    let (mut got, bias) = (stale(y_shape), Data::new(&device, &narrow(&bias), row_major([k])));
    let forward = ConvForward { settings, bias: true, residual: true, relu: true };
    launch(&device, forward, &[&x, &weights, &bias, &map(&residual, y_shape)], [&mut got]);
    compare(got, &y, "y");

    let mut got = stale(x_shape);
    launch(&device, ConvDataGrad { settings, accumulate: false, gated: false }, &[&dy, &weights], [&mut got]);
    compare(got, &dx, "dx");

    let mut got = map(&dx_before, x_shape);
    launch(&device, ConvDataGrad { settings, accumulate: true, gated: false }, &[&dy, &weights], [&mut got]);
    compare(got, &dx.iter().zip(dx_before).map(|(a, b)| a + b).collect::<Vec<_>>(), "accumulated dx");

    let mut got = stale(w_shape);
    launch(&device, ConvWeightGrad { settings }, &[&dy, &x], [&mut got]);
    compare(got, &dw, "dw");
}

fn check_both(x: [usize; 4], w: [usize; 3], stride: [usize; 2], padding: [usize; 2]) {
    check(|value| value, x, w, stride, padding);
    check(bf16::from_f32, x, w, stride, padding);
}

#[test]
fn every_small_window_stride_and_padding() {
    for case in 0..4 * 3 * 3 * 3 * 4 {
        let (r, s, down, across, pad) = (case % 4, case / 4 % 3, case / 12 % 3, case / 36 % 3, case / 108);
        check(|value| value, [2, 3, 6, 5], [2, r + 1, s + 1], [down + 1, across + 1], [pad, pad / 2]);
    }
}

#[test]
fn tiles_that_end_within_rows_and_images() {
    check_both([3, 5, 47, 43], [7, 3, 3], [1, 1], [1, 1]);
    check_both([3, 17, 47, 43], [19, 1, 1], [1, 1], [0, 0]);
    check_both([3, 3, 61, 59], [9, 7, 7], [2, 2], [3, 3]);
    check_both([3, 6, 61, 59], [5, 1, 1], [2, 2], [0, 0]);
    check_both([2, 1, 211, 199], [1, 2, 2], [1, 1], [0, 0]);
}

#[test]
fn channels_that_span_several_blocks() {
    check_both([1, 261, 5, 4], [270, 3, 3], [1, 1], [1, 1]);
    check_both([1, 70, 6, 7], [1030, 2, 2], [2, 2], [0, 0]);
}

#[test]
fn sums_of_nothing_are_zero() {
    check_both([0, 3, 5, 5], [4, 3, 3], [1, 1], [1, 1]);
    check_both([2, 0, 5, 5], [4, 3, 3], [2, 2], [1, 1]);
    check_both([2, 3, 5, 5], [0, 3, 3], [2, 2], [1, 1]);
}
