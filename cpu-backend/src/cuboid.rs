//! Walking a block of a map's positions, which has a range along each side.

use std::ops::Range;

use crate::number::add_to;

pub type Cuboid = [Range<usize>; 3];

/// Something for each of a map's sides. Unlike `array::map` it always unrolls, which the loops over pixels rely on.
#[inline(always)]
pub fn each_side<T>(of: impl Fn(usize) -> T) -> [T; 3] {
    [of(0), of(1), of(2)]
}

/// In row-major order.
#[inline(always)]
pub fn for_each_in([slices, rows, columns]: Cuboid, mut visit: impl FnMut([usize; 3])) {
    for slice in slices {
        for row in rows.clone() {
            for column in columns.clone() {
                visit([slice, row, column]);
            }
        }
    }
}

/// Adds up what `add` adds at each position. Each row and each slice is summed apart, in `scratch`, since one long sum
/// would round away its later terms.
#[inline(always)]
pub fn add_cuboid(
    totals: &mut [f32],
    [of_slice, of_row]: [&mut [f32]; 2],
    [slices, rows, columns]: Cuboid,
    add: impl Fn(&mut [f32], [usize; 3]),
) {
    let is_flat = slices.len() == 1;
    for slice in slices {
        if !is_flat {
            of_slice.fill(0.0);
        }
        for row in rows.clone() {
            of_row.fill(0.0);
            for column in columns.clone() {
                add(of_row, [slice, row, column]);
            }
            add_to(if is_flat { totals } else { of_slice }, of_row);
        }
        if !is_flat {
            add_to(totals, of_slice);
        }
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
