use ebbtide_autograd::{ConvEpilogue, ConvOptions, Pair, Param, Tensor};

use crate::{Epilogue, Init, Module};

/// A convolution. By default it has a bias, a stride of 1 and no padding.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// let stem = Conv2d::new(3, 16, 3, init).stride(2).padding(1);
/// let depthwise = Conv2d::grouped(16, 16, 3, 16, init).dilation(2).padding(2).without_bias();
/// let images = init.normal([8, 3, 64, 64], 1.0);
/// assert_eq!(depthwise.forward(stem.forward(images).relu()).dims(), [8, 16, 32, 32]);
/// ```
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct Conv2d {
    /// `[outputs, inputs / groups, height, width]`, lying channels-last.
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
        Self::grouped(inputs, outputs, size, 1, init)
    }

    /// With the inputs and the outputs cut into `groups`, each joined only to its own. As many groups as inputs make
    /// it depthwise.
    #[doc(alias = "groups", alias = "depthwise")]
    #[track_caller]
    pub fn grouped(inputs: usize, outputs: usize, size: impl Into<Pair>, groups: usize, init: &mut Init) -> Self {
        let (Pair([height, width]), options) = (size.into(), grouping("Conv2d", inputs, outputs, groups));
        let [weight, bias] = init.weight_and_bias(&[outputs, inputs / groups, height, width], outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// Zeros on each side.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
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
    /// A norm that is training needs the whole output for its statistics, so with one the epilogue is a second call.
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
    /// `[inputs, outputs / groups, height, width]`, lying channels-last.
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
        Self::grouped(inputs, outputs, size, 1, init)
    }

    /// With the inputs and the outputs cut into `groups`, each joined only to its own. As many groups as inputs make
    /// it depthwise.
    #[doc(alias = "groups", alias = "depthwise")]
    #[track_caller]
    pub fn grouped(inputs: usize, outputs: usize, size: impl Into<Pair>, groups: usize, init: &mut Init) -> Self {
        let (Pair([height, width]), options) = (size.into(), grouping("ConvTranspose2d", inputs, outputs, groups));
        let [weight, bias] = init.weight_and_bias(&[inputs, outputs / groups, height, width], outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options }
    }

    /// The distance between windows in the output.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// What is cut from each side of the output.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[N, inputs, H, W]` to `[N, outputs, P, Q]`, where a side becomes
    /// `(side - 1) * stride - 2 * padding + (size - 1) * dilation + 1`. Saves the input unless the weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.conv_transpose2d(self.weight.tensor(), self.bias.as_ref().map(Param::tensor), self.options)
    }
}

#[track_caller]
fn grouping(layer: &str, inputs: usize, outputs: usize, groups: usize) -> ConvOptions {
    let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    assert!(divides, "{layer} cannot cut {inputs} inputs and {outputs} outputs into {groups} groups");
    ConvOptions::new().groups(groups)
}
