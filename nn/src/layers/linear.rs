use ebbtide_autograd::{Param, Tensor};

use crate::{Epilogue, Init, Module, Visitor, adapter::AdapterSlot};

/// `x · weightᵀ + bias`, and the output of its adapter if [`lora`](crate::lora) gave it one.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// let layer = Linear::new(8, 32, init);
/// assert_eq!(layer.forward(init.normal([4, 10, 8], 1.0)).dims(), [4, 10, 32]);
/// ```
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    pub(super) adapter: AdapterSlot,
}

impl Linear {
    /// From `inputs` features to `outputs`, with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, init: &mut Init) -> Self {
        let [weight, bias] = init.weight_and_bias(&[outputs, inputs], outputs);
        Self { weight: Param::new(weight), bias: Some(Param::new(bias)), adapter: AdapterSlot::default() }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[…, inputs]` to `[…, outputs]`. Saves the input if the weight or an adapter is trained.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_with(x, Epilogue::new())
    }

    /// The product and its epilogue, which takes no norm here. A ReLU alone runs in the product's kernel call.
    #[track_caller]
    pub fn forward_with(&self, x: Tensor, epilogue: Epilogue<'_>) -> Tensor {
        assert!(epilogue.norm.is_none(), "Linear: a BatchNorm2d can follow a convolution only");
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Param::tensor));
        let adapter = self.adapter.lock().clone();
        if let Some(adapter) = adapter {
            epilogue.apply(x.clone().linear(weight, bias) + adapter.forward(x))
        } else if epilogue.relu && epilogue.residual.is_none() {
            x.linear_relu(weight, bias)
        } else {
            epilogue.apply(x.linear(weight, bias))
        }
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.adapter_site(&self.weight, &self.adapter);
        if let Some(adapter) = &*self.adapter.lock() {
            adapter.parameters().for_each(|(name, param)| visitor.child(name, param));
        }
    }

    fn set_training(&mut self, _: bool) {}
}
