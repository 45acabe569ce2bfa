//! Sums, in `f64` and in a fixed order.

use std::ops::Range;

use ebbtide_device::{HostInput, HostOutput, kernels::Sum};

use crate::{
    check::{dense, exactly, exactly_mut, row_major},
    number::{Number, with_float},
    parallel::{TASK, edit_tiles, items_per_task, reduce},
};

/// Totals that are kept at once, few enough for the first-level cache.
const COLUMNS: usize = 1024;

pub fn sum<T: Number>(kernel: &Sum, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    if kernel.squares {
        sum_terms(kernel, x, y, |value: T| f64::from(value.widen()) * f64::from(value.widen()));
    } else {
        sum_terms(kernel, x, y, |value: T| f64::from(value.widen()));
    }
}

fn sum_terms<T: Number>(kernel: &Sum, x: &HostInput, y: &mut HostOutput, term: impl Fn(T) -> f64 + Sync) {
    let [outer, reduced, inner] = row_major(x);
    assert_eq!(dense(y), outer * inner);
    let x = x.slice::<T>();
    let store = |y: &mut f32, total: f64| {
        let before = if kernel.accumulate { f64::from(*y) } else { 0.0 };
        *y = (before + total / kernel.divisor as f64) as f32;
    };

    let sum_tile = |places: Range<usize>, mut y: &mut [f32]| {
        if inner == 1 {
            return places.zip(y).for_each(|(row, y)| store(y, sum_slice(&x[row * reduced..][..reduced], &term)));
        }
        while !y.is_empty() {
            let place = places.end - y.len();
            let (slab, column) = (place / inner, place % inner);
            let width = y.len().min(inner - column).min(COLUMNS);
            let totals = sum_rows(reduced, width, |row, totals| {
                let values = &x[(slab * reduced + row) * inner + column..];
                totals.iter_mut().zip(values).for_each(|(total, &value)| *total += term(value));
            });
            y.iter_mut().zip(totals).for_each(|(y, total)| store(y, total));
            y = &mut y[width..];
        }
    };
    let tile = items_per_task(reduced).next_multiple_of(inner.min(COLUMNS));
    with_float!(y.dtype, U => edit_tiles(y.slice::<U>(), 1, tile, reduced, sum_tile));
}

/// The sum of `term` over `values`.
pub fn sum_slice<T: Number>(values: &[T], term: &(impl Fn(T) -> f64 + Sync)) -> f64 {
    let leaf = |range: Range<usize>| {
        // Separate totals let the additions vectorise.
        let mut lanes = [0.0; 8];
        let (groups, rest) = values[range].as_chunks::<8>();
        for group in groups {
            lanes.iter_mut().zip(group).for_each(|(lane, &value)| *lane += term(value));
        }
        lanes.into_iter().chain(rest.iter().map(|&value| term(value))).sum::<f64>()
    };
    reduce(0..values.len(), TASK, 1, &leaf, &|first, second| first + second)
}

/// `width` totals, to which `add` adds the terms of each row.
pub fn sum_rows(rows: usize, width: usize, add: impl Fn(usize, &mut [f64]) + Sync) -> Vec<f64> {
    let leaf = |rows: Range<usize>| {
        let mut totals = vec![0.0; width];
        rows.for_each(|row| add(row, &mut totals));
        totals
    };
    reduce(0..rows, items_per_task(width), width, &leaf, &|mut totals: Vec<f64>, others| {
        totals.iter_mut().zip(others).for_each(|(total, other)| *total += other);
        totals
    })
}
