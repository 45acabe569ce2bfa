//! Binary cross entropy with weights.

use ebbtide_device::DType;

use super::Reduction;
use crate::Tensor;

/// The options of [`Tensor::bce_with_logits_with`]. By default nothing is weighted, and the result is the mean.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BceOptions {
    weight: Option<Tensor>,
    pos_weight: Option<Tensor>,
    reduction: Reduction,
}

impl BceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies each loss. It broadcasts to the logits' shape.
    pub fn weight(self, weight: Tensor) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// Multiplies the positive term of each loss. It broadcasts to the logits' shape, so it is `[C]` for `[N, C]`, and
    /// `[C, 1, 1]` for `[N, C, H, W]`.
    pub fn pos_weight(self, pos_weight: Tensor) -> Self {
        Self { pos_weight: Some(pos_weight), ..self }
    }

    /// What becomes of the single losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Tensor {
    /// [`bce_with_logits`](Self::bce_with_logits) with options:
    /// `-weight * (pos_weight * target * ln(sigmoid(x)) + (1 - target) * ln(1 - sigmoid(x)))`. Saves all four.
    #[track_caller]
    pub fn bce_with_logits_with(self, targets: Tensor, options: BceOptions) -> Self {
        let (op, shape, BceOptions { weight, pos_weight, reduction }) = ("bce_with_logits", self.shape(), options);
        self.expect_targets(op, &targets);
        for (name, factor) in [("weight", &weight), ("pos_weight", &pos_weight)] {
            let Some(factor) = factor else { continue };
            let fits = shape.broadcast(&factor.shape()) == Some(shape);
            assert!(fits, "{op}: the {name} {factor:?} does not broadcast to {self:?}");
        }
        let mut losses = match pos_weight {
            Some(pos_weight) => {
                let (x, targets) = (self.cast(DType::F32), targets.cast(DType::F32));
                let [no, yes] = [0.0, 1.0].map(|target| Self::full([], target, DType::F32, x.device()));
                let positive = x.clone().bce_with_logits_each(yes.broadcast_to(shape)) * targets.clone();
                positive * pos_weight.cast(DType::F32)
                    + x.bce_with_logits_each(no.broadcast_to(shape)) * (1.0 - targets)
            }
            None => self.bce_with_logits_each(targets),
        };
        if let Some(weight) = weight {
            losses = losses * weight.cast(DType::F32);
        }
        reduction.apply(losses, shape)
    }
}
