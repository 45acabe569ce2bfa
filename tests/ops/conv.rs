//! On a GPU each new shape costs a plan, so the shapes are few, and each is a test of its own.

use ebbtide::{ConvOptions, DType, Device, Tensor};
use ebbtide_autograd::ConvEpilogue;
use ebbtide_testing::{Case, cases, random_values};

use crate::{
    check::{Check, split},
    input::{Input, activation, always_f32, weight},
    matmul::{TF32_TOLERANCE, with_long_digits},
    reference::{Array, Real, for_each_index},
};

pub fn cases() -> Vec<Case> {
    cases![
        three_by_three,
        stem_of_seven_by_seven_with_stride_two,
        strides_over_few_channels,
        three_by_three_with_stride_two,
        one_by_one_with_stride_two,
        one_by_one_to_three_channels,
        nothing_is_square,
        one_channel,
        an_empty_batch,
        every_epilogue,
        a_whole_epilogue_on_odd_channels,
        the_input_as_its_own_residual,
        a_residual_of_half_the_size_is_upsampled,
        the_last_reader_of_a_relu_gates_its_gradient,
        with_tf32,
        without_tf32_every_digit_counts,
        transposed_two_by_two,
        transposed_and_not_square,
        dilated,
        dilated_with_strides,
        grouped,
        grouped_on_odd_channels,
        depthwise,
        depthwise_with_strides_and_dilation,
        depthwise_over_many_pixels,
        depthwise_with_two_filters_a_channel,
        transposed_with_groups_and_dilation,
    ]
}

#[derive(Clone, Copy, Debug)]
struct Conv {
    x: [usize; 4],
    weight: [usize; 4],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
}

#[derive(Clone, Copy, Debug)]
struct Parts {
    scale: bool,
    bias: bool,
    residual: bool,
    relu: bool,
}

const PLAIN: Parts = Parts { scale: false, bias: false, residual: false, relu: false };
const BIASED: Parts = Parts { bias: true, ..PLAIN };
const WHOLE: Parts = Parts { scale: true, bias: true, residual: true, relu: true };
const SMALL: Conv =
    Conv { x: [2, 8, 5, 6], weight: [16, 8, 3, 3], stride: [1, 1], padding: [1, 1], dilation: [1, 1], groups: 1 };
const DEPTHWISE: Conv = Conv { weight: [8, 1, 3, 3], groups: 8, ..SMALL };
const WIDE: Conv = Conv { x: [2, 32, 7, 8], weight: [32, 32, 3, 3], ..SMALL };
const ODD: Conv = Conv { x: [2, 5, 7, 9], weight: [3, 5, 2, 3], stride: [1, 2], padding: [0, 2], ..SMALL };

impl Conv {
    fn options(self) -> ConvOptions {
        ConvOptions::new().stride(self.stride).padding(self.padding).dilation(self.dilation).groups(self.groups)
    }

    fn reach(self, axis: usize) -> usize {
        (self.weight[2 + axis] - 1) * self.dilation[axis] + 1
    }

    /// The channel that a weight's first two indices join to the first one's.
    fn partner(self, filter: usize, within_group: usize) -> usize {
        filter / (self.weight[0] / self.groups) * self.weight[1] + within_group
    }

    fn output_shape(self) -> [usize; 4] {
        let side = |i: usize| (self.x[2 + i] + 2 * self.padding[i] - self.reach(i)) / self.stride[i] + 1;
        [self.x[0], self.weight[0], side(0), side(1)]
    }

    /// Where a window's tap lies in a map of `shape`, unless that is in the padding.
    fn locate(self, window: &[usize], tap: &[usize], shape: &[usize]) -> Option<[usize; 2]> {
        let along = |i: usize| (window[i] * self.stride[i] + tap[i] * self.dilation[i]).checked_sub(self.padding[i]);
        Some([along(0).filter(|&row| row < shape[2])?, along(1).filter(|&column| column < shape[3])?])
    }

    fn reference(self, x: &Array, weight: &Array) -> Array {
        Array::from_fn(&self.output_shape(), |i| {
            let mut sum = Real::new(0.0);
            for_each_index(&self.weight[1..], |tap| {
                if let Some([row, column]) = self.locate(&i[2..], &tap[1..], &self.x) {
                    sum = sum
                        + x.at(&[i[0], self.partner(i[1], tap[0]), row, column])
                            * weight.at(&[i[1], tap[0], tap[1], tap[2]]);
                }
            });
            sum
        })
    }

    fn inputs(self) -> Vec<Input> {
        vec![activation(&self.x), weight(&self.weight)]
    }

    fn check(self, parts: Parts, device: &Device) {
        let (channels, mut inputs) = (&self.weight[..1], self.inputs());
        inputs.extend(parts.scale.then(|| always_f32(channels)));
        inputs.extend(parts.bias.then(|| weight(channels)));
        inputs.extend(parts.residual.then(|| activation(&self.output_shape())));
        let present = [parts.scale, parts.bias, parts.residual];
        let op = |mut x: Vec<Tensor>| {
            let [scale, bias, residual] = present.map(|is_present| is_present.then(|| x.remove(2)));
            let [x, weight] = split(x);
            if parts.scale || parts.residual || parts.relu {
                x.conv2d_fused(weight, self.options(), ConvEpilogue { scale, bias, residual, relu: parts.relu })
            } else {
                x.conv2d(weight, bias, self.options())
            }
        };
        let reference = |x: &[Array]| {
            let (y, mut rest) = (self.reference(&x[0], &x[1]), x[2..].iter());
            let [scale, bias, residual] = present.map(|is_present| is_present.then(|| rest.next().unwrap()));
            Array::from_fn(&y.shape, |i| {
                let scaled = scale.map_or(y.at(i), |scale| y.at(i) * scale.at(&[i[1]]));
                let terms = [Some(scaled), bias.map(|bias| bias.at(&[i[1]])), residual.map(|skip| skip.at(i))];
                terms.into_iter().flatten().sum()
            })
        };
        Check::new(format!("{self:?} with {parts:?}"), inputs).then_relu(parts.relu).run(device, op, reference);
    }

    fn check_long_digits(self, tolerance: f32, device: &Device) {
        Check::new(format!("{self:?} of long digits"), self.inputs()).rounds_to(tolerance).run(
            device,
            |x| with_long_digits(x[0].clone()).conv2d(x[1].clone(), None, self.options()),
            |x| self.reference(&x[0], &x[1]).map(|y| y * 1.001),
        );
    }

    /// Each input element spreads its window over the output.
    fn check_transposed(self, has_bias: bool, device: &Device) {
        let side = |i: usize| (self.x[2 + i] - 1) * self.stride[i] + self.reach(i) - 2 * self.padding[i];
        let shape = [self.x[0], self.weight[1] * self.groups, side(0), side(1)];
        let reference = |x: &[Array]| {
            let mut y = Array::from_fn(&shape, |i| x.get(2).map_or(Real::new(0.0), |bias| bias.at(&[i[1]])));
            for_each_index(&self.x, |i| {
                for_each_index(&self.weight[1..], |tap| {
                    if let Some([row, column]) = self.locate(&i[2..], &tap[1..], &shape) {
                        let at = y.position(&[i[0], self.partner(i[1], tap[0]), row, column]);
                        y.values[at] = y.values[at] + x[0].at(i) * x[1].at(&[i[1], tap[0], tap[1], tap[2]]);
                    }
                });
            });
            y
        };
        let op = |x: Vec<Tensor>| x[0].clone().conv_transpose2d(x[1].clone(), x.get(2).cloned(), self.options());
        let inputs = self.inputs().into_iter().chain(has_bias.then(|| weight(&shape[1..2])));
        Check::new(format!("transposed {self:?}"), inputs).run(device, op, reference);
    }
}

fn three_by_three(device: &Device) {
    SMALL.check(PLAIN, device);
}

fn stem_of_seven_by_seven_with_stride_two(device: &Device) {
    let stem = Conv { x: [2, 3, 17, 20], weight: [16, 3, 7, 7], stride: [2, 2], padding: [3, 3], ..SMALL };
    stem.check(Parts { scale: true, relu: true, ..BIASED }, device);
}

/// In 16 bits they run over stacked blocks of pixels.
fn strides_over_few_channels(device: &Device) {
    let patches = Conv { x: [2, 3, 9, 8], weight: [8, 3, 4, 4], stride: [4, 4], padding: [0, 0], ..SMALL };
    patches.check(BIASED, device);
    Conv { x: [1, 5, 6, 11], weight: [8, 5, 3, 5], stride: [2, 4], padding: [4, 1], ..SMALL }.check(WHOLE, device);
    Conv { x: [1, 3, 1, 2], padding: [3, 1], stride: [4, 2], ..patches }.check(PLAIN, device);
}

fn three_by_three_with_stride_two(device: &Device) {
    Conv { x: [2, 16, 8, 7], weight: [8, 16, 3, 3], stride: [2, 2], padding: [1, 1], ..SMALL }.check(BIASED, device);
}

/// No window reaches the last row, or any odd one.
fn one_by_one_with_stride_two(device: &Device) {
    Conv { x: [2, 64, 10, 13], weight: [128, 64, 1, 1], stride: [2, 2], padding: [0, 0], ..SMALL }
        .check(BIASED, device);
}

fn one_by_one_to_three_channels(device: &Device) {
    Conv { x: [3, 16, 4, 5], weight: [3, 16, 1, 1], stride: [1, 1], padding: [0, 0], ..SMALL }.check(BIASED, device);
}

fn nothing_is_square(device: &Device) {
    ODD.check(PLAIN, device);
}

fn one_channel(device: &Device) {
    Conv { x: [1, 1, 6, 3], weight: [1, 1, 3, 3], stride: [1, 1], padding: [0, 0], ..SMALL }.check(BIASED, device);
}

fn an_empty_batch(device: &Device) {
    let empty = Conv { x: [0, 8, 5, 6], ..SMALL };
    empty.check(WHOLE, device);
    Conv { weight: [8, 16, 3, 3], ..empty }.check_transposed(true, device);
}

fn every_epilogue(device: &Device) {
    for set in 1..16 {
        let [scale, bias, residual, relu] = [1, 2, 4, 8].map(|bit| set & bit != 0);
        SMALL.check(Parts { scale, bias, residual, relu }, device);
    }
}

fn a_whole_epilogue_on_odd_channels(device: &Device) {
    ODD.check(WHOLE, device);
}

fn the_input_as_its_own_residual(device: &Device) {
    let op = |x| {
        let [x, weight] = split(x);
        x.clone().conv2d_fused(weight, WIDE.options(), ConvEpilogue { residual: Some(x), ..ConvEpilogue::default() })
    };
    let reference = |x: &[Array]| WIDE.reference(&x[0], &x[1]).zip(&x[0], |y, x| y + x);
    Check::new("conv(x) + x", WIDE.inputs()).run(device, op, reference);
}

fn a_residual_of_half_the_size_is_upsampled(device: &Device) {
    let conv = Conv { x: [2, 8, 4, 6], ..SMALL };
    let op = |x| {
        let [x, weight, residual] = split(x);
        x.conv2d_fused(weight, conv.options(), ConvEpilogue { residual: Some(residual), ..ConvEpilogue::default() })
    };
    let reference = |x: &[Array]| {
        let y = conv.reference(&x[0], &x[1]);
        Array::from_fn(&y.shape, |i| y.at(i) + x[2].at(&[i[0], i[1], i[2] / 2, i[3] / 2]))
    };
    let inputs = conv.inputs().into_iter().chain([activation(&[2, 16, 2, 3])]);
    Check::new("conv(x) + upsampled", inputs).rounds_within().run(device, op, reference);
}

fn the_last_reader_of_a_relu_gates_its_gradient(device: &Device) {
    // A fused pass would go by another name.
    device.set_fusion(false);
    let draw = |shape: [usize; 4], seed| {
        Tensor::from_slice(&random_values(shape.iter().product(), seed), shape, device).cast(DType::F16).tracked()
    };
    let (x, weight) = (draw([2, 64, 3, 5], 0), draw([64, 64, 1, 1], 1));
    let convolve = |x: Tensor, residual, relu| {
        x.conv2d_fused(weight.clone(), ConvOptions::new(), ConvEpilogue { residual, relu, ..ConvEpilogue::default() })
    };
    // What reads the ReLU's output, and how many passes that leaves its gradient. The oldest reader is the last.
    let readers: [(&dyn Fn(Tensor) -> Tensor, usize); 6] = [
        (&|h| convolve(h, None, false), 0),
        (&|h| convolve(convolve(h.clone(), None, false), Some(h), false), 0),
        (&|h| convolve(h.clone(), None, false) + h * 2.0, 0),
        (&|h| h.clone() * 2.0 + convolve(h, None, false), 1),
        (&|h| convolve(h.clone(), Some(h), false), 1),
        (&|h| h.conv2d(weight.clone().detach(), None, ConvOptions::new()), 1),
    ];
    for (index, (read, passes)) in readers.into_iter().enumerate() {
        let upstream = draw([2, 64, 3, 5], 2).detach();
        let expected = read(convolve(x.clone(), None, false).relu()).backward_from(upstream.clone()).unwrap();
        let (found, profile) =
            device.profile(|| read(convolve(x.clone(), None, true)).backward_from(upstream)).unwrap();
        let bits = |gradient: Option<&Tensor>| gradient.unwrap().to_vec::<f32>().unwrap();
        assert_eq!(bits(found.of(&x)), bits(expected.of(&x)), "case {index}");
        let rows = profile.by_op.iter().filter(|row| row.name.contains("ReLU"));
        assert_eq!(rows.map(|row| row.launches).sum::<usize>(), passes, "case {index}");
    }
}

fn with_tf32(device: &Device) {
    device.set_tf32(true);
    WIDE.check_long_digits(TF32_TOLERANCE, device);
    WIDE.check(Parts { residual: true, relu: true, ..BIASED }, device);
}

fn without_tf32_every_digit_counts(device: &Device) {
    WIDE.check_long_digits(0.0, device);
}

fn transposed_two_by_two(device: &Device) {
    Conv { x: [2, 16, 3, 4], weight: [16, 8, 2, 2], stride: [2, 2], padding: [0, 0], ..SMALL }
        .check_transposed(true, device);
}

fn transposed_and_not_square(device: &Device) {
    Conv { x: [2, 3, 4, 5], weight: [3, 5, 3, 2], stride: [2, 3], padding: [1, 0], ..SMALL }
        .check_transposed(false, device);
}

fn dilated(device: &Device) {
    Conv { padding: [2, 2], dilation: [2, 2], ..SMALL }.check(WHOLE, device);
}

/// The stride and the dilation share all, some or none of their factors.
fn dilated_with_strides(device: &Device) {
    for (stride, dilation) in [([2, 4], [2, 2]), ([2, 3], [3, 2])] {
        Conv { x: [1, 3, 11, 12], weight: [2, 3, 3, 4], stride, dilation, ..SMALL }.check(BIASED, device);
    }
}

fn grouped(device: &Device) {
    Conv { x: [2, 16, 4, 5], groups: 2, ..SMALL }.check(WHOLE, device);
}

fn grouped_on_odd_channels(device: &Device) {
    Conv { x: [2, 9, 7, 6], weight: [6, 3, 2, 3], dilation: [2, 1], groups: 3, ..ODD }.check(WHOLE, device);
    Conv { x: [2, 6, 3, 4], weight: [2, 3, 1, 1], padding: [0, 0], groups: 2, ..SMALL }.check(PLAIN, device);
}

fn depthwise(device: &Device) {
    for parts in [PLAIN, BIASED, Parts { residual: true, ..PLAIN }, WHOLE] {
        DEPTHWISE.check(parts, device);
    }
    Conv { x: [0, 8, 5, 6], ..DEPTHWISE }.check(WHOLE, device);
    Conv { weight: [8, 1, 1, 1], padding: [0, 0], ..DEPTHWISE }.check(BIASED, device);
}

fn depthwise_with_strides_and_dilation(device: &Device) {
    let five = Conv { x: [2, 24, 7, 6], weight: [24, 1, 5, 5], groups: 24, ..SMALL };
    Conv { stride: [2, 2], padding: [2, 2], ..five }.check(WHOLE, device);
    Conv { weight: [5, 1, 2, 3], dilation: [3, 2], groups: 5, ..ODD }.check(WHOLE, device);
}

/// The weight's gradient is summed in parts.
fn depthwise_over_many_pixels(device: &Device) {
    Conv { x: [2, 16, 48, 46], weight: [16, 1, 2, 2], groups: 16, ..SMALL }.check(PLAIN, device);
}

fn depthwise_with_two_filters_a_channel(device: &Device) {
    Conv { weight: [16, 1, 3, 3], ..DEPTHWISE }.check(WHOLE, device);
}

fn transposed_with_groups_and_dilation(device: &Device) {
    let grouped = Conv { x: [2, 4, 3, 4], weight: [4, 3, 3, 2], stride: [2, 2], dilation: [2, 3], groups: 2, ..SMALL };
    grouped.check_transposed(true, device);
    Conv { x: [2, 8, 3, 4], stride: [2, 2], ..DEPTHWISE }.check_transposed(true, device);
}
