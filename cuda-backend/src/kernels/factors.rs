//! The factors of a low-rank product, as `factors.cuh` reads them.

use bytemuck::{Pod, Zeroable};
use ebbtide_device::{
    Array, DType,
    kernels::{MAX_UNROUNDED, MatMul, MatMulInputs, has_low_rank},
};

use super::check;

/// The kernels take the rank in slices of so many.
pub(super) const SLICE: usize = 16;
/// They count rows and columns in an `int`, and look a little past the last.
const MAX_SIDE: usize = 1 << 30;

/// The kernels' `Matrix`. All zeros is one without rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Matrix {
    pub address: u64,
    rows: i32,
    pub width: i32,
}

/// The kernels' `Small`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Small {
    values: [u64; 2],
    depth: i32,
    pub width: i32,
    steps: [i32; 2],
}

/// What a product adds to, if anything: an input that lies like the output, or the output's own contents.
#[track_caller]
pub(super) fn addend<'a>(kernel: &MatMul, inputs: &MatMulInputs<'a, Array>, output: &'a Array) -> Option<&'a Array> {
    let addend = inputs.addend.or(kernel.accumulate.then_some(output))?;
    check::laid_out_like(addend, output.dtype, output);
    Some(addend)
}

impl Matrix {
    /// `None` unless it is one row-major matrix of this 16-bit dtype, whose rows are whole and aligned packs.
    pub fn of(array: &Array, dtype: DType) -> Option<Self> {
        let [batch, rows, width] = array.dims();
        let is_packed = array.is_contiguous() && width.is_multiple_of(8) && array.address.is_multiple_of(16);
        let has_sides = [rows, width].iter().all(|side| (1..=MAX_SIDE).contains(side));
        let suits = batch == 1 && array.dtype == dtype && dtype.size() == 2 && is_packed && has_sides;
        suits.then_some(Self { address: array.address, rows: rows as i32, width: width as i32 })
    }

    /// The same for the array's transpose.
    pub fn of_transpose(array: &Array, dtype: DType) -> Option<Self> {
        let mut transpose = *array;
        transpose.shape.swap(1, 2);
        transpose.strides.swap(1, 2);
        Self::of(&transpose, dtype)
    }

    pub fn shape(self) -> [usize; 2] {
        [self.rows as usize, self.width as usize]
    }
}

impl Small {
    /// `None` unless it has a low rank, and suits a left factor of this dtype.
    pub fn of(array: &Array, dtype: DType) -> Option<Self> {
        let [batch, depth, width] = array.dims();
        let is_small = batch == 1 && has_low_rank(depth, width) && array.layout().span() <= MAX_UNROUNDED;
        (is_small && depth.is_multiple_of(2) && [dtype, DType::F32].contains(&array.dtype)).then(|| Self {
            values: [array.address, array.dtype.code()],
            depth: depth as i32,
            width: width as i32,
            steps: [1, 2].map(|axis| array.strides[axis] as i32),
        })
    }
}
