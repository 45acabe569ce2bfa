//! Sorting, and the reductions that are exact in every dtype.

use std::ops::Range;

use ebbtide_device::{
    DType, HostInput, HostOutput,
    kernels::{Reduce, Sort},
};

use crate::{
    check::{dense, exactly, exactly_mut, row_major},
    number::{Number, with_number},
    parallel::{self, items_per_task},
};

/// The results that one task finds at once, few enough for the first-level cache.
const COLUMNS: usize = 1024;

/// A number that rises with the value if `rising`, and otherwise falls. `None` for a NaN.
fn key<T: Number>(value: T, rising: bool) -> Option<u32> {
    const SIGN: u32 = 1 << 31;
    let key = if T::DTYPE == DType::I32 {
        bytemuck::cast::<T, u32>(value) ^ SIGN
    } else {
        // Adding 0 turns -0 into 0.
        let bits = Some(value.widen() + 0.0).filter(|value| !value.is_nan())?.to_bits();
        if bits & SIGN == 0 { bits | SIGN } else { !bits }
    };
    Some(if rising { key } else { !key })
}

pub fn reduce(&kernel: &Reduce, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    let [outer, reduced, inner] = row_major(x);
    assert_eq!(dense(y), outer * inner);
    match kernel {
        Reduce::Extreme { greatest } => with_number!(x.dtype, T => {
            extremes::<T, T>(x, y.slice(), greatest, |_, value| value);
        }),
        Reduce::Position { greatest } => with_number!(x.dtype, T => {
            extremes::<T, i32>(x, y.slice(), greatest, |row, _| row as i32);
        }),
        Reduce::IntegerSum => sums(x, y.slice(), |sum| sum.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
        Reduce::IntegerMean => sums(x, y.slice(), |sum| (sum as f64 / reduced as f64) as f32),
    }
}

fn extremes<T: Number, U: Send>(x: &HostInput, y: &mut [U], greatest: bool, finish: impl Fn(usize, T) -> U + Sync) {
    let keep_better = |best: &mut (u32, usize, T), row, value| {
        let key = key(value, greatest).unwrap_or(u32::MAX);
        if row == 0 || key > best.0 {
            *best = (key, row, value);
        }
    };
    fold(x, y, (0, 0, T::zeroed()), keep_better, |(_, row, value)| finish(row, value));
}

fn sums<U: Send>(x: &HostInput, y: &mut [U], finish: impl Fn(i64) -> U + Sync) {
    match x.dtype {
        DType::U8 => fold(x, y, 0, |sum, _, value: u8| *sum += i64::from(value), finish),
        _ => fold(x, y, 0, |sum, _, value: i32| *sum += i64::from(value), finish),
    }
}

/// Gives `step` each value of a column in turn, with its row.
fn fold<T: Number, S: Copy + Sync, U: Send>(
    x: &HostInput,
    y: &mut [U],
    start: S,
    step: impl Fn(&mut S, usize, T) + Sync,
    finish: impl Fn(S) -> U + Sync,
) {
    let ([_, reduced, inner], x) = (x.dims(), x.slice::<T>());
    let tile = items_per_task(reduced).max(inner).min(COLUMNS);
    parallel::for_each(y.chunks_mut(tile).enumerate(), x.len(), |(task, y)| {
        let mut states = vec![start; y.len()];
        let (mut rest, mut place) = (&mut states[..], task * tile);
        while !rest.is_empty() {
            let (slab, column) = (place / inner, place % inner);
            let states = rest.split_off_mut(..rest.len().min(inner - column)).expect("it is no longer than the rest");
            for row in 0..reduced {
                let values = &x[(slab * reduced + row) * inner + column..];
                states.iter_mut().zip(values).for_each(|(state, &value)| step(state, row, value));
            }
            place += states.len();
        }
        y.iter_mut().zip(states).for_each(|(y, state)| *y = finish(state));
    });
}

pub fn sort(&Sort { rows, columns, kept, descending }: &Sort, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [y]) = (exactly(inputs), exactly_mut(outputs));
    assert_eq!((row_major(x), row_major(y)), ([rows, columns], [rows, kept]));
    let row_work = columns * (1 + columns.ilog2() as usize);
    let height = items_per_task(row_work);
    parallel::for_each(y.slice::<i32>().chunks_mut(height * kept).enumerate(), rows * row_work, |(task, y)| {
        let mut items = Vec::with_capacity(columns);
        for (row, y) in (task * height..).zip(y.chunks_exact_mut(kept)) {
            let row = row * columns..(row + 1) * columns;
            with_number!(x.dtype, T => fill_items::<T>(&mut items, x, row, descending));
            if kept < columns {
                items.select_nth_unstable(kept);
            }
            items[..kept].sort_unstable();
            y.iter_mut().zip(&items).for_each(|(y, &item)| *y = item as i32);
        }
    });
}

/// Each key above its column. No two are equal, so any sort of them is stable.
fn fill_items<T: Number>(items: &mut Vec<u64>, x: &HostInput, row: Range<usize>, descending: bool) {
    let nan = if descending { 0 } else { u32::MAX };
    let item = |(&value, column): (&T, u64)| u64::from(key(value, !descending).unwrap_or(nan)) << 32 | column;
    items.clear();
    items.extend(x.slice::<T>()[row].iter().zip(0..).map(item));
}
