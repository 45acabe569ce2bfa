use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, assert_exactly, only},
    input::activation,
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![adaptive_avg_pool, adaptive_max_pool, a_nan_wins_its_bins, bilinear]
}

const RESIZES: [([usize; 4], [usize; 2]); 9] = [
    ([2, 8, 6, 4], [3, 2]),
    ([2, 3, 7, 10], [3, 4]),
    ([1, 16, 3, 4], [7, 9]),
    ([1, 5, 13, 2], [2, 11]),
    ([2, 8, 5, 6], [1, 1]),
    ([1, 8, 1, 5], [3, 1]),
    ([1, 3, 4, 5], [4, 5]),
    ([0, 8, 2, 2], [4, 3]),
    ([2, 24, 25, 21], [37, 30]),
];

/// `reduce` gets each bin's values in row-major order.
fn pool(x: &Array, size: [usize; 2], reduce: impl Fn(Vec<Real>) -> Real) -> Array {
    let [n, c, h, w] = x.dims();
    Array::from_fn(&[n, c, size[0], size[1]], |i| {
        let along = |axis: usize| {
            let edge = |bin: usize| (bin * [h, w][axis]) as f64 / size[axis] as f64;
            edge(i[2 + axis]).floor() as usize..edge(i[2 + axis] + 1).ceil() as usize
        };
        reduce(along(0).flat_map(|row| along(1).map(move |column| x.at(&[i[0], i[1], row, column]))).collect())
    })
}

fn adaptive_avg_pool(device: &Device) {
    let mean = |values: Vec<Real>| values.iter().copied().sum::<Real>() / values.len() as f64;
    for (shape, size) in RESIZES {
        let check = Check::new(format!("adaptive_avg_pool2d to {size:?}"), [activation(&shape)]);
        check.run(device, |x| only(x).adaptive_avg_pool2d(size), |x| pool(&x[0], size, mean));
    }
    let ones = Tensor::ones([1, 8, 82, 7], DType::F32, device);
    assert_exactly("the means of ones", &ones.adaptive_avg_pool2d([2, 3]), &[1.0; 48]);
}

/// Few distinct values, so that the first of equals has to win.
fn adaptive_max_pool(device: &Device) {
    let largest = |all: Vec<Real>| all.into_iter().reduce(|a, b| if b.value > a.value { b } else { a }).unwrap();
    for (shape, size) in RESIZES {
        let check = Check::new(format!("adaptive_max_pool2d to {size:?}"), [activation(&shape).off_grid()]);
        check.without_differences().run(device, |x| only(x).adaptive_max_pool2d(size), |x| pool(&x[0], size, largest));
    }
}

fn a_nan_wins_its_bins(device: &Device) {
    let x = Tensor::from_slice(&[1.0, f32::NAN, f32::INFINITY], [1, 1, 1, 3], device).tracked();
    let y = x.clone().adaptive_max_pool2d([1, 2]);
    assert_exactly("the maxima", &y, &[f32::NAN; 2]);
    assert_exactly("their gradient", y.sum_all().backward().unwrap().of(&x).unwrap(), &[0.0, 2.0, 0.0]);
}

fn bilinear(device: &Device) {
    for ((shape @ [n, c, h, w], size), align_corners) in RESIZES.into_iter().flat_map(|at| [(at, false), (at, true)]) {
        let neighbours = |axis: usize, output: usize| {
            let (old, new, output) = ([h, w][axis] as f64, size[axis] as f64, output as f64);
            let place = match align_corners {
                true => output * (old - 1.0) / (new - 1.0).max(1.0),
                false => ((output + 0.5) * old / new - 0.5).max(0.0),
            };
            [(place as usize, 1.0 - place.fract()), ((place + 1.0).min(old - 1.0) as usize, place.fract())]
        };
        let blend = |x: &Array, i: &[usize]| {
            let along_row = |row| neighbours(1, i[3]).map(|(column, share)| x.at(&[i[0], i[1], row, column]) * share);
            neighbours(0, i[2]).into_iter().flat_map(|(row, share)| along_row(row).map(|value| value * share)).sum()
        };
        Check::new(format!("upsample_bilinear to {size:?}, aligned: {align_corners}"), [activation(&shape)]).run(
            device,
            |x| only(x).upsample_bilinear(size, align_corners),
            |x| Array::from_fn(&[n, c, size[0], size[1]], |i| blend(&x[0], i)),
        );
    }
}
