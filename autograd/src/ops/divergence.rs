//! The Kullback-Leibler divergence.

use ebbtide_device::DType;

use super::Reduction;
use crate::Tensor;

/// The options of [`Tensor::kl_div`]. By default the targets are probabilities, and the result is the mean of all
/// elements, as in PyTorch. The divergence itself is [`Reduction::BatchMean`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct KlDivOptions {
    log_target: bool,
    reduction: Reduction,
}

impl KlDivOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The targets are log-probabilities too.
    pub fn log_target(self) -> Self {
        Self { log_target: true, ..self }
    }

    /// What becomes of the elements' terms.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Tensor {
    /// `target * (ln(target) - self)`, for log-probabilities and targets of one shape and of any float dtypes. A target of 0
    /// gives 0 and no gradient, even against `-∞`. Saves the targets, and these values too if the targets' gradient is wanted.
    #[track_caller]
    pub fn kl_div(self, targets: Tensor, options: KlDivOptions) -> Self {
        self.expect_targets("kl_div", &targets);
        targets.expect_float("kl_div");
        let (shape, targets) = (self.shape(), targets.cast(DType::F32));
        let probabilities = if options.log_target { targets.clone().exp() } else { targets.clone() };
        let is_zero = probabilities.clone().eq(0);
        let logarithms = if options.log_target { targets } else { targets.masked_fill(is_zero.clone(), 1).log() };
        let losses = probabilities * (logarithms - self.cast(DType::F32)).masked_fill(is_zero, 0);
        options.reduction.apply(losses, shape)
    }
}
