//! The convolutions of the pyramid and the heads.

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor};
use ebbtide_nn::{BatchNorm2d, Conv2d, Init, Module};

use crate::{
    init::WeightInit,
    ops::weights::{EPS, Weight, weight_and_bias},
};

/// What follows a convolution.
#[derive(Clone, Copy)]
pub(crate) enum Shift {
    Bias,
    /// A batch norm that never changes, and so folds into the weight.
    FrozenNorm,
}

/// A convolution that keeps the size of its input, under the names of torchvision's `Conv2dNormActivation`.
#[derive(Module)]
pub(crate) struct ConvUnit(Conv2d, Option<BatchNorm2d>);

impl ConvUnit {
    pub fn new([inputs, outputs, size]: [usize; 3], start: WeightInit, shift: Shift, init: &mut Init) -> Self {
        let conv = start.conv(inputs, outputs, size, init);
        match shift {
            Shift::Bias => Self(conv, None),
            Shift::FrozenNorm => Self(conv.without_bias(), Some(BatchNorm2d::new(outputs, init).eps(EPS).frozen())),
        }
    }

    /// Either way they come out as two tensors: a weight and a bias.
    pub fn weights(&self) -> Vec<Weight> {
        match self {
            Self(conv, Some(norm)) => vec![Weight::folded(conv, norm)],
            Self(conv, None) => weight_and_bias(&conv.weight, &conv.bias).map(Weight::from).into(),
        }
    }
}

/// Runs convolutions that keep the size, each with a ReLU. `weights` has the weight and the bias of each in turn.
pub(crate) fn convolve_all(x: Tensor, weights: &[Tensor]) -> Tensor {
    weights.as_chunks().0.iter().cloned().fold(x, |x, [weight, bias]| {
        let options = ConvOptions::new().padding(weight.shape()[2] / 2);
        x.conv2d_fused(weight, options, ConvEpilogue { bias: Some(bias), relu: true, ..Default::default() })
    })
}
