//! A ResNet's convolutions with their norms, which are folded into the weights where they are frozen.

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor};
use ebbtide_device::DType;
use ebbtide_nn::{BatchNorm2d, Conv2d, Epilogue};

use crate::{
    casts::Casts,
    ops::weights::{Weight, Weights},
};

pub(super) type Pair<'a> = (&'a Conv2d, &'a BatchNorm2d);

/// Runs pairs, in the order in which it was given them.
pub(super) enum Pairs {
    Live,
    /// The weight and the shift of each.
    Folded(std::vec::IntoIter<Tensor>),
}

/// The weight and the shift of each pair, whose norms are frozen.
#[track_caller]
pub(super) fn fold(pairs: &[Pair<'_>], dtype: DType, casts: Option<&Casts>) -> Vec<Tensor> {
    let weight = |(conv, BatchNorm2d { weight, bias, running_mean, running_var, .. }): &Pair<'_>| {
        Weight::normed(conv.weight.tensor(), [weight, bias, running_mean, running_var].map(|param| param.tensor()))
    };
    let weights = Weights::new(pairs.iter().map(weight), dtype);
    weights.attach(Casts::of(casts, &pairs[0].0.weight, &weights))
}

impl Pairs {
    #[track_caller]
    pub fn forward(
        &mut self,
        (conv, norm): Pair<'_>,
        stride: usize,
        x: Tensor,
        residual: Option<Tensor>,
        relu: bool,
    ) -> Tensor {
        let Self::Folded(folded) = self else {
            let epilogue = residual.into_iter().fold(Epilogue::new().norm(norm), Epilogue::add);
            return conv.forward_with(x, if relu { epilogue.relu() } else { epilogue });
        };
        let (weight, bias) = (folded.next().expect("each pair was folded"), folded.next());
        let options = ConvOptions::new().stride(stride).padding(weight.shape()[2] / 2);
        x.conv2d_fused(weight, options, ConvEpilogue { scale: None, bias, residual, relu })
    }
}
