//! From a map to one of any other size. No side is 0, and the output's shape gives the size.

/// How an output weighs the inputs along one axis. Its weight on a pixel is the product of those along all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Output `i` is the mean of its *bin*: from `floor(i * old / new)` up to `ceil((i + 1) * old / new)`.
    Mean,
    /// Output `i` blends the two inputs around its place on the [`Line`].
    Linear { align_corners: bool },
}

/// Output `i` lies at `(i * step + offset) / scale` among the inputs, or at the nearer end if that is outside them.
/// Integers keep the place exact on long axes. The step and the scale are positive.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub step: i64,
    pub offset: i64,
    pub scale: i64,
}

impl Filter {
    /// From `old` positions to `new`. For a mean, it gives where each bin starts.
    pub fn line(self, old: usize, new: usize) -> Line {
        let (old, new) = (old as i64, new as i64);
        match self {
            Self::Mean => Line { step: old, offset: 0, scale: new },
            Self::Linear { align_corners: false } => Line { step: 2 * old, offset: old - new, scale: 2 * new },
            // With one input, every output lies on it.
            Self::Linear { .. } if old == 1 => Line { step: 1, offset: 0, scale: new },
            Self::Linear { .. } => Line { step: old - 1, offset: 0, scale: (new - 1).max(1) },
        }
    }
}

/// `x` → `y`.
#[derive(Clone, Copy, Debug)]
pub struct Resize(pub Filter);

/// `dy` → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct ResizeBackward(pub Filter);

/// `x` → `y`, the largest value in each bin of [`Filter::Mean`], and, if there is a second output, an `i32` map of the
/// winner's row-major position in its channel of `x`. The first of equals wins, and a NaN wins over
/// numbers.
#[derive(Clone, Copy, Debug)]
pub struct AdaptiveMaxPool;

/// `dy`, the winners → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct AdaptiveMaxPoolBackward;

super::built_in!(Resize, "resizing");
super::built_in!(ResizeBackward, "resizing's gradient");
super::built_in!(AdaptiveMaxPool, "adaptive max pooling");
super::built_in!(AdaptiveMaxPoolBackward, "adaptive max pooling's gradient");
