//! Walking a block of a map's positions, which has a range along each side.

use std::ops::Range;

use crate::number::add_to;

pub type Cuboid = [Range<usize>; 3];

/// In row-major order.
#[inline]
pub fn for_each_in([slices, rows, columns]: Cuboid, mut visit: impl FnMut([usize; 3])) {
    for slice in slices {
        for row in rows.clone() {
            columns.clone().for_each(|column| visit([slice, row, column]));
        }
    }
}

/// Adds up what `add` adds at each position. Each row and each slice is summed apart, in `scratch`, since one long sum
/// would round away its later terms.
#[inline]
pub fn add_cuboid(
    totals: &mut [f32],
    [of_slice, of_row]: [&mut [f32]; 2],
    [slices, rows, columns]: Cuboid,
    add: impl Fn(&mut [f32], [usize; 3]),
) {
    let mut add_slice = |totals: &mut [f32], slice: usize| {
        for row in rows.clone() {
            of_row.fill(0.0);
            columns.clone().for_each(|column| add(of_row, [slice, row, column]));
            add_to(totals, of_row);
        }
    };
    if slices.len() == 1 {
        return add_slice(totals, slices.start);
    }
    for slice in slices {
        of_slice.fill(0.0);
        add_slice(of_slice, slice);
        add_to(totals, of_slice);
    }
}

/// The row-major number of a position in a block of this size.
#[inline]
pub fn number_in(size: [usize; 3], [slice, row, column]: [usize; 3]) -> usize {
    (slice * size[1] + row) * size[2] + column
}

/// The inverse of [`number_in`].
pub fn position_in([_, height, width]: [usize; 3], number: usize) -> [usize; 3] {
    [number / width / height, number / width % height, number % width]
}
