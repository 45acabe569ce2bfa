//! Optimiser steps.
//!
//! Each task runs under `Arch::dispatch`, which compiles what is inlined into it for AVX2 and AVX-512 too. Rust fuses no
//! multiplication with an addition, so the bits are the same in each.

use std::ops::Range;

use ebbtide_device::{
    DType, HostInput, HostOutput,
    kernels::{AdamWStep, FindNotFinite, SgdStep, UpdateWeights, WeightStep},
};
use pulp::Arch;

use crate::{
    check::{dense, exactly_mut},
    compact_adamw,
    number::{Number, with_float},
    parallel::{self, TASK},
};

pub fn find_not_finite(_: &FindNotFinite, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [found] = exactly_mut(outputs);
    let last = inputs.iter().rposition(|input| {
        dense(input);
        !with_float!(input.dtype, T => are_finite(input.slice::<T>()))
    });
    match found.dtype {
        DType::F32 => found.slice::<f32>()[0] = last.map_or(0.0, |_| f32::NAN),
        _ => found.slice::<i32>()[0] = last.map_or(0, |last| last as i32 + 1),
    }
}

fn are_finite<T: Number>(values: &[T]) -> bool {
    let piece = |range: Range<usize>| {
        // A fold has no early exit, so it is vectorised.
        Arch::new().dispatch(
            #[inline(always)]
            || values[range].iter().fold(true, |all, x| all & x.widen().is_finite()),
        )
    };
    parallel::reduce(0..values.len(), TASK, 1, &piece, &|first, second| first && second)
}

pub fn update_weights(UpdateWeights(steps): &UpdateWeights, inputs: &[HostInput], mut outputs: &mut [HostOutput]) {
    let (gradients, [not_finite]) = inputs.split_at(steps.len()) else { panic!("each step takes one gradient") };
    assert_eq!(outputs.len(), steps.iter().map(WeightStep::arrays).sum::<usize>());
    if not_finite.to_f32()[0] != 0.0 {
        return;
    }
    for (step, gradient) in steps.iter().zip(gradients) {
        let own = outputs.split_off_mut(..step.arrays()).expect("they were counted");
        match step {
            WeightStep::Sgd(step) => sgd(step, gradient, own),
            &WeightStep::AdamW(step) => update(gradient, own, move |g, state| adamw_element(&step, g, state)),
            WeightStep::CompactAdamW(step) => compact_adamw::step(step, gradient, own),
        }
    }
}

/// Calls `step` with each element of the gradient, and those of the arrays that it updates.
fn update<const N: usize>(
    gradient: &HostInput,
    outputs: &mut [HostOutput],
    step: impl Fn(f32, [f32; N]) -> [f32; N] + Copy + Sync,
) {
    let work = dense(gradient) * (N + 1);
    let mut state = exactly_mut::<_, N>(outputs).each_mut().map(|output| {
        let alike = output.layout().matches(&gradient.layout());
        assert!(alike, "an optimiser's arrays must lie alike, and got {:?} and {:?}", **gradient, **output);
        output.slice::<f32>().chunks_mut(TASK)
    });
    let tasks = gradient.slice::<f32>().chunks(TASK);
    let tasks = tasks.map(|gradient| (gradient, state.each_mut().map(|pieces| pieces.next().unwrap())));
    parallel::for_each(tasks, work, |(gradient, state)| {
        Arch::new().dispatch(
            #[inline(always)]
            || update_piece(gradient, state, step),
        )
    });
}

#[inline(always)]
fn update_piece<const N: usize>(
    gradient: &[f32],
    mut state: [&mut [f32]; N],
    step: impl Fn(f32, [f32; N]) -> [f32; N],
) {
    assert!(state.iter().all(|piece| piece.len() == gradient.len()));
    for (i, &gradient) in gradient.iter().enumerate() {
        let new = step(gradient, std::array::from_fn(|k| state[k][i]));
        state.iter_mut().zip(new).for_each(|(piece, new)| piece[i] = new);
    }
}

fn sgd(&SgdStep { lr, momentum, weight_decay }: &SgdStep, gradient: &HostInput, outputs: &mut [HostOutput]) {
    if momentum == 0.0 {
        let step = move |gradient, [weight]: [f32; 1]| [weight - lr * (gradient + weight_decay * weight)];
        return update(gradient, outputs, step);
    }
    update(gradient, outputs, move |gradient, [weight, velocity]| {
        let velocity = momentum * velocity + (gradient + weight_decay * weight);
        [weight - lr * velocity, velocity]
    });
}

#[inline(always)]
pub fn adamw_element(kernel: &AdamWStep, gradient: f32, [weight, m, v]: [f32; 3]) -> [f32; 3] {
    let AdamWStep { lr, rates, corrections, eps, weight_decay } = *kernel;
    let gradient = gradient.clamp(-AdamWStep::MAX_GRADIENT, AdamWStep::MAX_GRADIENT);
    let m = m + rates[0] * (gradient - m);
    let v = v + rates[1] * (gradient * gradient - v);
    let step = lr * (m / corrections[0]) / ((v / corrections[1]).sqrt() + eps);
    [weight * (1.0 - lr * weight_decay) - step, m, v]
}
