use std::fmt::Debug;

use ebbtide_autograd::{Param, Sides, Tensor, fold_norm, running_moments};

use super::{add_then_relu, sample_norm::checked_eps};
use crate::{Init, Module, Visitor};

/// Batch norm of `[N, C]` or `[N, C, L]`.
pub type BatchNorm1d = BatchNormNd<1>;
/// Batch norm of `[N, C, H, W]`.
pub type BatchNorm2d = BatchNormNd<2>;
/// Batch norm of `[N, C, D, H, W]`.
pub type BatchNorm3d = BatchNormNd<3>;

/// `(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of a map of `N` sides.
///
/// In training it uses the batch's statistics and moves the running ones towards them, under `no_grad` too. In
/// evaluation, or once [`frozen`](Self::frozen), it uses the running ones.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct BatchNormNd<const N: usize> {
    /// `[channels]`, 1 at first.
    pub weight: Param,
    /// `[channels]`, 0 at first.
    pub bias: Param,
    /// `[channels]`, 0 at first.
    pub running_mean: Param,
    /// `[channels]`, 1 at first. It follows the unbiased variance.
    pub running_var: Param,
    eps: f32,
    momentum: f32,
    training: bool,
    frozen: bool,
}

impl<const N: usize> BatchNormNd<N> {
    const NAME: &str = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"][N - 1];

    /// A norm in training, with an `eps` of 1e-5 and a momentum of 0.1.
    #[track_caller]
    pub fn new(channels: usize, init: &mut Init) -> Self {
        Self {
            weight: Param::new(init.constant([channels], 1.0)),
            bias: Param::new(init.constant([channels], 0.0)),
            running_mean: Param::state(init.constant([channels], 0.0)),
            running_var: Param::state(init.constant([channels], 1.0)),
            eps: 1e-5,
            momentum: 0.1,
            training: true,
            frozen: false,
        }
    }

    /// What is added to the variance.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: checked_eps(Self::NAME, eps), ..self }
    }

    /// The share that each batch gets in the running statistics.
    #[track_caller]
    pub fn momentum(self, momentum: f32) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "BatchNorm{N}d needs a momentum from 0 to 1, got {momentum}");
        Self { momentum, ..self }
    }

    /// Fixes the statistics, the weight and the bias for good, whatever `set_training` and `unfreeze` say.
    /// They are still saved and loaded.
    pub fn frozen(self) -> Self {
        let [weight, bias] = [&self.weight, &self.bias].map(|param| Param::state(param.tensor()));
        Self { weight, bias, frozen: true, ..self }
    }

    /// `[batch, channels, …]` to the same shape. Saves the input if it is training or its weight is trainable.
    ///
    /// Training panics on one value a channel, which has no variance. An empty batch moves no statistics,
    /// and nor does one whose own are not finite.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_then(x, None, false)
    }
}

/// What an epilogue needs of a batch norm, whatever its number of sides.
pub(super) trait Norm: Debug + Sync {
    /// The norm and the rest of an epilogue, which in training share one pass.
    #[track_caller]
    fn forward_then(&self, x: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor;

    fn uses_batch_statistics(&self) -> bool;

    /// The scale and the shift that adding `offset` and then normalising by the running statistics come to.
    #[track_caller]
    fn fold(&self, channels: usize, offset: Option<Tensor>) -> [Tensor; 2];
}

impl<const N: usize> Norm for BatchNormNd<N> {
    #[track_caller]
    fn forward_then(&self, x: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
        let (shape, matrix) = (x.shape(), if N == 1 { "[N, C] or " } else { "" });
        let fits = shape.len() == N + 2 || (N == 1 && shape.len() == 2);
        assert!(fits, "BatchNorm{N}d needs {matrix}{}, got {x:?}", Sides::<N>::MAP);
        let (channels, count) = (shape[1], shape[0] * shape[2..].iter().product::<usize>());
        if !self.uses_batch_statistics() || count == 0 {
            let [scale, shift] = self.fold(channels, None);
            return add_then_relu(x.scale_channels(scale, shift), residual, relu);
        }
        assert!(
            count > 1,
            "BatchNorm{N}d needs more than one value a channel to train, got {x:?}: \
             use a larger batch, or set_training(false)"
        );
        let [y, mean, variance] =
            x.normalize_batch([self.weight.tensor(), self.bias.tensor()], self.eps, residual, relu);
        let running = [self.running_mean.tensor(), self.running_var.tensor()];
        let [mean, variance] = running_moments(running, [mean, variance], count, self.momentum);
        if ![&y, &mean, &variance].into_iter().any(Tensor::has_failed) {
            self.running_mean.update(|_| mean);
            self.running_var.update(|_| variance);
        }
        y
    }

    fn uses_batch_statistics(&self) -> bool {
        self.training && !self.frozen
    }

    #[track_caller]
    fn fold(&self, channels: usize, offset: Option<Tensor>) -> [Tensor; 2] {
        let mean = self.running_mean.tensor();
        assert!(mean.shape() == [channels], "a BatchNorm{N}d of {} channels got {channels}", mean.count());
        let mean = match offset {
            Some(offset) => mean - offset,
            None => mean,
        };
        fold_norm(self.weight.tensor(), self.bias.tensor(), mean, self.running_var.tensor(), self.eps)
    }
}

impl<const N: usize> Module for BatchNormNd<N> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.child("running_mean", &self.running_mean);
        visitor.child("running_var", &self.running_var);
    }

    fn set_training(&mut self, training: bool) {
        self.training = training;
    }
}
