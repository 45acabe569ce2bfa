use ebbtide_device::Shape;

use crate::Tensor;

/// What a loss makes of its single terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// It gives them all.
    None,
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum, over the size of their first axis. Of `kl_div`, this is the mean divergence of a batch.
    BatchMean,
}

impl Reduction {
    /// `losses` has the terms of `shape`, in that shape unless they are summed.
    #[track_caller]
    pub(super) fn apply(self, losses: Tensor, shape: Shape) -> Tensor {
        match self {
            Self::None => losses,
            Self::Mean => losses.mean_all(),
            Self::Sum => losses.sum_all(),
            Self::BatchMean => losses.sum_all() / shape.first().map_or(1.0, |&batch| batch as f32),
        }
    }
}
