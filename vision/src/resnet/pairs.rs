//! A ResNet's convolutions with their norms, which are folded into the weights where they are frozen.

use std::collections::VecDeque;

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor};
use ebbtide_device::DType;
use ebbtide_nn::{BatchNorm2d, Conv2d, Epilogue};

use crate::{
    casts::Casts,
    ops::weights::{Weight, Weights},
};

/// One launch folds weights up to this size. Backward holds all their gradients at once.
const FOLDED_TOGETHER_BYTES: usize = 9 << 20;

pub(super) type Pair<'a> = (&'a Conv2d, &'a BatchNorm2d);

/// Runs pairs in turn.
pub(super) struct Pairs<'a> {
    rest: VecDeque<Pair<'a>>,
    are_frozen: bool,
    casts: Option<&'a Casts>,
    /// The weight and the shift of each of the next pairs.
    folded: VecDeque<Tensor>,
}

/// The weight and the shift of each pair, whose norms are frozen.
#[track_caller]
pub(super) fn fold(pairs: &[Pair<'_>], dtype: DType, casts: Option<&Casts>) -> Vec<Tensor> {
    let weights = Weights::new(pairs.iter().map(|(conv, norm)| Weight::folded(conv, norm)), dtype);
    weights.attach(Casts::of(casts, &pairs[0].0.weight, &weights))
}

impl<'a> Pairs<'a> {
    pub fn new(pairs: impl IntoIterator<Item = Pair<'a>>, are_frozen: bool, casts: Option<&'a Casts>) -> Self {
        Self { rest: pairs.into_iter().collect(), are_frozen, casts, folded: VecDeque::new() }
    }

    /// Runs the next pair.
    #[track_caller]
    pub fn forward(&mut self, stride: usize, x: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
        if self.are_frozen && self.folded.is_empty() {
            self.fold_next(x.dtype());
        }
        let (conv, norm) = self.rest.pop_front().expect("each pair was listed");
        let Some(weight) = self.folded.pop_front() else {
            let epilogue = residual.into_iter().fold(Epilogue::new().norm(norm), Epilogue::add);
            return conv.forward_with(x, if relu { epilogue.relu() } else { epilogue });
        };
        let options = ConvOptions::new().stride(stride).padding(weight.shape()[2] / 2);
        x.conv2d_fused(weight, options, ConvEpilogue { scale: None, bias: self.folded.pop_front(), residual, relu })
    }

    #[track_caller]
    fn fold_next(&mut self, dtype: DType) {
        let mut bytes = 0;
        let fits = |(conv, _): &&Pair<'_>| {
            bytes += conv.weight.tensor().count() * dtype.size();
            bytes <= FOLDED_TOGETHER_BYTES
        };
        let count = self.rest.iter().take_while(fits).count().max(1);
        self.folded = fold(&self.rest.make_contiguous()[..count], dtype, self.casts).into();
    }
}
