//! Random arrays.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{Random, random_bits},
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
