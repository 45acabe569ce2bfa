use ebbtide_device::{
    Layout, Shape,
    kernels::{ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad, UpsampleNearestBackward},
};

use super::{
    ConvOptions, as_caller, second_order,
    sides::{channel_shape, map_shape},
    space_to_depth::Windows,
};
use crate::{Call, Saved, TapeEntry, Tensor, checkpoint};

/// `relu?(conv * scale + bias + residual)`, with one scale and bias an output channel. On images and without
/// groups, the residual may have half the output's height and width, and is then upsampled.
#[derive(Default)]
#[allow(missing_docs, reason = "hidden from the manual")]
pub struct ConvEpilogue {
    pub scale: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub relu: bool,
}

#[track_caller]
pub(super) fn forward(kernel: ConvForward, operands: &[Option<&Tensor>], shape: Shape) -> Tensor {
    let x = operands[0].expect("a convolution has an input");
    Call::new(x.device(), kernel)
        .inputs(operands.iter().copied().flatten())
        .output_channels_last(shape, x.dtype())
        .run()
}

#[track_caller]
pub(super) fn data_grad(
    settings: ConvSettings,
    [dy, weight]: [Tensor; 2],
    gate: Option<Tensor>,
    shape: Shape,
    partial: Option<Tensor>,
) -> Tensor {
    let kernel = ConvDataGrad { settings, accumulate: partial.is_some(), gated: gate.is_some() };
    let call = Call::new(dy.device(), kernel).inputs([&dy, &weight]).inputs(&gate);
    call.update_or_output(partial, Layout::channels_last(shape), dy.dtype()).run()
}

pub(super) fn weight_grad(settings: ConvSettings, dy: &Tensor, x: &Tensor, shape: Shape) -> Tensor {
    Call::new(dy.device(), ConvWeightGrad { settings }).inputs([dy, x]).output_channels_last(shape, dy.dtype()).run()
}

impl Tensor {
    /// The convolution of `[N, C, H, W]` with a weight `[K, C / groups, R, S]`, plus a bias `[K]`. Both are cast to this
    /// tensor's dtype. Saves the input if the weight's gradient is wanted, and the weight if the input's is.
    #[track_caller]
    pub fn conv2d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions) -> Self {
        self.conv2d_fused(weight, options, ConvEpilogue { bias, ..ConvEpilogue::default() })
    }

    /// [`conv2d`](Self::conv2d) for `[N, C, L]`, with a weight `[K, C / groups, S]`.
    #[track_caller]
    pub fn conv1d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<1>) -> Self {
        self.conv_fused(weight, options, ConvEpilogue { bias, ..ConvEpilogue::default() })
    }

    /// [`conv2d`](Self::conv2d) for `[N, C, D, H, W]`, with a weight `[K, C / groups, T, R, S]`.
    #[track_caller]
    pub fn conv3d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<3>) -> Self {
        self.conv_fused(weight, options, ConvEpilogue { bias, ..ConvEpilogue::default() })
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn conv2d_fused(self, weight: Tensor, options: ConvOptions, epilogue: ConvEpilogue) -> Self {
        self.conv_fused(weight, options, epilogue)
    }

    /// One kernel call and one tape entry. With a ReLU, it also saves what [`relu`](Self::relu) does.
    #[doc(hidden)]
    #[track_caller]
    pub fn conv_fused<const N: usize>(self, weight: Tensor, options: ConvOptions<N>, epilogue: ConvEpilogue) -> Self {
        let op = ["conv1d", "conv2d", "conv3d"][N - 1];
        let ((n, c, input), (k, channels, window)) = (self.expect_map(op), weight.expect_map(op));
        assert!(!options.has_output_padding(), "{op}: only a transposed convolution has output padding: {options:?}");
        let fits = options.divides(c) && options.divides(k) && channels == c / options.groups;
        let Some(sides) = options.output_sides(input, window).filter(|_| fits) else {
            panic!("{op}: the weight {weight:?} does not fit {self:?} with {options:?}")
        };
        let settings = options.settings_for(&self);
        self.convolve(op, weight, settings, map_shape(n, k, &sides), epilogue)
    }

    #[track_caller]
    fn convolve(self, op: &str, weight: Tensor, settings: ConvSettings, shape: Shape, epilogue: ConvEpilogue) -> Self {
        let ConvEpilogue { scale, bias, residual, relu } = epilogue;
        let (x_shape, weight_shape, dtype, k, rank) =
            (self.shape(), weight.shape(), self.dtype(), shape[1], shape.len());
        for vector in scale.iter().chain(&bias) {
            assert!(vector.shape() == [k], "{op}: {vector:?} is not one value for each of {k} output channels");
        }
        let halved = match *shape {
            [n, k, p, q] if settings.groups == 1 && p % 2 == 0 && q % 2 == 0 => Some(Shape::from([n, k, p / 2, q / 2])),
            _ => None,
        };
        let halved = halved.filter(|&halved| residual.as_ref().is_some_and(|residual| residual.shape() == halved));
        if let Some(residual) = &residual {
            let fits = residual.shape() == halved.unwrap_or(shape) && residual.dtype() == dtype;
            assert!(fits, "{op}: cannot add {residual:?} to its output of {dtype}{shape:?}");
        }

        if let Some(windows) = Windows::worth_stacking(settings, &self, &weight, shape) {
            let run = || {
                let [x, weight] = windows.stack(self, weight);
                x.conv2d_fused(weight, ConvOptions::new(), ConvEpilogue { scale, bias, residual, relu })
            };
            // Stacking again costs less than keeping the copy. A ReLU's saved output would be dropped too.
            return if relu { run() } else { checkpoint(run) };
        }

        // Scaling the weight is the same as scaling the output, and far smaller.
        let weight = match scale {
            Some(scale) => weight.mul_as(scale.reshape(channel_shape(k, rank + 1)), dtype),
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

        let rule =
            second_order::conv(settings, [x_shape, weight_shape, shape], [&for_x, &for_weight], halved.is_some());
        entry.with_second_order(rule).record_with_relu(y, relu, move |dy, slots| {
            let dy = dy.channels_last();
            if slots.wants(2) {
                slots.add(2, dy.clone().sum_to(channel_shape(k, rank), bias_dtype).reshape([k]));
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
                    slots.add(3, call.update_or_output(partial, Layout::channels_last(halved), dtype).run());
                }
                None => slots.add(3, dy),
            }
        })
    }

    /// The transposed convolution of `[N, C, H, W]` with a weight `[C, K / groups, R, S]`, plus a bias `[K]`. Each side
    /// becomes `(side - 1) * stride - 2 * padding + (window - 1) * dilation + output_padding + 1`. It casts and saves
    /// as [`conv2d`](Self::conv2d) does.
    #[track_caller]
    pub fn conv_transpose2d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions) -> Self {
        self.conv_transpose(weight, bias, options)
    }

    /// [`conv_transpose2d`](Self::conv_transpose2d) for `[N, C, L]`, with a weight `[C, K / groups, S]`.
    #[track_caller]
    pub fn conv_transpose1d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<1>) -> Self {
        self.conv_transpose(weight, bias, options)
    }

    /// [`conv_transpose2d`](Self::conv_transpose2d) for `[N, C, D, H, W]`, with a weight `[C, K / groups, T, R, S]`.
    #[track_caller]
    pub fn conv_transpose3d(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<3>) -> Self {
        self.conv_transpose(weight, bias, options)
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn conv_transpose<const N: usize>(self, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<N>) -> Self {
        let op = ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"][N - 1];
        let ((n, c, input), (channels, k, window)) = (self.expect_map(op), weight.expect_map(op));
        assert!(
            options.has_valid_output_padding(),
            "{op}: the output padding must be less than the stride or the dilation: {options:?}"
        );
        let sides = options.transposed_sides(input, window).filter(|_| channels == c && options.divides(c));
        let Some((sides, windows)) = sides.and_then(|sides| Some((sides, options.output_sides(sides, window)?))) else {
            panic!("{op}: the weight {weight:?} does not fit {self:?} with {options:?}")
        };
        // Output padding of a stride or more makes room for further windows, whose inputs are zeros.
        let widths = [0, 0].into_iter().chain((0..N).map(|axis| windows[axis] - input[axis])).map(|after| (0, after));
        let (shape, settings) = (map_shape(n, k * options.groups, &sides), options.settings_for(&self));
        let x = if windows == input { self } else { self.pad(widths, 0.0) };
        x.spread_windows(op, weight, bias, settings, shape)
    }

    #[track_caller]
    fn spread_windows(
        self,
        op: &str,
        weight: Tensor,
        bias: Option<Tensor>,
        settings: ConvSettings,
        shape: Shape,
    ) -> Self {
        let (x_shape, weight_shape, dtype, k) = (self.shape(), weight.shape(), self.dtype(), shape[1]);
        let (x, weight) = (self.channels_last(), weight.cast(dtype).channels_last());

        let entry = TapeEntry::new([&x, &weight]);
        let (for_x, for_weight) = (entry.save_for(0, &weight), entry.save_for(1, &x));
        let rule = second_order::conv_transpose(settings, [x_shape, weight_shape, shape], [&for_x, &for_weight]);
        let y = entry.with_second_order(rule).record(
            data_grad(settings, [x, weight], None, shape, None),
            move |dy, slots| {
                let dy = dy.channels_last();
                if let Some(x) = for_weight {
                    slots.add(1, weight_grad(settings, &x.take(), &dy, weight_shape));
                }
                if let Some(weight) = for_x {
                    let kernel = ConvForward { settings, bias: false, residual: false, relu: false };
                    slots.add(0, forward(kernel, &[Some(&dy), Some(&weight.take())], x_shape));
                }
            },
        );
        let Some(bias) = bias else { return y };
        assert!(bias.shape() == [k], "{op}: {bias:?} is not one value for each of {k} output channels");
        y + bias.cast(dtype).reshape(channel_shape(k, shape.len()))
    }
}
