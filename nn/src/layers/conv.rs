use ebbtide_autograd::{ConvEpilogue, ConvOptions, Param, Sides, Tensor};

use crate::{Epilogue, Init, Module};

/// A convolution of `[N, C, L]`.
pub type Conv1d = ConvNd<1>;
/// A convolution of `[N, C, H, W]`.
pub type Conv2d = ConvNd<2>;
/// A convolution of `[N, C, D, H, W]`.
pub type Conv3d = ConvNd<3>;

/// A convolution along `N` sides. By default it has a bias, a stride of 1 and no padding.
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
pub struct ConvNd<const N: usize> {
    /// `[outputs, inputs / groups, …]` with the window's sides, lying channels-last.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    options: ConvOptions<N>,
}

impl<const N: usize> ConvNd<N> {
    /// From `inputs` channels to `outputs`, with a window of `size`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, size: impl Into<Sides<N>>, init: &mut Init) -> Self {
        Self::grouped(inputs, outputs, size, 1, init)
    }

    /// With the inputs and the outputs cut into `groups`, each joined only to its own. As many groups as inputs make
    /// it depthwise.
    #[doc(alias = "groups", alias = "depthwise")]
    #[track_caller]
    pub fn grouped(inputs: usize, outputs: usize, size: impl Into<Sides<N>>, groups: usize, init: &mut Init) -> Self {
        let (Sides(size), options) = (size.into(), grouping("Conv", inputs, outputs, groups));
        let [weight, bias] = init.weight_and_bias(&[&[outputs, inputs / groups], &size[..]].concat(), outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// Zeros on each side.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[batch, inputs, …]` to `[batch, outputs, …]`. Saves the input unless the weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_with(x, Epilogue::new())
    }

    /// The convolution and its epilogue, in one kernel call on the map. A ReLU also saves what [`Tensor::relu`] does.
    ///
    /// A norm that is training needs the whole output for its statistics, so with one the epilogue is a second call.
    #[track_caller]
    pub fn forward_with(&self, x: Tensor, epilogue: Epilogue<'_>) -> Tensor {
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Param::tensor));
        let (scale, bias) = match epilogue.norm {
            None => (None, bias),
            Some(norm) if norm.uses_batch_statistics() => {
                let y = x.conv_fused(weight, self.options, ConvEpilogue { bias, ..ConvEpilogue::default() });
                return epilogue.apply(y);
            }
            Some(norm) => {
                let [scale, shift] = norm.fold(weight.shape()[0], bias);
                (Some(scale), Some(shift))
            }
        };
        let Epilogue { residual, relu, .. } = epilogue;
        x.conv_fused(weight, self.options, ConvEpilogue { scale, bias, residual, relu })
    }
}

/// A transposed convolution of `[N, C, L]`.
pub type ConvTranspose1d = ConvTransposeNd<1>;
/// A transposed convolution of `[N, C, H, W]`.
pub type ConvTranspose2d = ConvTransposeNd<2>;
/// A transposed convolution of `[N, C, D, H, W]`.
pub type ConvTranspose3d = ConvTransposeNd<3>;

/// A transposed convolution along `N` sides. By default it has a bias, a stride of 1 and no padding.
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct ConvTransposeNd<const N: usize> {
    /// `[inputs, outputs / groups, …]` with the window's sides, lying channels-last.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    #[module(skip)]
    options: ConvOptions<N>,
}

impl<const N: usize> ConvTransposeNd<N> {
    /// From `inputs` channels to `outputs`, with a window of `size`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, size: impl Into<Sides<N>>, init: &mut Init) -> Self {
        Self::grouped(inputs, outputs, size, 1, init)
    }

    /// With the inputs and the outputs cut into `groups`, each joined only to its own. As many groups as inputs make
    /// it depthwise.
    #[doc(alias = "groups", alias = "depthwise")]
    #[track_caller]
    pub fn grouped(inputs: usize, outputs: usize, size: impl Into<Sides<N>>, groups: usize, init: &mut Init) -> Self {
        let (Sides(size), options) = (size.into(), grouping("ConvTranspose", inputs, outputs, groups));
        let [weight, bias] = init.weight_and_bias(&[&[inputs, outputs / groups], &size[..]].concat(), outputs);
        Self { weight: Param::new(weight.channels_last()), bias: Some(Param::new(bias)), options }
    }

    /// The distance between windows in the output.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// Positions that are added at the end of each side of the output, fewer than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.output_padding(output_padding), ..self }
    }

    /// What is cut from each side of the output.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Sides<N>>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// Drops the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// `[batch, inputs, …]` to `[batch, outputs, …]`, where a side becomes
    /// `(side - 1) * stride - 2 * padding + (size - 1) * dilation + output_padding + 1`. Saves the input unless the
    /// weight is frozen.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        x.conv_transpose(self.weight.tensor(), self.bias.as_ref().map(Param::tensor), self.options)
    }
}

#[track_caller]
fn grouping<const N: usize>(layer: &str, inputs: usize, outputs: usize, groups: usize) -> ConvOptions<N> {
    let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    assert!(divides, "{layer}{N}d cannot cut {inputs} inputs and {outputs} outputs into {groups} groups");
    ConvOptions::new().groups(groups)
}
