//! Sorting, and the reductions that are exact in every dtype.
//!
//! To these, 0 and -0 are equal, and so are all NaNs. Of equal values the first comes first.

use super::REDUCTION_WORKSPACE;

/// `x [outer, reduced, inner]` → a dense output of `outer * inner` elements that is read as flat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduce {
    /// The greatest or the least value, of any dtype. A NaN is both. `reduced` is not 0.
    Extreme { greatest: bool },
    /// That value's `i32` position along `reduced`, which is from 1 to 2³¹.
    Position { greatest: bool },
    /// The sum of integers, as an `i32` that saturates.
    IntegerSum,
    /// The mean of integers, as `f32`.
    IntegerMean,
}

/// `x [rows, columns]` of any dtype → `i32 [rows, kept]`: the columns of each row's first values in order. A NaN is
/// greater than any number. `kept <= columns <= 2³¹`.
#[derive(Clone, Copy, Debug)]
pub struct Sort {
    pub rows: usize,
    pub columns: usize,
    pub kept: usize,
    pub descending: bool,
}

impl Sort {
    /// The most that one block of a GPU sorts. Longer rows are merged from such runs, in the workspace.
    pub const TILE: usize = 2048;

    /// The 8-byte items of a row that each half of the workspace has room for.
    pub fn pitch(&self) -> usize {
        if self.columns > Self::TILE { self.columns.div_ceil(Self::TILE) * self.kept.min(Self::TILE) } else { 0 }
    }
}

impl crate::Kernel for Sort {
    fn name(&self) -> &'static str {
        "a sort"
    }

    fn workspace_bytes(&self) -> usize {
        2 * self.rows * self.pitch() * size_of::<u64>()
    }

    fn operations(&self, _: &[crate::Shape], _: &[crate::Shape]) -> u64 {
        (self.rows * self.columns) as u64 * u64::from(self.columns.max(1).ilog2().pow(2))
    }
}

super::built_in!(Reduce, "a reduction", workspace = REDUCTION_WORKSPACE);
