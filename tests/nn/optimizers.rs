use std::f64::consts::PI;

use ebbtide::prelude::*;
use ebbtide_testing::{Case, assert_close, assert_values_close, cases};

use crate::support::{assert_panics, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        sgd_matches_the_formula,
        adamw_matches_the_formula,
        tied_weights_step_once,
        frozen_and_unused_weights_are_skipped,
        a_step_that_would_train_nothing_is_refused,
        schedules_match_their_formulas,
        bad_settings_panic,
    ]
}

/// Compares six steps with `rule(weight, gradient, state, lr, t)`. The weight lies channels-last, its gradient does
/// not, and the rate changes.
fn compare(mut optimizer: impl Optimizer, device: &Device, rule: impl Fn(f64, f64, &mut [f64; 2], f64, i32) -> f64) {
    let shape = [3, 5, 3, 3];
    let mut param = Param::new(random(shape, 0, device).channels_last());
    let mut expected: Vec<_> = read(&param.tensor()).into_iter().map(|weight| (f64::from(weight), [0.0; 2])).collect();
    for t in 1..=6 {
        let gradient = random(shape, t as u64, device);
        for ((weight, state), gradient) in expected.iter_mut().zip(read(&gradient)) {
            *weight = rule(*weight, gradient.into(), state, optimizer.lr().into(), t);
        }
        let gradients = param.tensor().backward_from(gradient).unwrap();
        optimizer.step(&mut param, gradients).unwrap();
        assert_close(&param.tensor(), &expected.iter().map(|&(weight, _)| weight as f32).collect::<Vec<_>>(), 1e-6);
        optimizer.set_lr(0.1 / t as f32);
    }
}

fn sgd_matches_the_formula(device: &Device) {
    compare(Sgd::new(0.2), device, |weight, gradient, _, lr, _| weight - lr * gradient);
    for (momentum, decay) in [(0.0, 0.1), (0.9, 0.0), (0.9, 0.1)] {
        let sgd = Sgd::new(0.2).momentum(momentum as f32).weight_decay(decay as f32);
        compare(sgd, device, |weight, gradient, [velocity, _], lr, _| {
            *velocity = momentum * *velocity + gradient + decay * weight;
            weight - lr * *velocity
        });
    }
}

fn adamw_matches_the_formula(device: &Device) {
    let custom = AdamW::new(0.2).betas(0.5, 0.75).eps(0.1).weight_decay(0.3);
    for (adamw, [b1, b2, eps, decay]) in [(AdamW::new(0.2), [0.9, 0.999, 1e-8, 0.01]), (custom, [0.5, 0.75, 0.1, 0.3])]
    {
        compare(adamw, device, |weight, gradient, [m, v], lr, t| {
            *m = b1 * *m + (1.0 - b1) * gradient;
            *v = b2 * *v + (1.0 - b2) * gradient * gradient;
            let (m, v) = (*m / (1.0 - f64::powi(b1, t)), *v / (1.0 - f64::powi(b2, t)));
            weight * (1.0 - lr * decay) - lr * m / (v.sqrt() + eps)
        });
    }
}

fn tied_weights_step_once(device: &Device) {
    let param = Param::new(Tensor::from_slice(&[1f32, 2.], [2], device));
    let mut model = [param.clone(), param];
    let gradients = (model[0].tensor() * 2.0 + model[1].tensor()).sum_all().backward().unwrap();
    Sgd::new(0.5).step(&mut model, gradients).unwrap();
    assert_eq!(snapshot(&model), [[-0.5, 0.5]; 2]);
}

fn frozen_and_unused_weights_are_skipped(device: &Device) {
    let mut model = [(); 3].map(|()| Param::new(Tensor::from_slice(&[1f32], [1], device)));
    let mut adamw = AdamW::new(0.25).weight_decay(1.0);
    let gradients = (model[0].tensor() + model[1].tensor()).backward().unwrap();
    model[1].freeze();
    adamw.step(&mut model, gradients).unwrap();
    assert_values_close(&snapshot(&model).concat(), &[0.5, 1.0, 1.0], 1e-6);

    // A weight counts its own steps, so a late one starts as the first did.
    let gradients = model[2].tensor().backward().unwrap();
    adamw.step(&mut model, gradients).unwrap();
    assert_values_close(&snapshot(&model).concat(), &[0.5, 1.0, 0.5], 1e-6);
}

fn a_step_that_would_train_nothing_is_refused(device: &Device) {
    let [used, mut other] = [0, 1].map(|seed| Param::new(random([2], seed, device)));
    let [of_used, of_other] = [&used, &other].map(|weight| weight.tensor().sum_all().backward().unwrap());
    other.freeze();
    for gradients in [of_used, of_other, Gradients::default()] {
        let said = AdamW::new(0.1).step(&mut other, gradients).unwrap_err().to_string();
        assert!(said.contains("would train nothing") && said.contains(file!()), "{said}");
    }
}

fn schedules_match_their_formulas(_: &Device) {
    let rates = |schedule: Schedule| [0, 1, 2, 3, 4, 5].map(|step| schedule.at(step));
    assert_eq!(rates(Schedule::constant(2.0).warm_up(0)), [2.0; 6]);
    assert_eq!(rates(Schedule::constant(2.0).warm_up(4)), [0.5, 1.0, 1.5, 2.0, 2.0, 2.0]);
    assert_eq!(rates(Schedule::step(2.0, 2, 0.5)), [2.0, 2.0, 1.0, 1.0, 0.5, 0.5]);
    assert_eq!(rates(Schedule::cosine(2.0, 2)), [2.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(rates(Schedule::cosine(2.0, 0)), [0.0; 6]);
    let schedule = Schedule::cosine(4e-4, 300).warm_up(30);
    for step in 0..300 {
        let at = step as f64;
        let expected = 4e-4 * ((at + 1.0) * 10.0 / 300.0).min(1.0) * (1.0 + (PI * at / 300.0).cos()) / 2.0;
        assert_values_close(&[schedule.at(step)], &[expected as f32], 2e-7);
    }
}

fn bad_settings_panic(device: &Device) {
    assert_panics("a learning rate", || Sgd::new(-1.0));
    assert_panics("a learning rate", || AdamW::new(0.1).set_lr(f32::NAN));
    assert_panics("betas", || AdamW::new(0.1).betas(0.9, 1.0));
    let mut model = [Param::new(random([2], 0, device).cast(DType::BF16))];
    let (start, gradients) = (snapshot(&model), model[0].tensor().sum_all().backward().unwrap());
    assert_panics("needs f32 weights, and `0`", || Sgd::new(0.1).step(&mut model, gradients));
    assert_eq!(snapshot(&model), start);
}
