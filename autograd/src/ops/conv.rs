use ebbtide_device::{
    Layout,
    kernels::{ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad, UpsampleNearestBackward},
};

use super::{Pair, as_caller, pair::window_count, space_to_depth::Windows};
use crate::{Call, Saved, TapeEntry, Tensor, checkpoint};

/// How a convolution steps over its input. By default the stride, the dilation and the groups are 1, and there is no
/// padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl ConvOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// Zeros on each side.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { padding: padding.into().0, ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Cuts the input's and the output's channels into so many groups, and joins each only to its own. With a group for
    /// each input channel, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The positions that a window spans, or 0 if it is empty or has no dilation.
    fn reach(self, window: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| match (window[axis], self.dilation[axis]) {
            (0, _) | (_, 0) => 0,
            (taps, dilation) => (taps - 1).saturating_mul(dilation).saturating_add(1),
        })
    }

    fn divides(self, channels: usize) -> bool {
        self.groups > 0 && channels.is_multiple_of(self.groups)
    }

    fn settings_for(self, x: &Tensor) -> ConvSettings {
        let Self { stride, padding, dilation, groups } = self;
        ConvSettings { stride, padding, dilation, groups, tf32: x.device().tf32() }
    }
}

/// `relu?(conv * scale + bias + residual)`, with one scale and bias an output channel. Without groups, the residual may
/// have half the output's height and width, and is then upsampled.
#[derive(Default)]
#[allow(missing_docs, reason = "hidden from the manual")]
pub struct ConvEpilogue {
    pub scale: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub relu: bool,
}

#[track_caller]
fn forward(kernel: ConvForward, operands: &[Option<&Tensor>], shape: [usize; 4]) -> Tensor {
    let x = operands[0].expect("a convolution has an input");
    Call::new(x.device(), kernel)
        .inputs(operands.iter().copied().flatten())
        .output_channels_last(shape, x.dtype())
        .run()
}

#[track_caller]
fn data_grad(
    settings: ConvSettings,
    [dy, weight]: [Tensor; 2],
    gate: Option<Tensor>,
    shape: [usize; 4],
    partial: Option<Tensor>,
) -> Tensor {
    let kernel = ConvDataGrad { settings, accumulate: partial.is_some(), gated: gate.is_some() };
    let call = Call::new(dy.device(), kernel).inputs([&dy, &weight]).inputs(&gate);
    call.update_or_output(partial, Layout::channels_last(shape.into()), dy.dtype()).run()
}

fn weight_grad(settings: ConvSettings, dy: &Tensor, x: &Tensor, shape: [usize; 4]) -> Tensor {
    Call::new(dy.device(), ConvWeightGrad { settings }).inputs([dy, x]).output_channels_last(shape, dy.dtype()).run()
}

impl Tensor {
    /// The convolution of `[N, C, H, W]` with a weight `[K, C / groups, R, S]`, plus a bias `[K]`. Both are cast to this
    /// tensor's dtype. Saves the input if the weight's gradient is wanted, and the weight if the input's is.
    #[track_caller]
    pub fn conv2d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions) -> Self {
        self.conv2d_fused(weight, options, ConvEpilogue { bias, ..ConvEpilogue::default() })
    }

    /// One kernel call and one tape entry. With a ReLU, it also saves its output.
    #[doc(hidden)]
    #[track_caller]
    pub fn conv2d_fused(self, weight: Tensor, options: ConvOptions, epilogue: ConvEpilogue) -> Self {
        let ConvEpilogue { scale, bias, residual, relu } = epilogue;
        let (x_shape @ [n, c, h, w], weight_shape @ [k, channels, r, s]) =
            (self.expect_map("conv2d"), weight.expect_map("conv2d"));
        let fits = options.divides(c) && options.divides(k) && channels == c / options.groups;
        let size = window_count([h, w], options.reach([r, s]), options.stride, options.padding).filter(|_| fits);
        let Some([p, q]) = size else { panic!("conv2d: the weight {weight:?} does not fit {self:?} with {options:?}") };
        for vector in scale.iter().chain(&bias) {
            assert!(vector.shape() == [k], "conv2d: {vector:?} is not one value for each of {k} output channels");
        }
        let (shape, dtype, settings) = ([n, k, p, q], self.dtype(), options.settings_for(&self));
        let halved = (options.groups == 1 && p > 0 && p % 2 == 0 && q % 2 == 0).then_some([n, k, p / 2, q / 2]);
        let halved = halved.filter(|&halved| residual.as_ref().is_some_and(|residual| residual.shape() == halved));
        if let Some(residual) = &residual {
            let fits = residual.shape() == halved.unwrap_or(shape) && residual.dtype() == dtype;
            assert!(fits, "conv2d: cannot add {residual:?} to its output of {dtype}{shape:?}");
        }

        let windows = Windows { stride: options.stride, padding: options.padding, count: [p, q] };
        if options.groups == 1
            && options.dilation == [1; 2]
            && windows.gain_from_stacking(&self, &weight)
            && std::env::var_os("NO_S2D").is_none()
        {
            let run = || {
                let [x, weight] = windows.stack(self, weight);
                x.conv2d_fused(weight, ConvOptions::new(), ConvEpilogue { scale, bias, residual, relu })
            };
            // Stacking again costs less than keeping the copy. A ReLU's saved output would be dropped too.
            return if relu { run() } else { checkpoint(run) };
        }

        // Scaling the weight is the same as scaling the output, and far smaller.
        let weight = match scale {
            Some(scale) => weight.mul_as(scale.reshape([k, 1, 1, 1]), dtype),
            None => weight.cast(dtype),
        };
        let (x, weight) = (self.channels_last(), weight.channels_last());
        let residual = as_caller(|| residual.map(Self::channels_last));
        let entry = TapeEntry::new([Some(&x), Some(&weight), bias.as_ref(), residual.as_ref()]);
        let bias_dtype = bias.as_ref().map_or(dtype, Self::dtype);
        let bias = as_caller(|| bias.map(|bias| bias.detach().cast(dtype).contiguous()));
        let kernel = ConvForward { settings, bias: bias.is_some(), residual: residual.is_some(), relu };
        let y = forward(kernel, &[Some(&x), Some(&weight), bias.as_ref(), residual.as_ref()], shape);
        let (for_x, for_weight) = (entry.save_for(0, &weight), entry.save_for(1, &x));

        entry.record_with_relu(y, relu, move |dy, slots| {
            let dy = dy.channels_last();
            if slots.wants(2) {
                slots.add(2, dy.clone().sum_to([k, 1, 1].into(), bias_dtype).reshape([k]));
            }
            let x = for_weight.map(Saved::take);
            if let Some(x) = &x {
                slots.add(1, weight_grad(settings, &dy, x, weight_shape));
            }
            if let Some(weight) = for_x {
                let partial = slots.take(0);
                // Unless it gates, the saved input goes before the input's gradient is allocated.
                let gate = x.filter(|_| slots.can_gate(0));
                let is_gated = gate.is_some();
                slots.add_gated(0, data_grad(settings, [dy.clone(), weight.take()], gate, x_shape, partial), is_gated);
            }
            match halved.filter(|_| slots.wants(3)) {
                Some(halved) => {
                    let partial = slots.take(3);
                    let call =
                        Call::new(dy.device(), UpsampleNearestBackward { accumulate: partial.is_some() }).input(&dy);
                    slots.add(3, call.update_or_output(partial, Layout::channels_last(halved.into()), dtype).run());
                }
                None => slots.add(3, dy),
            }
        })
    }

    /// The transposed convolution of `[N, C, H, W]` with a weight `[C, K / groups, R, S]`, plus a bias `[K]`. Each side
    /// becomes `(side - 1) * stride - 2 * padding + (window - 1) * dilation + 1`. It casts and saves as
    /// [`conv2d`](Self::conv2d) does.
    #[track_caller]
    pub fn conv_transpose2d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions) -> Self {
        let op = "conv_transpose2d";
        let (x_shape @ [n, c, h, w], weight_shape @ [channels, k, r, s]) = (self.expect_map(op), weight.expect_map(op));
        let (reach, fits) = (options.reach([r, s]), channels == c && options.divides(c));
        let side = |axis: usize, side: usize| {
            let window = reach[axis];
            let side = (side.checked_sub(1)? * options.stride[axis] + window).checked_sub(2 * options.padding[axis])?;
            (side > 0 && window > 0 && options.stride[axis] > 0 && fits).then_some(side)
        };
        let Some((p, q)) = side(0, h).zip(side(1, w)) else {
            panic!("{op}: the weight {weight:?} does not fit {self:?} with {options:?}")
        };
        let (k, dtype, settings) = (k * options.groups, self.dtype(), options.settings_for(&self));
        let (x, weight) = (self.channels_last(), weight.cast(dtype).channels_last());

        let entry = TapeEntry::new([&x, &weight]);
        let (for_x, for_weight) = (entry.save_for(0, &weight), entry.save_for(1, &x));
        let y = entry.record(data_grad(settings, [x, weight], None, [n, k, p, q], None), move |dy, slots| {
            let dy = dy.channels_last();
            if let Some(x) = for_weight {
                slots.add(1, weight_grad(settings, &x.take(), &dy, weight_shape));
            }
            if let Some(weight) = for_x {
                let kernel = ConvForward { settings, bias: false, residual: false, relu: false };
                slots.add(0, forward(kernel, &[Some(&dy), Some(&weight.take())], x_shape));
            }
        });
        let Some(bias) = bias else { return y };
        assert!(bias.shape() == [k], "{op}: {bias:?} is not one value for each of {k} output channels");
        y + bias.cast(dtype).reshape([k, 1, 1])
    }
}
