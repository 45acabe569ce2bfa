//! Packing signs into bits, and applying them to a gradient.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{ApplySigns, PackSigns},
};

use crate::{
    check::{dense, exactly, exactly_mut, row_major},
    number::{Number, with_float},
    parallel::{TASK, for_each},
};

pub fn pack<T: Number>(_: &PackSigns, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [signs]) = (exactly(inputs), exactly_mut(outputs));
    assert_eq!(row_major(signs), [dense(x).div_ceil(8)]);
    let tasks = x.slice::<T>().chunks(TASK).zip(signs.slice::<u8>().chunks_mut(TASK / 8));
    for_each(tasks, x.count(), |(x, signs)| {
        for (x, byte) in x.chunks(8).zip(signs) {
            *byte = x.iter().rev().fold(0, |byte, x| byte << 1 | u8::from(x.widen() > 0.0));
        }
    });
}

pub fn apply(kernel: &ApplySigns, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ((dy, signs), [dx]) = (inputs.split_at(usize::from(!kernel.in_place)), exactly_mut(outputs));
    let [signs] = exactly(signs);
    assert_eq!(row_major(signs), [dense(dx).div_ceil(8)]);
    assert!(dy.iter().all(|dy| dy.layout().matches(&dx.layout())), "a gradient must lie like its signs");
    with_float!(dx.dtype, T => keep_set::<T>(dy.first().map(HostInput::slice), signs.slice(), dx.slice()));
}

fn keep_set<T: Number>(dy: Option<&[T]>, signs: &[u8], dx: &mut [T]) {
    let (count, zero) = (dx.len(), T::narrow(0.0));
    for_each(dx.chunks_mut(TASK).zip(signs.chunks(TASK / 8)).enumerate(), count, |(task, (dx, signs))| {
        if let Some(dy) = dy {
            dx.copy_from_slice(&dy[task * TASK..][..dx.len()]);
        }
        for (dx, byte) in dx.chunks_mut(8).zip(signs) {
            // An index, since a branch on random signs would be mispredicted half of the time.
            dx.iter_mut().enumerate().for_each(|(bit, dx)| *dx = [zero, *dx][usize::from(byte >> bit & 1)]);
        }
    });
}
