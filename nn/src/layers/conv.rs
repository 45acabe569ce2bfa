use ebbtide_autograd::{ConvEpilogue, ConvOptions, Pair, Param, Tensor};

use crate::{Epilogue, Init, Module};

/// A convolution. By default it has a bias, a stride of 1 and no padding.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct Conv2d {
    /// `[outputs, inputs, height, width]`, lying channels-last.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    options: ConvOptions,
}

impl Conv2d {
    /// From `inputs` channels to `outputs`, with a window of `size`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, size: impl Into<Pair>, init: &mut Init) -> Self {
        let Pair([height, width]) = size.into();
        let [weight, bias] = init.weight_and_bias(&[outputs, inputs, height, width], outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options: ConvOptions::new() }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// Zeros on each side.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[N, inputs, H, W]` to `[N, outputs, P, Q]`. Saves the input unless the weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_with(x, Epilogue::new())
    }

    /// The convolution and its epilogue, in one kernel call on the map. A ReLU also saves the output.
    ///
    /// A norm that is training needs the whole output for its statistics, so with one the parts run in turn.
    #[track_caller]
    pub fn forward_with(&self, x: Tensor, epilogue: Epilogue<'_>) -> Tensor {
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Param::tensor));
        let (scale, bias) = match epilogue.norm {
            None => (None, bias),
            Some(norm) if norm.uses_batch_statistics() => return epilogue.apply(x.conv2d(weight, bias, self.options)),
            Some(norm) => {
                let [scale, shift] = norm.fold(weight.shape()[0], bias);
                (Some(scale), Some(shift))
            }
        };
        let Epilogue { residual, relu, .. } = epilogue;
        x.conv2d_fused(weight, self.options, ConvEpilogue { scale, bias, residual, relu })
    }
}

/// A transposed convolution. By default it has a bias, a stride of 1 and no padding.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct ConvTranspose2d {
    /// `[inputs, outputs, height, width]`, lying channels-last.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    options: ConvOptions,
}

impl ConvTranspose2d {
    /// From `inputs` channels to `outputs`, with a window of `size`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, size: impl Into<Pair>, init: &mut Init) -> Self {
        let Pair([height, width]) = size.into();
        let [weight, bias] = init.weight_and_bias(&[inputs, outputs, height, width], outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options: ConvOptions::new() }
    }

    /// The distance between windows in the output.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// What is cut from each side of the output.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[N, inputs, H, W]` to `[N, outputs, P, Q]`, where a side becomes `(side - 1) * stride - 2 * padding + size`.
    /// Saves the input unless the weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.conv_transpose2d(self.weight.tensor(), self.bias.as_ref().map(Param::tensor), self.options)
    }
}
