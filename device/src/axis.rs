//! How a caller names axes. It is beside [`Shape`] because only this crate may know that no `[i32; N]` converts to one.

use smallvec::SmallVec;

use crate::Shape;

/// One axis of a tensor, as a `usize`, `i32`, `i64` or `isize`. A negative one counts from the end, so -1 is the last.
pub trait Axis: Copy {
    #[doc(hidden)]
    fn signed(self) -> i64;
}

/// Several axes: an array, a slice or a `Vec` of `usize` or `i32`, as in `[0, -1]`. See [`Axis`].
pub trait Axes {
    #[doc(hidden)]
    fn signed(self) -> SmallVec<[i64; Shape::MAX_RANK]>;
}

macro_rules! axis {
    ($($integer:ty),*) => {$(
        impl Axis for $integer {
            fn signed(self) -> i64 {
                // A `usize` that has wrapped around must not pass for a negative axis.
                (self as i128).try_into().unwrap_or(i64::MAX)
            }
        }
    )*};
}
axis!(usize, i32, i64, isize);

impl<T: Into<Shape>> Axes for T {
    #[track_caller]
    fn signed(self) -> SmallVec<[i64; Shape::MAX_RANK]> {
        self.into().iter().map(|axis| axis.signed()).collect()
    }
}

macro_rules! axes {
    ($($list:ty),*) => {$(
        impl Axes for $list {
            fn signed(self) -> SmallVec<[i64; Shape::MAX_RANK]> {
                self.iter().map(|axis| axis.signed()).collect()
            }
        }
    )*};
}
// Without `[i32; 0]`, so that `[]` has one type to infer.
axes!([i32; 1], [i32; 2], [i32; 3], [i32; 4], [i32; 5], [i32; 6], &[i32], Vec<i32>);
