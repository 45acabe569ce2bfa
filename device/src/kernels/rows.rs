//! Reductions and lookups along one axis. Labels and indices are `i32`.

use super::REDUCTION_WORKSPACE;

/// `x [outer, reduced, inner]` → `scale * Σ x`, or `scale * Σ x²`, in a dense output of `outer * inner` elements that
/// is read as flat. Each of the two is any float. The order of the additions is fixed, on a GPU too.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    pub scale: f32,
    pub squares: bool,
    pub accumulate: bool,
}

/// `x [R, C]` → the softmax of each row.
#[derive(Clone, Copy, Debug)]
pub struct Softmax;

/// `logits [R, C]`, `labels [R]` → `f32` losses `[R]`. A negative label gives 0, and one from `C` up gives NaN.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy;

/// `logits [R, C]`, `labels [R]`, `f32` gradients of the losses `[R]` → `dlogits`, whose rows are 0 or NaN as above.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropyBackward;

/// `table [V, D]` of any dtype, `indices [R]` → those rows `[R, D]`. An index outside `0..V` gives zeros.
#[derive(Clone, Copy, Debug)]
pub struct SelectRows;

/// `rows [R, D]` of floats, `indices [R]` → adds each row into the `f32` output `[V, D]` at its index.
/// An index outside `0..V` adds nothing.
#[derive(Clone, Copy, Debug)]
pub struct AddRows;

super::built_in!(Sum, "a sum", workspace = REDUCTION_WORKSPACE);
super::built_in!(Softmax, "softmax");
super::built_in!(CrossEntropy, "cross entropy");
super::built_in!(CrossEntropyBackward, "cross entropy's gradient");
super::built_in!(SelectRows, "a lookup of rows");
super::built_in!(AddRows, "a lookup's gradient");
