use ebbtide::{DType, Device, Generator, Tensor};
use ebbtide_device::kernels::{Distribution, random_bits};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{
    check::{Check, assert_exactly, only},
    failure::named,
    input::{FLOATS, Lie, activation},
    reference::Array,
};

pub fn cases() -> Vec<Case> {
    cases![
        every_device_draws_the_stated_numbers,
        draws_have_their_distributions,
        generators_are_values,
        dropout,
        dropout_keeps_the_mean_and_masks_the_gradient,
        dropout_of_all_or_nothing,
    ]
}

/// What the first op on `Generator::new(seed)` should draw.
fn draws(distribution: Distribution, seed: u64, count: usize) -> Vec<f32> {
    let seed = Generator::new(seed).next_u64();
    (0..count as u64).map(|index| distribution.sample(random_bits(seed, index))).collect()
}

fn mean_of(values: &[f32], function: impl Fn(f64) -> f64) -> f64 {
    values.iter().map(|&value| function(value.into())).sum::<f64>() / values.len() as f64
}

fn every_device_draws_the_stated_numbers(device: &Device) {
    for count in [0, 1, 7, 64, 300_007] {
        let uniform = Tensor::uniform([count], -2.0, 3.0, &mut Generator::new(5), device);
        assert_exactly("uniform", &uniform, &draws(Distribution::Uniform { low: -2.0, high: 3.0 }, 5, count));
        // Logarithms and cosines differ in their last digit between maths libraries.
        let normal = Tensor::normal([count], 1.0, 2.0, &mut Generator::new(6), device);
        let expected = draws(Distribution::Normal { mean: 1.0, std: 2.0 }, 6, count);
        named(format!("normal {normal:?}"), || assert_close(&normal, &expected, tolerance(DType::F32)));
    }
}

/// Each bound is about five standard errors.
fn draws_have_their_distributions(device: &Device) {
    let mut generator = Generator::new(1);
    let near = |what, actual: f64, expected: f64, bound| assert!((actual - expected).abs() < bound, "{what}: {actual}");
    let uniform = Tensor::uniform([500, 500], 2.0, 4.0, &mut generator, device).to_vec::<f32>().unwrap();
    assert!(uniform.iter().all(|value| (2.0..=4.0).contains(value)));
    near("the uniform mean", mean_of(&uniform, |x| x), 3.0, 0.006);
    near("the uniform variance", mean_of(&uniform, |x| (x - 3.0).powi(2)), 1.0 / 3.0, 0.003);

    let normal = Tensor::normal([500, 500], 0.0, 1.0, &mut generator, device).to_vec::<f32>().unwrap();
    near("the normal mean", mean_of(&normal, |x| x), 0.0, 0.01);
    near("the normal variance", mean_of(&normal, |x| x * x), 1.0, 0.015);
    near("the normal kurtosis", mean_of(&normal, |x| x.powi(4)), 3.0, 0.1);
    let products: Vec<_> = normal.windows(2).map(|pair| pair[0] * pair[1]).collect();
    near("the correlation of neighbours", mean_of(&products, |x| x), 0.0, 0.01);
}

fn generators_are_values(device: &Device) {
    let draw = |generator: &mut Generator| Tensor::uniform([16], 0.0, 1.0, generator, device).to_vec::<f32>().unwrap();
    let mut generator = Generator::new(3);
    let (first, again) = (draw(&mut generator.clone()), draw(&mut generator));
    assert_eq!(first, again);
    let mut fork = generator.fork();
    let others = [draw(&mut generator), draw(&mut fork), draw(&mut Generator::new(4))];
    assert!(!others.contains(&first) && others[0] != others[1]);
}

/// The mask follows the order in memory, so the input is made row-major.
fn dropout(device: &Device) {
    for shape in [&[7][..], &[2, 8, 3, 4], &[0, 3], &[100_003]] {
        let draws = draws(Distribution::Uniform { low: 0.0, high: 1.0 }, 2, shape.iter().product());
        let mask = Vec::from_iter(draws.iter().map(|&draw| (draw < 0.75).into()));
        Check::new("dropout", [activation(shape)]).run(
            device,
            |x| only(x).contiguous().dropout(0.25, &mut Generator::new(2)),
            |x| x[0].zip(&Array::new(shape, &mask), |x, kept| x * kept / 0.75),
        );
    }
}

fn dropout_keeps_the_mean_and_masks_the_gradient(device: &Device) {
    for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| Lie::ALL.map(|lie| (dtype, lie))) {
        let x = lie.floats(&[1.0; 40_000], &[5, 8, 25, 40], dtype, device).tracked();
        let y = x.clone().dropout(0.75, &mut Generator::new(8));
        let values = y.to_vec::<f32>().unwrap();
        assert!(values.iter().all(|value| [0.0, 4.0].contains(value)), "{dtype}, {lie:?}");
        assert!((mean_of(&values, |x| x) - 1.0).abs() < 0.045, "{dtype}, {lie:?}");
        assert_exactly(&format!("{lie:?}"), y.sum_all().backward().unwrap().of(&x).unwrap(), &values);
    }
}

fn dropout_of_all_or_nothing(device: &Device) {
    let x = Tensor::full([9], 3.0, DType::F32, device);
    assert_exactly("dropout of 0", &x.clone().dropout(0.0, &mut Generator::new(0)), &[3.0; 9]);
    assert_exactly("dropout of 1", &x.dropout(1.0, &mut Generator::new(0)), &[0.0; 9]);
}
