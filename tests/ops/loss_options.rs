//! Weighted binary cross entropy, and the Kullback-Leibler divergence.

use ebbtide::{BceOptions, DType, Device, KlDivOptions, Reduction, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, assert_exactly, split},
    input::{activation, weight},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![bce_with_weights, kl_div, a_target_of_zero_adds_nothing]
}

const SHAPES: [&[usize]; 3] = [&[5, 3], &[2, 4, 2, 3], &[0, 3]];
const REDUCTIONS: [Reduction; 4] = [Reduction::None, Reduction::Mean, Reduction::Sum, Reduction::BatchMean];

fn reduce(losses: Array, reduction: Reduction) -> Array {
    match reduction {
        Reduction::None => losses,
        Reduction::Mean => losses.mean(),
        Reduction::Sum => losses.sum_to(&[]),
        _ => losses.sum_to(&[]).map(|sum| sum / losses.shape[0] as f64),
    }
}

/// The mean of nothing has no value to compare.
fn problems() -> impl Iterator<Item = (&'static [usize], Reduction)> {
    let all = SHAPES.into_iter().flat_map(|shape| REDUCTIONS.map(|reduction| (shape, reduction)));
    all.filter(|(shape, reduction)| shape[0] > 0 || [Reduction::None, Reduction::Sum].contains(reduction))
}

fn bce_with_weights(device: &Device) {
    for (shape, reduction) in problems() {
        let op = |x| {
            let [logits, targets, pos_weight, weight] = split(x);
            logits.bce_with_logits_with(
                targets,
                BceOptions::new().pos_weight(pos_weight).weight(weight).reduction(reduction),
            )
        };
        let reference = |x: &[Array]| {
            let losses = Array::from_fn(shape, |index| {
                let ([logit, target, pos_weight, weight], one) = ([0, 1, 2, 3].map(|i| x[i].at(index)), Real::new(1.0));
                (pos_weight * target * logit.sigmoid().ln() + (one - target) * (one - logit.sigmoid()).ln())
                    * weight
                    * -1.0
            });
            reduce(losses, reduction)
        };
        let inputs = [
            activation(shape).shaped_by(|x| x * 4.0),
            weight(shape).shaped_by(f32::abs),
            weight(&[3]).positive(),
            weight(shape),
        ];
        Check::new(format!("bce_with_logits_with {reduction:?}"), inputs).gives(DType::F32).run(device, op, reference);
    }
}

fn kl_div(device: &Device) {
    for ((shape, reduction), is_log) in problems().flat_map(|problem| [(problem, false), (problem, true)]) {
        let options = if is_log { KlDivOptions::new().log_target() } else { KlDivOptions::new() }.reduction(reduction);
        let op = |x| {
            let [log_probs, targets] = split(x);
            log_probs.kl_div(targets, options)
        };
        let term =
            |x: Real, target: Real| if is_log { target.exp() * (target - x) } else { target * (target.ln() - x) };
        let check = Check::new(format!("{options:?}"), [activation(shape), weight(shape).positive()]);
        check.gives(DType::F32).run(device, op, |x| reduce(x[0].zip(&x[1], term), reduction));
    }
}

fn a_target_of_zero_adds_nothing(device: &Device) {
    let pair = |values: [f32; 2]| Tensor::from_slice(&values, [2], device).tracked();
    let options = KlDivOptions::new().reduction(Reduction::Sum);
    for (targets, options) in [(pair([0.0, 1.0]), options), (pair([f32::NEG_INFINITY, 0.0]), options.log_target())] {
        let log_probs = pair([f32::NEG_INFINITY, -2.0]);
        let loss = log_probs.clone().kl_div(targets.clone(), options);
        assert_exactly("the loss", &loss, &[2.0]);
        let gradients = loss.backward().unwrap();
        assert_exactly("its gradient", gradients.of(&log_probs).unwrap(), &[0.0, -1.0]);
        assert_exactly("the targets'", gradients.of(&targets).unwrap(), &[0.0, 3.0]);
    }
}
