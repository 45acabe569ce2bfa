use ebbtide::{Error, prelude::*};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::support::{assert_panics, crowd, random, read, snapshot, unsettle};

pub fn cases() -> Vec<Case> {
    cases![
        training_and_evaluation_match_the_formula,
        statistics_move_once_in_any_scope,
        frozen_is_for_good,
        statistics_never_move_from_a_failed_tensor,
        edge_shapes,
    ]
}

const SHAPE: [usize; 4] = [2, 3, 2, 4];
const EPS: f64 = 0.01;

fn channel_of(index: usize) -> usize {
    index / 8 % 3
}

fn normalize(x: &[f32], affine: &[Vec<f32>], mean: [f64; 3], variance: [f64; 3]) -> Vec<f32> {
    let one = |(index, &x): (usize, &f32)| {
        let c = channel_of(index);
        ((f64::from(x) - mean[c]) / (variance[c] + EPS).sqrt()) as f32 * affine[0][c] + affine[1][c]
    };
    x.iter().enumerate().map(one).collect()
}

fn training_and_evaluation_match_the_formula(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        let mut norm = unsettle(BatchNorm2d::new(3, &mut Init::new(device, 0)).eps(EPS as f32).momentum(0.25));
        let start = snapshot(&norm);
        let [mut running_mean, mut running_var] = [2, 3].map(|at| [0, 1, 2].map(|c| f64::from(start[at][c])));
        for seed in 0..3 {
            let x = random(SHAPE, seed, device).cast(dtype);
            let values = read(&x);
            let channel = |c| (0..48).filter(move |&i| channel_of(i) == c).map(|i| f64::from(values[i]));
            let mean = [0, 1, 2].map(|c| channel(c).sum::<f64>() / 16.0);
            let squares = [0, 1, 2].map(|c| channel(c).map(|x| (x - mean[c]).powi(2)).sum::<f64>());
            let expected = normalize(&values, &start, mean, squares.map(|sum| sum / 16.0));
            assert_close(&norm.forward(x), &expected, tolerance(dtype));
            running_mean = [0, 1, 2].map(|c| 0.75 * running_mean[c] + 0.25 * mean[c]);
            running_var = [0, 1, 2].map(|c| 0.75 * running_var[c] + 0.25 * squares[c] / 15.0);
        }
        norm.set_training(false);
        let x = random(SHAPE, 9, device).cast(dtype);
        let expected = normalize(&read(&x), &start, running_mean, running_var);
        assert_close(&norm.forward(x), &expected, tolerance(dtype));
        assert_close(&norm.running_mean.tensor(), &running_mean.map(|mean| mean as f32), 1e-5);
        assert_close(&norm.running_var.tensor(), &running_var.map(|variance| variance as f32), 1e-5);
    }
}

fn statistics_move_once_in_any_scope(device: &Device) {
    let norms = [(); 3].map(|()| BatchNorm2d::new(3, &mut Init::new(device, 0)));
    let (start, baseline) = (snapshot(&norms[0]), device.memory_stats().allocated);
    let loss = |norm: &BatchNorm2d| norm.forward(random(SHAPE, 0, device).tracked()).relu().sum_all();
    loss(&norms[0]).backward().unwrap();
    checkpoint(|| loss(&norms[1])).backward().unwrap();
    no_grad(|| loss(&norms[2])).check().unwrap();
    assert_ne!(snapshot(&norms[0]), start);
    assert_eq!(snapshot(&norms[1]), snapshot(&norms[0]));
    assert_eq!(snapshot(&norms[2]), snapshot(&norms[0]));
    assert_eq!(device.memory_stats().allocated, baseline);
}

fn frozen_is_for_good(device: &Device) {
    let new = || unsettle(BatchNorm2d::new(3, &mut Init::new(device, 0)));
    let (mut frozen, mut evaluating) = (new().frozen(), new());
    frozen.set_training(true);
    frozen.unfreeze();
    evaluating.set_training(false);
    let x = random(SHAPE, 0, device);
    let y = frozen.forward(x.clone());
    assert!(!y.is_tracked());
    assert_close(&y, &read(&evaluating.forward(x)), 1e-5);
    assert_eq!(snapshot(&frozen), snapshot(&new()));
}

fn statistics_never_move_from_a_failed_tensor(device: &Device) {
    let norm = BatchNorm2d::new(3, &mut Init::new(device, 0));
    let start = snapshot(&norm);
    let ballast = crowd(device, 0);
    let failed = random(SHAPE, 0, device);
    drop(ballast);
    device.clear_budget();
    let y = norm.forward(failed);
    // The layer leaves the error for the user to find.
    assert!(matches!(device.sync(), Err(Error::OutOfMemory(_))));
    assert!(y.check().is_err());
    assert_eq!(snapshot(&norm), start);
}

fn edge_shapes(device: &Device) {
    let mut norm = BatchNorm2d::new(3, &mut Init::new(device, 0));
    let start = snapshot(&norm);
    assert_panics("more than one value a channel", || norm.forward(random([1, 3, 1, 1], 0, device)));
    assert_panics("for each channel", || norm.forward(random([2, 4, 1, 1], 0, device)));
    assert_eq!(norm.forward(Tensor::zeros([0, 3, 2, 2], DType::F32, device)).dims(), [0, 3, 2, 2]);
    assert_eq!(snapshot(&norm), start);
    norm.set_training(false);
    assert_panics("of 3 channels got 4", || norm.forward(random([2, 4, 1, 1], 0, device)));
    let single = random([1, 3, 1, 1], 0, device);
    assert_close(&norm.forward(single.clone()), &read(&single), 1e-4);
}
