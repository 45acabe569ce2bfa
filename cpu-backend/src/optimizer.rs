//! Optimiser steps.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{AdamWStep, FindNotFinite, SgdStep},
};

use crate::{
    check::{dense, exactly, exactly_mut},
    number::{Number, with_float},
    parallel::{self, TASK},
};

pub fn find_not_finite(_: &FindNotFinite, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [found] = exactly_mut(outputs);
    let is_finite = |input: &HostInput| {
        dense(input);
        // A fold has no early exit, so it is vectorised.
        with_float!(input.dtype, T => input.slice::<T>().iter().fold(true, |all, x| all & x.widen().is_finite()))
    };
    found.slice::<i32>()[0] = inputs.iter().rposition(|input| !is_finite(input)).map_or(0, |last| last as i32 + 1);
}

/// Cuts the gradient and the arrays that a step updates into matching pieces.
fn update<const N: usize>(
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
    step: impl Fn(&[f32], [&mut [f32]; N]) + Sync,
) {
    let [gradient, not_finite] = exactly(inputs);
    if not_finite.slice::<i32>()[0] != 0 {
        return;
    }
    let work = dense(gradient) * (N + 1);
    let mut state = exactly_mut::<_, N>(outputs).each_mut().map(|output| {
        let alike = output.layout().matches(&gradient.layout());
        assert!(alike, "an optimiser's arrays must lie alike, and got {:?} and {:?}", **gradient, **output);
        output.slice::<f32>().chunks_mut(TASK)
    });
    let tasks = gradient.slice::<f32>().chunks(TASK);
    let tasks = tasks.map(|gradient| (gradient, state.each_mut().map(|pieces| pieces.next().unwrap())));
    parallel::for_each(tasks, work, |(gradient, state)| step(gradient, state));
}

pub fn sgd(&SgdStep { lr, momentum, weight_decay }: &SgdStep, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    if momentum == 0.0 {
        return update(inputs, &mut outputs[..1], |gradient, [weight]| {
            for (gradient, weight) in gradient.iter().zip(weight) {
                *weight -= lr * (gradient + weight_decay * *weight);
            }
        });
    }
    update(inputs, outputs, |gradient, [weight, velocity]| {
        for ((gradient, weight), velocity) in gradient.iter().zip(weight).zip(velocity) {
            *velocity = momentum * *velocity + (gradient + weight_decay * *weight);
            *weight -= lr * *velocity;
        }
    });
}

pub fn adamw(kernel: &AdamWStep, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    update(inputs, outputs, |gradient, [weight, m, v]| {
        let AdamWStep { lr, rates, corrections, eps, weight_decay } = *kernel;
        for (((gradient, weight), m), v) in gradient.iter().zip(weight).zip(m).zip(v) {
            let gradient = gradient.clamp(-AdamWStep::MAX_GRADIENT, AdamWStep::MAX_GRADIENT);
            *m += rates[0] * (gradient - *m);
            *v += rates[1] * (gradient * gradient - *v);
            let step = lr * (*m / corrections[0]) / ((*v / corrections[1]).sqrt() + eps);
            *weight = *weight * (1.0 - lr * weight_decay) - step;
        }
    });
}
