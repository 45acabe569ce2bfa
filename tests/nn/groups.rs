use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use crate::support::{assert_panics, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        sgd_groups_match_the_formula,
        adamw_groups_match_the_formula,
        a_tied_weight_goes_by_its_first_name,
        a_saved_state_does_not_depend_on_groups,
        bad_groups_panic_and_change_nothing,
    ]
}

const DECAY: f64 = 0.25;
/// The factor and the decay that `groups` leaves each of five parameters.
const SETTINGS: [[f64; 2]; 5] = [[1.0, DECAY], [0.5, DECAY], [0.5, 0.0], [3.0, 0.5], [0.0, DECAY]];

fn groups() -> [ParamGroup; 5] {
    [
        ParamGroup::new(|name| ["1", "2", "3"].contains(&name)).lr_factor(0.5),
        ParamGroup::new(|name| ["2", "3"].contains(&name)).weight_decay(0.0),
        ParamGroup::new(|name| name == "3").lr_factor(3.0).weight_decay(0.5),
        ParamGroup::new(|name| name == "4").lr_factor(0.0),
        ParamGroup::new(|name| name == "absent").lr_factor(9.0),
    ]
}

fn model(device: &Device) -> [Param; 5] {
    [0, 1, 2, 3, 4].map(|seed| Param::new(random([7], seed, device)))
}

/// A step in which each weight's gradient is `gradient`.
fn step(optimizer: &mut impl Optimizer, model: &mut [Param; 5], gradient: &Tensor) {
    let total = model.iter().map(Param::tensor).reduce(|a, b| a + b).unwrap();
    optimizer.step(model, total.backward_from(gradient.clone()).unwrap()).unwrap();
}

/// Compares six steps under a schedule with `rule(weight, gradient, state, [lr, decay], t)`.
fn compare(
    mut optimizer: impl Optimizer,
    device: &Device,
    rule: impl Fn(f64, f64, &mut [f64; 2], [f64; 2], i32) -> f64,
) {
    let (mut model, schedule) = (model(device), Schedule::cosine(0.1, 8).warm_up(3));
    let start = |weights: Vec<f32>| weights.into_iter().map(|weight| (f64::from(weight), [0.0; 2])).collect();
    let mut expected: Vec<Vec<_>> = snapshot(&model).into_iter().map(start).collect();
    for t in 1..=6 {
        let (lr, gradient) = (schedule.at(t - 1), random([7], 10 + t as u64, device));
        optimizer.set_lr(lr);
        step(&mut optimizer, &mut model, &gradient);
        assert_eq!(optimizer.lr(), lr);
        for ((param, expected), [factor, decay]) in model.iter().zip(&mut expected).zip(SETTINGS) {
            for ((weight, state), gradient) in expected.iter_mut().zip(read(&gradient)) {
                *weight = rule(*weight, gradient.into(), state, [f64::from(lr) * factor, decay], t as i32);
            }
            assert_close(&param.tensor(), &expected.iter().map(|&(weight, _)| weight as f32).collect::<Vec<_>>(), 1e-6);
        }
    }
}

fn sgd_groups_match_the_formula(device: &Device) {
    let sgd = groups().into_iter().fold(Sgd::new(1.0), Sgd::group).momentum(0.9).weight_decay(DECAY as f32);
    compare(sgd, device, |weight, gradient, [velocity, _], [lr, decay], _| {
        *velocity = 0.9 * *velocity + gradient + decay * weight;
        weight - lr * *velocity
    });
}

fn adamw_groups_match_the_formula(device: &Device) {
    let adamw = groups().into_iter().fold(AdamW::new(1.0).weight_decay(DECAY as f32), AdamW::group);
    compare(adamw, device, |weight, gradient, [m, v], [lr, decay], t| {
        *m = 0.9 * *m + 0.1 * gradient;
        *v = 0.999 * *v + 0.001 * gradient * gradient;
        let (m, v) = (*m / (1.0 - f64::powi(0.9, t)), *v / (1.0 - f64::powi(0.999, t)));
        weight * (1.0 - lr * decay) - lr * m / (v.sqrt() + 1e-8)
    });
}

fn a_tied_weight_goes_by_its_first_name(device: &Device) {
    for (picked, expected) in [("0", 0.5), ("1", 0.0)] {
        let param = Param::new(Tensor::from_slice(&[1f32], [1], device));
        let gradients = param.tensor().backward().unwrap();
        let mut model = [param.clone(), param];
        let mut sgd = Sgd::new(1.0).group(ParamGroup::new(move |name| name == picked).lr_factor(0.5));
        sgd.step(&mut model, gradients).unwrap();
        assert_eq!(snapshot(&model), [[expected]; 2]);
    }
}

fn a_saved_state_does_not_depend_on_groups(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let grouped = || groups().into_iter().fold(AdamW::new(0.1), AdamW::group);
    let (mut first, mut straight) = (grouped(), model(device));
    step(&mut first, &mut straight, &random([7], 10, device));
    first.save(&straight, &path, &[]).unwrap();
    step(&mut first, &mut straight, &random([7], 11, device));

    // The state passes through an optimiser without groups on its way.
    let (mut plain, mut second, mut resumed) = (AdamW::new(0.1), grouped(), model(device));
    plain.load(&resumed, &Weights::open(&path).unwrap()).unwrap();
    plain.save(&resumed, &path, &[]).unwrap();
    second.load(&resumed, &Weights::open(&path).unwrap()).unwrap();
    step(&mut second, &mut resumed, &random([7], 11, device));
    assert_eq!(snapshot(&resumed), snapshot(&straight));
}

fn bad_groups_panic_and_change_nothing(device: &Device) {
    assert_panics("a learning-rate factor", || ParamGroup::new(|_| true).lr_factor(-1.0));
    assert_panics("weight decay", || ParamGroup::new(|_| true).weight_decay(f32::NAN));
    let mut sgd = Sgd::new(0.1).group(ParamGroup::new(|name| name != "4" || panic!("a bug in the predicate")));
    let mut weights = model(device);
    assert_panics("a bug in the predicate", || step(&mut sgd, &mut weights, &random([7], 10, device)));
    assert_eq!(snapshot(&weights), snapshot(&model(device)));
}
