//! Lookups of single elements.

use std::{convert::identity, ops::Range};

use ebbtide_device::{
    Array, DType, HostInput, HostOutput,
    kernels::{Gather, ScatterAdd, at_index_zero},
};

use super::{BLOCK, shares, walk::Walk};
use crate::{
    check::{exactly, exactly_mut},
    number::{Number, with_float, with_number},
    parallel::{self, pieces},
};

/// Where in a table the indices point.
struct Places<'a> {
    indices: &'a [i32],
    through_indices: Walk,
    through_table: Walk,
    size: usize,
    stride: usize,
}

impl<'a> Places<'a> {
    fn new(table: &Array, indices: &HostInput<'a>, axis: usize, order: &[usize]) -> Self {
        Self {
            indices: indices.slice(),
            through_indices: Walk::new(&indices.layout(), order),
            through_table: Walk::new(&at_index_zero(table, indices, axis).layout(), order),
            size: table.shape[axis],
            stride: table.strides[axis],
        }
    }

    /// Calls `visit` with each index that lies within the axis: its number in the block, and its offset in the table.
    fn visit(&self, block: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let (indices, offsets) = (&mut [0; BLOCK][..block.len()], &mut [0; BLOCK][..block.len()]);
        self.through_indices.gather((self.indices, 0), block.start, indices, identity);
        self.through_table.offsets(block.start, offsets);
        for (number, (&index, offset)) in indices.iter().zip(&*offsets).enumerate() {
            if let Some(index) = usize::try_from(index).ok().filter(|&index| index < self.size) {
                visit(number, offset + index * self.stride);
            }
        }
    }
}

pub fn gather(&Gather { axis }: &Gather, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([table, indices], [y]) = (exactly(inputs), exactly_mut(outputs));
    assert_eq!(y.shape, indices.shape);
    let order = y.layout().order();
    let (places, to) = (Places::new(table, indices, axis, &order), Walk::new(&y.layout(), &order));
    with_number!(table.dtype, T => pick::<T>(table.slice(), &places, y, &to));
}

fn pick<T: Number>(table: &[T], places: &Places, y: &mut HostOutput, to: &Walk) {
    const WORK: usize = 4;
    let (array, mut rest) = (**y, y.slice::<T>());
    let tasks = shares(&array, to, WORK).map(|(positions, offsets)| {
        (positions, offsets.start, rest.split_off_mut(..offsets.len()).expect("an output's offsets lie within it"))
    });
    parallel::for_each(tasks, array.count() * WORK, |(positions, base, values)| {
        for block in pieces(positions, BLOCK) {
            let picked = &mut [T::zeroed(); BLOCK][..block.len()];
            places.visit(block.clone(), |number, offset| picked[number] = table[offset]);
            to.scatter((values, base), block.start, picked, identity);
        }
    });
}

pub fn scatter_add(&ScatterAdd { axis }: &ScatterAdd, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([values, indices], [table]) = (exactly(inputs), exactly_mut(outputs));
    assert_eq!(values.shape, indices.shape);
    let order = values.layout().packed().order();
    let (places, from) = (Places::new(table, indices, axis, &order), Walk::new(&values.layout(), &order));
    // One thread adds them all, so that the order is fixed.
    for block in pieces(0..values.count(), BLOCK) {
        if table.dtype == DType::I32 {
            let (terms, table) = (&mut [0; BLOCK][..block.len()], table.slice::<i32>());
            from.gather((values.slice(), 0), block.start, terms, identity);
            places.visit(block, |number, offset| table[offset] = table[offset].wrapping_add(terms[number]));
        } else {
            let terms = &mut [0.0; BLOCK][..block.len()];
            with_float!(values.dtype, S => from.gather((values.slice(), 0), block.start, terms, S::widen));
            with_float!(table.dtype, T => {
                let table = table.slice::<T>();
                places.visit(block, |number, offset| table[offset] = T::narrow(table[offset].widen() + terms[number]));
            });
        }
    }
}
