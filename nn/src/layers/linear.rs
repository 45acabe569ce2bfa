use ebbtide_autograd::{Param, Tensor};

use crate::{Epilogue, Init, Module};

/// `x · weightᵀ + bias`.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// let layer = Linear::new(8, 32, init);
/// assert_eq!(layer.forward(init.normal([4, 10, 8], 1.0)).dims(), [4, 10, 32]);
/// ```
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
}

impl Linear {
    /// From `inputs` features to `outputs`, with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, init: &mut Init) -> Self {
        let [weight, bias] = init.weight_and_bias(&[outputs, inputs], outputs);
        Self { weight: Param::new(weight), bias: Some(Param::new(bias)) }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[…, inputs]` to `[…, outputs]`. Saves the input unless the weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_with(x, Epilogue::new())
    }

    /// The product and its epilogue, which takes no norm here. A ReLU alone runs in the product's kernel call.
    #[track_caller]
    pub fn forward_with(&self, x: Tensor, epilogue: Epilogue<'_>) -> Tensor {
        assert!(epilogue.norm.is_none(), "Linear: a BatchNorm2d can follow a convolution only");
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Param::tensor));
        if epilogue.relu && epilogue.residual.is_none() {
            x.linear_relu(weight, bias)
        } else {
            epilogue.apply(x.linear(weight, bias))
        }
    }
}
