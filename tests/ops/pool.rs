use ebbtide::{DType, Device, PoolOptions, Tensor};
use ebbtide_testing::{Case, assert_close, cases};

use crate::{
    check::{Check, assert_exactly, only},
    input::{FLOATS, Lie, activation},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        max_pool,
        max_pool_against_finite_differences,
        the_first_of_equals_wins_and_padding_never_does,
        a_nan_wins,
        avg_pool,
        upsample_nearest,
        a_sum_over_a_million_positions_stays_accurate,
    ]
}

/// The size, the stride and the padding.
type Window = [[usize; 2]; 3];

const POOLS: [([usize; 4], Window); 10] = [
    ([2, 1, 4, 6], [[2, 2], [2, 2], [0, 0]]),
    ([2, 3, 7, 8], [[3, 3], [2, 2], [1, 1]]),
    ([2, 16, 7, 6], [[3, 3], [2, 2], [1, 1]]),
    ([1, 5, 6, 9], [[2, 3], [1, 2], [1, 0]]),
    ([1, 8, 5, 7], [[1, 1], [2, 2], [0, 0]]),
    ([1, 8, 8, 9], [[2, 2], [3, 4], [0, 1]]),
    ([1, 8, 2, 2], [[3, 3], [1, 1], [1, 1]]),
    ([1, 8, 17, 16], [[16, 16], [1, 1], [0, 0]]),
    ([0, 8, 4, 4], [[2, 2], [2, 2], [0, 0]]),
    ([2, 24, 45, 51], [[3, 3], [2, 2], [1, 1]]),
];

fn options([size, stride, padding]: Window) -> PoolOptions {
    PoolOptions::new(size).stride(stride).padding(padding)
}

/// `reduce` gets each window's values in row-major order, without the padding.
fn pool(x: &Array, [size, stride, padding]: Window, reduce: impl Fn(Vec<Real>) -> Real) -> Array {
    let [n, c, h, w] = x.dims();
    let count = |axis: usize| ([h, w][axis] + 2 * padding[axis] - size[axis]) / stride[axis] + 1;
    Array::from_fn(&[n, c, count(0), count(1)], |i| {
        let along = |axis: usize| {
            let padded = (0..size[axis]).map(move |tap| i[2 + axis] * stride[axis] + tap);
            padded.filter_map(move |at| at.checked_sub(padding[axis])).filter(move |&at| at < [h, w][axis])
        };
        reduce(along(0).flat_map(|row| along(1).map(move |column| x.at(&[i[0], i[1], row, column]))).collect())
    })
}

fn check_max_pool(check: Check, device: &Device, window: Window) {
    let largest = |all: Vec<Real>| all.into_iter().reduce(|a, b| if b.value > a.value { b } else { a }).unwrap();
    check.run(device, |x| only(x).max_pool2d(options(window)), |x| pool(&x[0], window, largest));
}

fn max_pool(device: &Device) {
    for (shape, window) in POOLS {
        let check = Check::new(format!("max_pool2d with {window:?}"), [activation(&shape)]);
        check_max_pool(check.without_differences(), device, window);
    }
}

fn max_pool_against_finite_differences(device: &Device) {
    let distinct = (0..240).map(|i| (i * 77 % 240) as f32 / 16.0).collect();
    let check = Check::new("max_pool2d", [activation(&[1, 8, 5, 6]).with_values(distinct)]);
    check_max_pool(check, device, [[3, 3], [2, 2], [1, 1]]);
}

fn the_first_of_equals_wins_and_padding_never_does(device: &Device) {
    let shapings: [fn(f32) -> f32; 2] = [|value| value.round() - 2.0, |_| f32::NEG_INFINITY];
    for (channels, shaping) in [3, 8].into_iter().flat_map(|channels| shapings.map(|shaping| (channels, shaping))) {
        let check = Check::new("max_pool2d of equals", [activation(&[1, channels, 5, 6]).shaped_by(shaping)]);
        check_max_pool(check.without_differences(), device, [[3, 3], [2, 2], [1, 1]]);
    }
}

fn a_nan_wins(device: &Device) {
    for (dtype, channels) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 8)]) {
        let values = [1.0, f32::NAN, f32::INFINITY, 2.0].repeat(channels);
        let x = Lie::ChannelsLast.floats(&values, &[1, channels, 2, 2], dtype, device).tracked();
        let y = x.clone().max_pool2d(PoolOptions::new(2));
        assert_exactly("the maximum", &y, &[f32::NAN].repeat(channels));
        let gradients = y.sum_all().backward().unwrap();
        assert_exactly("its gradient", gradients.of(&x).unwrap(), &[0.0, 1.0, 0.0, 0.0].repeat(channels));
    }
}

fn avg_pool(device: &Device) {
    let large = [([1, 8, 32, 32], [[32, 32], [32, 32], [0, 0]]), ([2, 3, 20, 33], [[17, 31], [3, 2], [8, 1]])];
    for (shape, window) in POOLS.into_iter().chain(large) {
        let mean = |values: Vec<Real>| values.into_iter().sum::<Real>() / (window[0][0] * window[0][1]) as f64;
        let check = Check::new(format!("avg_pool2d with {window:?}"), [activation(&shape)]);
        check.run(device, |x| only(x).avg_pool2d(options(window)), |x| pool(&x[0], window, mean));
    }
}

fn upsample_nearest(device: &Device) {
    let resizes = [
        ([2, 1, 3, 4], [6, 8]),
        ([2, 16, 3, 4], [6, 8]),
        ([1, 3, 4, 7], [7, 13]),
        ([1, 8, 4, 7], [7, 13]),
        ([1, 5, 9, 8], [4, 3]),
        ([1, 8, 9, 2], [2, 11]),
        ([2, 8, 1, 1], [3, 2]),
        ([0, 8, 2, 2], [4, 4]),
        ([2, 24, 25, 21], [50, 42]),
    ];
    for (shape @ [n, c, h, w], [p, q]) in resizes {
        Check::new(format!("upsample_nearest to {p}×{q}"), [activation(&shape)]).run(
            device,
            |x| only(x).upsample_nearest([p, q]),
            |x| Array::from_fn(&[n, c, p, q], |i| x[0].at(&[i[0], i[1], i[2] * h / p, i[3] * w / q])),
        );
    }
}

/// One running sum in `f32` would be 1% off.
fn a_sum_over_a_million_positions_stays_accurate(device: &Device) {
    const SIDE: usize = 1024;
    let tenths = |width| Tensor::full([1, 1, SIDE, width], 0.1, DType::F32, device);
    assert_close(&tenths(SIDE).avg_pool2d(PoolOptions::new(SIDE)), &[0.1], 1e-4);
    assert_close(&tenths(2 * SIDE).adaptive_avg_pool2d([1, 2]), &[0.1; 2], 1e-4);
    let pixel = Tensor::ones([1, 1, 1, 1], DType::F32, device).tracked();
    for large in [pixel.clone().upsample_nearest(SIDE), pixel.clone().upsample_bilinear(SIDE, false)] {
        let gradients = large.backward_from(tenths(SIDE)).unwrap();
        assert_close(gradients.of(&pixel).unwrap(), &[0.1 * (SIDE * SIDE) as f32], 1e-4);
    }
}
