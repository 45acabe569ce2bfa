//! Random arrays.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{Random, RandomIntegers, random_bits},
};

use crate::{
    check::{dense, exactly, exactly_mut},
    number::with_number,
    parallel::{TRANSCENDENTAL, edit_rows},
};

pub fn random(&Random { seed, distribution }: &Random, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([], [y]) = (exactly(inputs), exactly_mut(outputs));
    dense(y);
    with_number!(y.dtype, T => edit_rows(y.slice::<T>(), 1, TRANSCENDENTAL, |index, y| {
        y[0] = distribution.sample(random_bits(seed, index as u64));
    }));
}

pub fn integers(&RandomIntegers { seed, low, span }: &RandomIntegers, _: &[HostInput], outputs: &mut [HostOutput]) {
    let [y] = exactly_mut(outputs);
    dense(y);
    for (y, index) in y.slice::<i32>().iter_mut().zip(0..) {
        *y = low.wrapping_add_unsigned(((u128::from(random_bits(seed, index)) * u128::from(span)) >> 64) as u32);
    }
}
