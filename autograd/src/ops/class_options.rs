//! The options that cross entropy and its fused form share.

use ebbtide_device::{DType, kernels::SelectRows};

use super::Reduction;
use crate::{Call, Tensor, is_grad_enabled};

/// The options of [`Tensor::cross_entropy_with`] and [`Tensor::linear_cross_entropy_with`]. By default all classes weigh
/// the same, nothing is smoothed, only negative labels are ignored, and the result is the mean.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropyOptions {
    pub(super) weight: Option<Tensor>,
    /// Never negative, since those are ignored anyway.
    pub(super) ignored: Option<i32>,
    pub(super) smoothing: f32,
    pub(super) reduction: Reduction,
}

impl CrossEntropyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A float `[C]` that multiplies each class's term. The mean over labels then divides by the sum of their weights.
    /// It gets no gradient.
    pub fn weight(self, weight: Tensor) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// A label that does not count, as negative ones never do.
    pub fn ignore_index(self, label: i32) -> Self {
        Self { ignored: (label >= 0).then_some(label), ..self }
    }

    /// The share of each target, from 0 to 1, that is spread evenly over all classes.
    #[track_caller]
    pub fn label_smoothing(self, smoothing: f32) -> Self {
        assert!((0.0..=1.0).contains(&smoothing), "label_smoothing needs a share from 0 to 1, got {smoothing}");
        Self { smoothing, ..self }
    }

    /// What becomes of the single losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// With the weights as kernels take them.
    #[track_caller]
    pub(super) fn for_classes(self, op: &str, classes: usize) -> Self {
        let Some(weight) = self.weight else { return self };
        let fits = weight.shape() == [classes] && weight.dtype().is_float();
        assert!(fits, "{op} needs one float weight for each of {classes} classes, got {weight:?}");
        assert!(!(weight.is_tracked() && is_grad_enabled()), "{op}: class weights get no gradient, so `detach` them");
        Self { weight: Some(weight.detach().cast(DType::F32).contiguous()), ..self }
    }

    /// The labels as `i32`, with a negative one for each that is ignored.
    #[track_caller]
    pub(super) fn signed(&self, labels: Tensor) -> Tensor {
        let labels = labels.cast(DType::I32);
        match self.ignored {
            Some(ignored) => labels.clone().masked_fill(labels.eq(ignored), -1),
            None => labels,
        }
    }

    /// What the mean over labels `[R]` divides by: the sum of the weights of those that count, or 1 if that is 0.
    #[track_caller]
    pub(super) fn total_weight(&self, labels: Tensor) -> Tensor {
        let each = match &self.weight {
            Some(weight) => {
                let (labels, table) = (self.signed(labels).contiguous(), weight.clone().reshape([weight.count(), 1]));
                let call = Call::new(labels.device(), SelectRows).inputs([&table, &labels]);
                call.output([labels.count(), 1], DType::F32).run()
            }
            None => self.signed(labels).ge(0).cast(DType::F32),
        };
        let total = each.sum_all();
        total.clone().masked_fill(total.eq(0), 1)
    }
}
