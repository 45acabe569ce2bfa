use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

use crate::{
    check::{Check, split},
    failure::named,
    input::{Input, activation, always_f32},
    reference::Array,
};

pub fn cases() -> Vec<Case> {
    cases![
        normalize_batch,
        normalize_a_large_batch,
        an_epilogue_matches_its_parts,
        batch_statistics,
        statistics_hold_where_the_mean_dwarfs_the_spread,
        scale_channels,
        fold_norm,
    ]
}

const EPS: f32 = 0.01;
const SHAPES: [[usize; 4]; 6] = [[2, 1, 3, 4], [2, 3, 4, 5], [3, 5, 1, 7], [2, 16, 3, 5], [6, 8, 1, 1], [2, 264, 3, 3]];

fn inputs(shape: [usize; 4]) -> [Input; 3] {
    [activation(&shape).shaped_by(|value| value + 0.5), always_f32(&[shape[1]]).positive(), always_f32(&[shape[1]])]
}

fn moments(x: &Array) -> [Array; 2] {
    let [n, c, h, w] = x.dims();
    let mean_of = |x: &Array| x.sum_to(&[c, 1, 1]).map(|sum| sum / (n * h * w) as f64);
    let mean = mean_of(x);
    let variance = mean_of(&x.zip(&mean, |x, mean| (x - mean) * (x - mean)));
    [mean, variance]
}

fn scaled(x: &Array, scale: &Array, shift: &Array) -> Array {
    Array::from_fn(&x.shape, |i| x.at(i) * scale.at(&[i[1]]) + shift.at(&[i[1]]))
}

fn normalized(x: &[Array]) -> Array {
    let [mean, variance] = moments(&x[0]);
    let spread = variance.map(|variance| (variance + f64::from(EPS)).sqrt());
    scaled(&x[0].zip(&mean, |x, mean| x - mean).zip(&spread, |x, spread| x / spread), &x[1], &x[2])
}

/// The output, the mean or the variance.
fn normalize(inputs: Vec<Tensor>, result: usize) -> Tensor {
    let [x, weight, bias] = split(inputs);
    let results = x.normalize_batch([weight, bias], EPS, None, false);
    assert!(!results[1].is_tracked() && !results[2].is_tracked(), "the statistics are on the tape");
    results[result].clone()
}

fn normalize_batch(device: &Device) {
    for shape in SHAPES {
        Check::new("normalize_batch", inputs(shape)).run(device, |x| normalize(x, 0), normalized);
    }
}

fn normalize_a_large_batch(device: &Device) {
    for shape in [[4, 16, 61, 67], [2, 3, 131, 127]] {
        Check::new("normalize_batch", inputs(shape)).run(device, |x| normalize(x, 0), normalized);
    }
}

/// With the gradient held elsewhere or not, and the input too, so that backward overwrites each of them and neither.
fn an_epilogue_matches_its_parts(device: &Device) {
    for shape in [[2, 3, 4, 5], [3, 264, 3, 3], [4, 16, 61, 67]] {
        let random = |seed| Tensor::from_slice(&random_values(shape.iter().product(), seed), shape, device);
        let vectors =
            [1, 2].map(|seed| Tensor::from_slice(&random_values(shape[1], seed), [shape[1]], device).tracked());
        let [x, skip] = [3, 4].map(|seed| random(seed).channels_last().tracked());
        for [adds, shares_input] in [[false, false], [true, false], [true, true]] {
            let [fused, in_parts] = [true, false].map(|is_fused| {
                let input = if shares_input { x.clone() } else { x.clone() * 1.0 };
                let residual = adds.then(|| skip.clone());
                let [y, ..] =
                    input.normalize_batch(vectors.clone(), EPS, residual.clone().filter(|_| is_fused), is_fused);
                let y = if is_fused { y } else { residual.into_iter().fold(y, |y, skip| y + skip).relu() };
                let gradients = y.clone().backward_from(random(5)).unwrap();
                let of_inputs = [&x, &skip, &vectors[0], &vectors[1]].map(|input| gradients.of(input).cloned());
                of_inputs.into_iter().flatten().chain([y]).collect::<Vec<_>>()
            });
            assert_eq!([fused.len(), in_parts.len()], [4 + usize::from(adds); 2]);
            for (fused, in_parts) in fused.iter().zip(in_parts) {
                assert_close(fused, &in_parts.to_vec().unwrap(), tolerance(DType::F32));
            }
        }
    }
}

fn batch_statistics(device: &Device) {
    for shape in SHAPES.into_iter().chain([[1, 8, 1, 1], [4, 16, 61, 67], [2, 3, 131, 127]]) {
        for (index, name) in ["the batch's mean", "the batch's variance"].into_iter().enumerate() {
            let check = Check::new(name, inputs(shape)).gives(DType::F32).off_the_tape();
            check.run(device, |x| normalize(x, 1 + index), |x| moments(&x[0])[index].reshape(&[shape[1]]));
        }
    }
}

/// The difference of two sums of squares would keep no digit of this variance.
fn statistics_hold_where_the_mean_dwarfs_the_spread(device: &Device) {
    for shape in [[2, 3, 5, 7], [4, 8, 90, 91]] {
        let values: Vec<_> = random_values(shape.iter().product(), 1).iter().map(|value| value + 4096.0).collect();
        let [mean, variance] = moments(&Array::new(&shape, &values));
        let vector = Tensor::zeros([shape[1]], DType::F32, device);
        let results =
            Tensor::from_slice(&values, shape, device).normalize_batch([vector.clone(), vector], EPS, None, false);
        named(format!("the mean of f32{shape:?}"), || assert_close(&results[1], &mean.to_f32(), tolerance(DType::F32)));
        // An `f32` near 4096 resolves 1/2048, and so do the partial means.
        named(format!("the variance of f32{shape:?}"), || assert_close(&results[2], &variance.to_f32(), 1e-3));
    }
}

fn scale_channels(device: &Device) {
    for shape in SHAPES.into_iter().chain([[0, 8, 2, 2], [2, 24, 41, 43]]) {
        let op = |x| {
            let [x, scale, shift] = split(x);
            x.scale_channels(scale, shift)
        };
        Check::new("scale_channels", inputs(shape)).run(device, op, |x| scaled(&x[0], &x[1], &x[2]));
    }
}

/// Untracked it is one kernel, and tracked it is made of other ops.
fn fold_norm(device: &Device) {
    for channels in [1, 5, 64, 2050] {
        let vector = always_f32(&[channels]);
        let inputs = [vector.clone(), vector.clone(), vector.clone(), vector.positive()];
        let op = |x| {
            let [weight, bias, mean, variance] = split(x);
            Tensor::cat(ebbtide_autograd::fold_norm(weight, bias, mean, variance, EPS), 0)
        };
        let reference = |x: &[Array]| {
            Array::from_fn(&[2 * channels], |i| {
                let [weight, bias, mean, variance] = [0, 1, 2, 3].map(|input| x[input].at(&[i[0] % channels]));
                let scale = weight / (variance + f64::from(EPS)).sqrt();
                if i[0] < channels { scale } else { bias - mean * scale }
            })
        };
        Check::new("fold_norm", inputs).gives(DType::F32).run(device, op, reference);
    }
}
