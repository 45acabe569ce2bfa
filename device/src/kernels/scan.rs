//! Running sums and linear recurrences.

/// `x [outer, steps, inner]`, and decays `a` of its shape and dtype if there are two inputs → a dense output of as many
/// elements that is read as flat. That is any float for floats. Without decays both may be `i32`, which wraps around.
///
/// Along `steps`, from a state of 0: `y[t] = a[t] * y[t - 1] + x[t]`. Backwards it is the transpose of that,
/// `y[t] = a[t + 1] * y[t + 1] + x[t]`, which gives the gradient of `x`. The state keeps at least the digits of `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub backwards: bool,
}

impl Scan {
    /// A GPU cuts few long columns into pieces, at most this many in all, and keeps two words for each.
    pub const MAX_PIECES: usize = 1 << 16;
}

super::built_in!(Scan, "a scan", workspace = 8 * Scan::MAX_PIECES);
