//! Products of `f32` matrices: `gemm` on one thread for each block of the result.

use std::ops::Range;

use crate::{
    number::add_to,
    parallel::{self, even_size, pieces},
};

/// Multiples of these fill `gemm`'s register tiles.
pub const ROW_UNIT: usize = 6;
const COLUMN_UNIT: usize = 64;
const BLOCK_ROWS: usize = 1024;
const BLOCK_COLUMNS: usize = 256;
/// `gemm` adds the terms of a matrix-vector product one by one, which loses accuracy past about this many.
const VECTOR_DEPTH: usize = 1024;

/// The work of this many multiply-adds.
pub fn product_work(multiply_adds: usize) -> usize {
    multiply_adds / 16
}

/// A view whose every element lies within `values`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn row_major(values: &'a [f32], rows: usize, columns: usize) -> Self {
        assert_eq!(Some(values.len()), rows.checked_mul(columns));
        Self { values, shape: [rows, columns], strides: [columns, 1] }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The elements in row-major order.
    pub fn to_vec(self) -> Vec<f32> {
        // As many rows as share a cache line of a transposed source.
        const BAND: usize = 16;
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        let mut copy = vec![0.0; rows * columns];
        parallel::edit_tiles(&mut copy, columns, BAND, 2 * columns, |rows, band| {
            for part in pieces(0..columns, BAND) {
                for (row, line) in rows.clone().zip(band.chunks_exact_mut(columns)) {
                    let source = self.values[row * row_stride + part.start * column_stride..].iter();
                    line[part.clone()].iter_mut().zip(source.step_by(column_stride)).for_each(|(to, from)| *to = *from);
                }
            }
        });
        copy
    }

    /// A range of one axis, which is not empty.
    fn part(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.shape[axis]);
        self.values = &self.values[range.start * self.strides[axis]..];
        self.shape[axis] = range.len();
        self
    }
}

/// The start of a result whose blocks different threads write.
struct Shared(*mut f32);

// SAFETY: `multiply` gives each block to one task.
unsafe impl Sync for Shared {}

impl Shared {
    fn at(&self, index: usize) -> *mut f32 {
        self.0.wrapping_add(index)
    }
}

/// Writes `a · b` to the row-major `result`, or adds it.
pub fn multiply(result: &mut [f32], a: Matrix, b: Matrix, accumulate: bool) {
    multiply_scaled(result, 1.0, a, b, accumulate);
}

/// The same for `scale * a · b`. The sums take the same order at any scale, so a power of two rounds nothing.
pub fn multiply_scaled(result: &mut [f32], scale: f32, a: Matrix, b: Matrix, accumulate: bool) {
    let ([rows, depth], columns) = (a.shape, b.shape[1]);
    assert!(b.shape[0] == depth && Some(result.len()) == rows.checked_mul(columns));
    let is_long_vector_product = rows.min(columns) == 1 && depth > VECTOR_DEPTH;
    if result.is_empty() || depth == 0 || is_long_vector_product {
        if !accumulate {
            result.fill(0.0);
        }
        if is_long_vector_product {
            let mut partial = vec![0.0; result.len()];
            for terms in pieces(0..depth, VECTOR_DEPTH) {
                multiply_scaled(&mut partial, scale, a.part(1, terms.clone()), b.part(0, terms), false);
                add_to(result, &partial);
            }
        }
        return;
    }

    let (height, width) = (even_size(rows, BLOCK_ROWS, ROW_UNIT), even_size(columns, BLOCK_COLUMNS, COLUMN_UNIT));
    let across = columns.div_ceil(width);
    let work = product_work(result.len().saturating_mul(depth));
    let result = Shared(result.as_mut_ptr());
    parallel::for_each(0..rows.div_ceil(height) * across, work, |block| {
        let (top, left) = (block / across * height, block % across * width);
        let (a, b) = (a.part(0, top..rows.min(top + height)), b.part(1, left..columns.min(left + width)));
        // SAFETY: the block lies within the result, which is borrowed exclusively, and no two blocks overlap.
        unsafe { multiply_block(result.at(top * columns + left), columns, scale, a, b, accumulate) };
    });
}

/// # Safety
/// `a` has as many columns as `b` has rows. `result` starts a block of their product's shape, with rows `stride` apart,
/// that nothing else uses.
unsafe fn multiply_block(result: *mut f32, stride: usize, scale: f32, a: Matrix, b: Matrix, accumulate: bool) {
    let [[a_row, a_column], [b_row, b_column]] = [a, b].map(|matrix| matrix.strides.map(|stride| stride as isize));
    // `gemm` is fast for a column-major result, so it computes the transpose, `bᵀ · aᵀ`. It takes each matrix as a
    // pointer, a column stride and a row stride.
    // SAFETY: a `Matrix` lies within its slice, and the caller answers for the result.
    unsafe {
        gemm_f32::gemm::f32::get_gemm_fn()(
            b.shape[1],
            a.shape[0],
            a.shape[1],
            result,
            stride as isize,
            1,
            accumulate,
            b.values.as_ptr(),
            b_row,
            b_column,
            a.values.as_ptr(),
            a_row,
            a_column,
            1.0,
            scale,
            false,
            false,
            false,
            gemm_common::Parallelism::None,
        );
    }
}
