//! Extremes, variance, sums of integers, and `log_softmax`.

use ebbtide::{DType, Device, Generator, Tensor};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

use crate::{
    check::{Check, assert_exactly, only},
    input::{FLOATS, Lie, activation},
    masks::{INTEGERS, assert_integers},
    reference::{Array, Real, for_each_index},
};

pub fn cases() -> Vec<Case> {
    cases![
        extremes_and_variance_over_every_set_of_axes,
        extremes_of_any_length,
        nans_are_extreme,
        integers_are_reduced_exactly,
        accuracy,
        variance_far_from_zero,
        log_softmax,
        random_integers,
    ]
}

/// `combine` of the values that go into each element of `kept`.
fn reduce(x: &Array, kept: &[usize], combine: impl Fn(&[Real]) -> Real) -> Array {
    let mut result = Array::from_fn(kept, |_| Real::new(0.0));
    let mut groups = vec![Vec::new(); result.values.len()];
    for_each_index(&x.shape, |index| groups[result.position(index)].push(x.at(index)));
    result.values = groups.iter().map(|group| combine(group)).collect();
    result
}

/// The mean of the values that equal the extreme.
fn extreme(values: &[Real], pick: fn(f64, f64) -> f64) -> Real {
    let extreme = values.iter().map(|x| x.value).reduce(pick).unwrap();
    let ties = || values.iter().copied().filter(|x| x.value == extreme);
    ties().sum::<Real>() / ties().count() as f64
}

fn variance(values: &[Real], correction: usize) -> Real {
    let mean = values.iter().copied().sum::<Real>() / values.len() as f64;
    values.iter().map(|&x| (x - mean) * (x - mean)).sum::<Real>() / (values.len() - correction) as f64
}

fn extremes_and_variance_over_every_set_of_axes(device: &Device) {
    let shape = [3, 8, 5];
    for set in 0..8 {
        let axes: &[usize] = &(0..3).rev().filter(|axis| set >> axis & 1 == 1).collect::<Vec<_>>();
        let kept: Vec<_> = (0..3).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
        let rest: Vec<_> = kept.iter().copied().filter(|&size| size > 1).collect();
        let check = |op: &str| Check::new(format!("{op} over {axes:?}"), [activation(&shape).off_grid()]);
        let with_ties = |op| check(op).without_differences();
        let max = |x: &[Array]| reduce(&x[0], &kept, |values| extreme(values, f64::max));
        let min = |x: &[Array]| reduce(&x[0], &kept, |values| extreme(values, f64::min));
        with_ties("max").run(device, |x| only(x).max(axes), |x| max(x).reshape(&rest));
        with_ties("min").run(device, |x| only(x).min(axes), |x| min(x).reshape(&rest));
        with_ties("max_keep_axes").run(device, |x| only(x).max_keep_axes(axes), max);
        with_ties("min_keep_axes").run(device, |x| only(x).min_keep_axes(axes), min);
        if set > 0 {
            let spread = |x: &[Array], correction| reduce(&x[0], &kept, |values| variance(values, correction));
            check("variance").run(device, |x| only(x).variance(axes, 1), |x| spread(x, 1).reshape(&rest));
            check("variance_keep_axes").run(device, |x| only(x).variance_keep_axes(axes, 0), |x| spread(x, 0));
        }
    }
}

/// Long columns are split among blocks on a GPU, and the values are coarse enough to tie.
fn extremes_of_any_length(device: &Device) {
    for shape @ [outer, size, inner] in
        [[1, 1, 1], [0, 3, 2], [700, 3, 1], [3, 1500, 37], [2, 2, 1500], [1, 100_003, 1]]
    {
        let values: Vec<_> =
            random_values(outer * size * inner, 3).iter().map(|x| (x * 99.0).round() + 100.0).collect();
        let column =
            |place: usize| values[place / inner * size * inner + place % inner..].iter().step_by(inner).take(size);
        let expected = |pick: fn(f32, f32) -> f32| -> (Vec<_>, Vec<_>) {
            let find = |place| {
                let extreme = column(place).copied().reduce(pick).unwrap();
                (extreme, column(place).position(|&x| x == extreme).unwrap() as i32)
            };
            (0..outer * inner).map(find).unzip()
        };
        let ((max, argmax), (min, argmin)) = (expected(f32::max), expected(f32::min));
        let sums: Vec<_> = (0..outer * inner).map(|place| column(place).map(|&x| x as i32).sum()).collect();
        for dtype in FLOATS.into_iter().chain([DType::I32, DType::U8]) {
            let x = Tensor::from_slice(&values, shape, device).cast(dtype);
            assert_eq!((x.clone().max([1]).dtype(), x.clone().argmax(1).dims()), (dtype, [outer, inner]));
            assert_exactly("max", &x.clone().max([1]), &max);
            assert_exactly("min", &x.clone().min([1]), &min);
            assert_integers(&x.clone().argmax(1), &argmax);
            assert_integers(&x.clone().permute([1, 2, 0]).argmin(0).transpose(0, 1), &argmin);
            if !dtype.is_float() {
                assert_integers(&x.sum([1]), &sums);
            }
        }
    }
}

fn nans_are_extreme(device: &Device) {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let rows = [[inf, -nan, -inf, nan], [-inf; 4], [-0.0, 0.0, -1.0, -2.0], [1.0, 0.0, -0.0, inf]];
    for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| Lie::ALL.map(|lie| (dtype, lie))) {
        let x = lie.floats(rows.as_flattened(), &[4, 4], dtype, device);
        assert_exactly("max", &x.clone().max([1]), &[nan, -inf, 0.0, inf]);
        assert_exactly("min", &x.clone().min([1]), &[nan, -inf, -2.0, 0.0]);
        assert_integers(&x.clone().argmax(1), &[1, 0, 0, 3]);
        assert_integers(&x.argmin(1), &[1, 0, 3, 1]);
    }
}

fn integers_are_reduced_exactly(device: &Device) {
    for pair in INTEGERS.windows(2) {
        let x = Tensor::from_slice(pair, [2], device);
        assert_integers(&Tensor::stack([x.clone().min_all(), x.clone().max_all()], 0), pair);
        assert_integers(&Tensor::stack([x.clone().argmin(0), x.clone().argmax(0)], 0), &[0, 1]);
        assert_integers(&x.clone().sum_all(), &[pair[0].saturating_add(pair[1])]);
        assert_exactly("mean", &x.mean_all(), &[f64::midpoint(pair[0].into(), pair[1].into()) as f32]);
    }
    let none = Tensor::zeros([2, 0], DType::U8, device);
    assert_integers(&none.clone().sum([1]), &[0, 0]);
    assert_exactly("the mean of nothing", &none.mean_all(), &[f32::NAN]);
}

fn accuracy(device: &Device) {
    let logits = Tensor::from_slice(&[0.1_f32, 0.9, 0.8, 0.2, 0.3, 0.7, 0.6, 0.4], [4, 2], device).tracked();
    let accuracy = logits.argmax(1).eq(Tensor::from_slice(&[1, 0, 0, 0], [4], device)).mean_all();
    assert_eq!((accuracy.dtype(), accuracy.item::<f32>().unwrap()), (DType::F32, 0.75));
}

fn variance_far_from_zero(device: &Device) {
    let x = Tensor::from_slice(&[100_001.0_f32, 100_003.0, 100_005.0, 100_007.0], [4], device);
    assert_close(&x.clone().variance([0], 0), &[5.0], tolerance(DType::F32));
    assert_exactly("of one value", &x.slice(0, ..1).variance([0], 1), &[f32::NAN]);
}

fn log_softmax(device: &Device) {
    for (shape, axis) in [(&[1][..], 0), (&[0, 4], 1), (&[3, 8, 5], 1), (&[5, 16], 1), (&[2, 1031], 1)] {
        let mut kept = shape.to_vec();
        kept[axis] = 1;
        let reference = |x: &[Array]| x[0].zip(&x[0].map(Real::exp).sum_to(&kept), |x, total| x - total.ln());
        let check = Check::new("log_softmax", [activation(shape).shaped_by(|value| 2.0 * value)]);
        check.run(device, |x| only(x).log_softmax(axis), reference);
    }
    let x = Tensor::from_slice(&[1000.0, 0.0, f32::NEG_INFINITY], [3], device);
    assert_exactly("far apart", &x.log_softmax(0), &[0.0, -1000.0, f32::NEG_INFINITY]);
}

fn random_integers(device: &Device) {
    let cpu = ebbtide_cpu::device().unwrap();
    for range in [-3..4, 5..6, i32::MAX - 3..i32::MAX, i32::MIN..i32::MAX] {
        let draw = |device| Tensor::random_integers([70, 1000], range.clone(), &mut Generator::new(1), device);
        let values = draw(&cpu).to_vec::<i32>().unwrap();
        assert_integers(&draw(device), &values);
        let span = u64::from(range.end.abs_diff(range.start));
        let mut counts = vec![0_usize; span.min(7) as usize];
        let (bins, expected) = (counts.len() as u64, values.len() / counts.len());
        for value in values {
            assert!(range.contains(&value));
            counts[(u64::from(value.abs_diff(range.start)) * bins / span) as usize] += 1;
        }
        assert!(counts.iter().all(|count| count.abs_diff(expected) < 4 * expected.isqrt()), "{counts:?}");
    }
}
