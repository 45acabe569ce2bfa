//! Reductions and lookups along one axis. Labels and indices are `i32`.

use super::REDUCTION_WORKSPACE;

/// `x [outer, reduced, inner]` → `Σ x / divisor`, or `Σ x² / divisor`, in a dense output of `outer * inner` elements that
/// is read as flat. Each of the two is any float. The order of the additions is fixed, on a GPU too.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    pub divisor: usize,
    pub squares: bool,
    pub accumulate: bool,
}

/// `x [R, C]` → the softmax of each row.
#[derive(Clone, Copy, Debug)]
pub struct Softmax;

/// `x [R, C]` → the logarithm of the softmax of each row, in `f32`.
#[derive(Clone, Copy, Debug)]
pub struct LogSoftmax;

/// `logits [R, W]`, `labels [R]` → `f32` losses `[R]`, and `f32` normalisers `[R, 2]`. A negative label gives a loss of
/// 0, and one from `classes` up gives NaN.
///
/// A normaliser is the row's log-sum-exp in two parts, so that large logits cost no digits: its largest logit, and
/// `Σ exp(logit - largest)`. It means nothing where the label is no class.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// The columns from here on are padding.
    pub classes: usize,
}

/// `labels [R]`, normalisers, `f32` gradients of the losses `[R]`, `logits [R, C]` → `dlogits`, whose rows are 0 or NaN
/// as above. If the logits are left out of the inputs, they are what the output holds.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropyBackward;

/// `labels [R]` → updates `logits [R, W]` to `scale` times the gradient of the losses, and gives the `f32` losses `[R]`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropyToGradient {
    /// The columns from here on are padding, and become 0.
    pub classes: usize,
    pub scale: f32,
}

/// `table [V, D]` of any dtype, `indices [R]` → those rows `[R, D]`. An index outside `0..V` gives zeros.
/// The rows of a float table may be any float.
#[derive(Clone, Copy, Debug)]
pub struct SelectRows;

/// `rows [R, D]` of floats, `indices [R]` → adds each row into the `f32` output `[V, D]` at its index.
/// An index outside `0..V` adds nothing.
#[derive(Clone, Copy, Debug)]
pub struct AddRows;

super::built_in!(Sum, "a sum", workspace = REDUCTION_WORKSPACE);
super::built_in!(Softmax, "softmax");
super::built_in!(LogSoftmax, "log_softmax");
super::built_in!(CrossEntropy, "cross entropy");
super::built_in!(CrossEntropyBackward, "cross entropy's gradient");
super::built_in!(CrossEntropyToGradient, "cross entropy and its gradient");
super::built_in!(SelectRows, "a lookup of rows");
super::built_in!(AddRows, "a lookup's gradient");
