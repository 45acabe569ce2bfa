//! Running sums and linear recurrences.

use ebbtide_device::{DType, HostInput, HostOutput, kernels::Scan};

use crate::{
    check::{dense, exactly_mut, row_major},
    number::{Number, with_float},
    parallel::{self, items_per_task},
};

pub fn scan(&Scan { backwards }: &Scan, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (x, decays, [y]) = (&inputs[0], inputs.get(1), exactly_mut(outputs));
    let shape: [usize; 3] = row_major(x);
    assert!(dense(y) == x.count() && decays.is_none_or(|decays| row_major(decays) == shape));
    if x.dtype == DType::I32 {
        let x = x.slice::<i32>();
        return walk(y.slice(), shape, backwards, |sum: &mut i32, at| {
            *sum = sum.wrapping_add(x[at]);
            *sum
        });
    }
    with_float!(x.dtype, S => with_float!(y.dtype, T => {
        on_floats::<S, T>(x.slice(), decays.map(|decays| decays.slice()), y.slice(), shape, backwards);
    }));
}

/// The state is `f64`, since one long sum in `f32` would lose its small terms.
fn on_floats<S: Number, T: Number>(x: &[S], decays: Option<&[S]>, y: &mut [T], shape: [usize; 3], backwards: bool) {
    walk(y, shape, backwards, |carried: &mut f64, at| {
        let (term, decay) = (f64::from(x[at].widen()), decays.map_or(1.0, |decays| f64::from(decays[at].widen())));
        let state = if backwards { *carried + term } else { decay * *carried + term };
        *carried = if backwards { decay * state } else { state };
        T::narrow(state as f32)
    });
}

/// Gives `step` each column's state, and the offsets of its elements in turn.
fn walk<State: Copy + Default, T: Send>(
    y: &mut [T],
    [_, steps, inner]: [usize; 3],
    backwards: bool,
    step: impl Fn(&mut State, usize) -> T + Sync,
) {
    let (slab, work) = ((steps * inner).max(1), y.len());
    let slabs = items_per_task(slab);
    parallel::for_each(y.chunks_mut(slabs * slab).enumerate(), work, |(task, y)| {
        let mut states = vec![State::default(); inner];
        for (index, y) in (task * slabs..).zip(y.chunks_exact_mut(slab)) {
            states.fill(State::default());
            for row in (0..steps).map(|turn| inner * if backwards { steps - 1 - turn } else { turn }) {
                for (at, state) in (row..).zip(&mut states) {
                    y[at] = step(state, index * slab + at);
                }
            }
        }
    });
}
