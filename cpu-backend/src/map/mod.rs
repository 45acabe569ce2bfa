//! Elementwise ops, a block at a time: gather the operands as `f32`, compute, scatter. Dense `f32` arrays skip the
//! copies. So each op has one loop, whatever the strides and dtypes.

mod gather;
mod ops;
mod walk;

use std::{convert::identity, ops::Range};

use ebbtide_device::{
    DType, HostInput, HostOutput,
    kernels::{Map, MapOp},
};
pub use gather::{gather, scatter_add};
use walk::Walk;

use crate::{
    check::exactly_mut,
    number::{Number, with_number},
    parallel::{self, items_per_task, pieces},
};

/// Four blocks fit the first-level cache, and clearing them costs a tiny op little.
const BLOCK: usize = 512;

/// A task's share of the output.
struct Part<'a, T> {
    positions: Range<usize>,
    values: &'a mut [T],
    /// The offset of `values` in the whole output.
    base: usize,
}

pub fn map(kernel: &Map, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (&Map { op, in_place }, [y]) = (kernel, exactly_mut(outputs));
    assert_eq!(inputs.len() + usize::from(in_place.is_some()), op.arity(), "the operands of {op:?}");
    assert!(in_place.is_none_or(|operand| operand < op.arity()), "{op:?} has no operand {in_place:?}");
    inputs.iter().for_each(|input| assert_eq!(input.shape, y.shape, "an operand of {op:?} and its output"));

    let order = y.layout().order();
    let is_exact = op.is_exact_on(inputs.iter().map(|input| input.dtype).chain([y.dtype]));
    match (op, inputs) {
        (MapOp::Fill(value), _) if y.dtype == DType::I32 => fill(value as i32, y, &order),
        (MapOp::Fill(value), _) if y.dtype == DType::U8 => fill(value as u8, y, &order),
        (MapOp::Copy, []) => {}
        (MapOp::Copy, [a]) if a.dtype == y.dtype => with_number!(y.dtype, T => copy::<T>(a, y, &order)),
        _ if is_exact && y.dtype == DType::I32 => compute_exactly(kernel, inputs, y, &order, identity),
        _ if is_exact => compute_exactly(kernel, inputs, y, &order, |value| value as u8),
        _ => with_number!(y.dtype, T => compute::<T>(kernel, inputs, y, &order)),
    }
}

/// Offsets in the output rise with the position, so consecutive positions give each task a slice of its own.
fn for_each_part<T: Number>(y: &mut HostOutput, walk: &Walk, element_work: usize, run: impl Fn(Part<T>) + Sync) {
    let count = y.count();
    let (mut rest, mut rest_base) = (y.slice::<T>(), 0);
    let parts = pieces(0..count, items_per_task(element_work)).map(|positions| {
        let base = rest_base;
        rest_base = if positions.end < count { walk.offset(positions.end) } else { base + rest.len() };
        let values = rest.split_off_mut(..rest_base - base).expect("an output's offsets lie within it");
        Part { positions, values, base }
    });
    parallel::for_each(parts, count * element_work, run);
}

fn fill<T: Number>(value: T, y: &mut HostOutput, order: &[usize]) {
    let walk = Walk::new(y, order);
    for_each_part(y, &walk, 1, |Part { positions, values, base }| {
        walk.scatter((values, base), positions.start, &vec![(); positions.len()], |()| value);
    });
}

/// Keeps every bit, which a trip through `f32` would not.
fn copy<T: Number>(a: &HostInput, y: &mut HostOutput, order: &[usize]) {
    let (from, to, a) = (Walk::new(a, order), Walk::new(y, order), a.slice::<T>());
    for_each_part(y, &to, 1, |Part { positions, values, base }| {
        if to.is_flat() {
            return from.gather((a, 0), positions.start, values, identity);
        }
        let mut block = [T::zeroed(); BLOCK];
        for positions in pieces(positions, BLOCK) {
            let block = &mut block[..positions.len()];
            from.gather((a, 0), positions.start, block, identity);
            to.scatter((values, base), positions.start, block, identity);
        }
    });
}

fn compute<T: Number>(&Map { op, in_place }: &Map, inputs: &[HostInput], y: &mut HostOutput, order: &[usize]) {
    let to = Walk::new(y, order);
    let mut inputs = inputs.iter().map(|input| (input, Walk::new(input, order)));
    let sources = [0, 1, 2].map(|operand| if in_place == Some(operand) { None } else { inputs.next() });

    for_each_part::<T>(y, &to, ops::work(op), |Part { positions, values, base }| {
        let (mut blocks, mut result) = ([[0.0; BLOCK]; 3], [0.0; BLOCK]);
        for positions in pieces(positions, BLOCK) {
            let (start, len) = (positions.start, positions.len());
            let mut operands: [&[f32]; 3] = [&[]; 3];
            for ((operand, source), block) in operands.iter_mut().zip(&sources).zip(&mut blocks).take(op.arity()) {
                let block = &mut block[..len];
                *operand = match source {
                    Some((input, from)) if input.dtype == DType::F32 && from.is_flat() => {
                        &input.slice()[positions.clone()]
                    }
                    Some((input, from)) => {
                        with_number!(input.dtype, S => from.gather((input.slice(), 0), start, block, S::widen));
                        block
                    }
                    None => {
                        to.gather((values, base), start, block, T::widen);
                        block
                    }
                };
            }
            if T::DTYPE == DType::F32 && to.is_flat() {
                ops::apply(op, operands, bytemuck::cast_slice_mut(&mut values[start - base..][..len]));
            } else {
                ops::apply(op, operands, &mut result[..len]);
                to.scatter((values, base), start, &result[..len], T::narrow);
            }
        }
    });
}

/// Like [`compute`], in `i32`.
fn compute_exactly<T: Number + Into<i32>>(
    &Map { op, in_place }: &Map,
    inputs: &[HostInput],
    y: &mut HostOutput,
    order: &[usize],
    wrap: impl Fn(i32) -> T + Sync,
) {
    let to = Walk::new(y, order);
    let mut inputs = inputs.iter().map(|input| (input, Walk::new(input, order)));
    let sources = [0, 1, 2].map(|operand| if in_place == Some(operand) { None } else { inputs.next() });

    for_each_part::<T>(y, &to, 1, |Part { positions, values, base }| {
        let (mut blocks, mut result) = ([[0; BLOCK]; 3], [0; BLOCK]);
        for positions in pieces(positions, BLOCK) {
            let (start, len) = (positions.start, positions.len());
            for (source, block) in sources.iter().zip(&mut blocks).take(op.arity()) {
                let block = &mut block[..len];
                match source {
                    Some((input, from)) if input.dtype == DType::I32 => {
                        from.gather((input.slice(), 0), start, block, identity);
                    }
                    Some((input, from)) => from.gather((input.slice::<u8>(), 0), start, block, i32::from),
                    None => to.gather((values, base), start, block, T::into),
                }
            }
            ops::apply_exactly(op, blocks.each_ref().map(|block| &block[..len]), &mut result[..len]);
            to.scatter((values, base), start, &result[..len], &wrap);
        }
    });
}
