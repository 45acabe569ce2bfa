use ebbtide_autograd::{Param, Tensor, fold_norm, running_moments};

use super::{add_then_relu, sample_norm::checked_eps};
use crate::{Init, Module, Visitor};

/// `(x - mean) / sqrt(variance + eps) * weight + bias` for each channel.
///
/// In training it uses the batch's statistics and moves the running ones towards them, under `no_grad` too. In
/// evaluation, or once [`frozen`](Self::frozen), it uses the running ones.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct BatchNorm2d {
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

impl BatchNorm2d {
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
        Self { eps: checked_eps("BatchNorm2d", eps), ..self }
    }

    /// The share that each batch gets in the running statistics.
    #[track_caller]
    pub fn momentum(self, momentum: f32) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "BatchNorm2d needs a momentum from 0 to 1, got {momentum}");
        Self { momentum, ..self }
    }

    /// Fixes the statistics, the weight and the bias for good, whatever `set_training` and `unfreeze` say.
    /// They are still saved and loaded.
    pub fn frozen(self) -> Self {
        let [weight, bias] = [&self.weight, &self.bias].map(|param| Param::state(param.tensor()));
        Self { weight, bias, frozen: true, ..self }
    }

    /// `[N, channels, H, W]` to the same shape. Saves the input if it is training or its weight is trainable.
    ///
    /// Training panics on one value a channel, which has no variance. An empty batch moves no statistics,
    /// and nor does one whose own are not finite.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_then(x, None, false)
    }

    /// The norm and the rest of an epilogue, which in training share one pass.
    #[track_caller]
    pub(super) fn forward_then(&self, x: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
        assert!(x.shape().len() == 4, "BatchNorm2d needs [N, C, H, W], got {x:?}");
        let [n, channels, height, width] = x.dims();
        let count = n * height * width;
        if !self.uses_batch_statistics() || count == 0 {
            let [scale, shift] = self.fold(channels, None);
            return add_then_relu(x.scale_channels(scale, shift), residual, relu);
        }
        assert!(
            count > 1,
            "BatchNorm2d needs more than one value a channel to train, got {x:?}: \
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

    pub(super) fn uses_batch_statistics(&self) -> bool {
        self.training && !self.frozen
    }

    /// The scale and the shift that adding `offset` and then normalising by the running statistics come to.
    #[track_caller]
    pub(super) fn fold(&self, channels: usize, offset: Option<Tensor>) -> [Tensor; 2] {
        let mean = self.running_mean.tensor();
        assert!(mean.shape() == [channels], "a BatchNorm2d of {} channels got {channels}", mean.count());
        let mean = match offset {
            Some(offset) => mean - offset,
            None => mean,
        };
        fold_norm(self.weight.tensor(), self.bias.tensor(), mean, self.running_var.tensor(), self.eps)
    }
}

impl Module for BatchNorm2d {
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
