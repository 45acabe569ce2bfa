//! On a GPU each new shape costs a plan, so the shapes are few, and each is a test of its own.

use ebbtide::{ConvOptions, Device, Tensor};
use ebbtide_autograd::ConvEpilogue;
use ebbtide_testing::{Case, cases};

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
        three_by_three_with_stride_two,
        one_by_one_with_stride_two,
        one_by_one_to_three_channels,
        nothing_is_square,
        one_channel,
        an_empty_batch,
        every_epilogue,
        a_whole_epilogue_on_odd_channels,
        the_input_as_its_own_residual,
        with_tf32,
        without_tf32_every_digit_counts,
        transposed_two_by_two,
        transposed_and_not_square,
    ]
}

#[derive(Clone, Copy, Debug)]
struct Conv {
    x: [usize; 4],
    weight: [usize; 4],
    stride: [usize; 2],
    padding: [usize; 2],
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
const SMALL: Conv = Conv { x: [2, 8, 5, 6], weight: [16, 8, 3, 3], stride: [1, 1], padding: [1, 1] };
const WIDE: Conv = Conv { x: [2, 32, 7, 8], weight: [32, 32, 3, 3], ..SMALL };
const ODD: Conv = Conv { x: [2, 5, 7, 9], weight: [3, 5, 2, 3], stride: [1, 2], padding: [0, 2] };

impl Conv {
    fn options(self) -> ConvOptions {
        ConvOptions::new().stride(self.stride).padding(self.padding)
    }

    fn output_shape(self) -> [usize; 4] {
        let side = |i: usize| (self.x[2 + i] + 2 * self.padding[i] - self.weight[2 + i]) / self.stride[i] + 1;
        [self.x[0], self.weight[0], side(0), side(1)]
    }

    /// Where a window's tap lies in a map of `shape`, unless that is in the padding.
    fn locate(self, window: &[usize], tap: &[usize], shape: &[usize]) -> Option<[usize; 2]> {
        let along = |i: usize| (window[i] * self.stride[i] + tap[i]).checked_sub(self.padding[i]);
        Some([along(0).filter(|&row| row < shape[2])?, along(1).filter(|&column| column < shape[3])?])
    }

    fn reference(self, x: &Array, weight: &Array) -> Array {
        Array::from_fn(&self.output_shape(), |i| {
            let mut sum = Real::new(0.0);
            for_each_index(&self.weight[1..], |tap| {
                if let Some([row, column]) = self.locate(&i[2..], &tap[1..], &self.x) {
                    sum = sum + x.at(&[i[0], tap[0], row, column]) * weight.at(&[i[1], tap[0], tap[1], tap[2]]);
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
        let side = |i: usize| (self.x[2 + i] - 1) * self.stride[i] + self.weight[2 + i] - 2 * self.padding[i];
        let shape = [self.x[0], self.weight[1], side(0), side(1)];
        let reference = |x: &[Array]| {
            let mut y = Array::from_fn(&shape, |i| x.get(2).map_or(Real::new(0.0), |bias| bias.at(&[i[1]])));
            for_each_index(&self.x, |i| {
                for_each_index(&self.weight[1..], |tap| {
                    if let Some([row, column]) = self.locate(&i[2..], &tap[1..], &shape) {
                        let at = y.position(&[i[0], tap[0], row, column]);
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
    let stem = Conv { x: [2, 3, 17, 20], weight: [16, 3, 7, 7], stride: [2, 2], padding: [3, 3] };
    stem.check(Parts { scale: true, relu: true, ..BIASED }, device);
}

fn three_by_three_with_stride_two(device: &Device) {
    Conv { x: [2, 16, 8, 7], weight: [8, 16, 3, 3], stride: [2, 2], padding: [1, 1] }.check(BIASED, device);
}

/// No window reaches the last row, or any odd one.
fn one_by_one_with_stride_two(device: &Device) {
    Conv { x: [2, 64, 10, 13], weight: [128, 64, 1, 1], stride: [2, 2], padding: [0, 0] }.check(BIASED, device);
}

fn one_by_one_to_three_channels(device: &Device) {
    Conv { x: [3, 16, 4, 5], weight: [3, 16, 1, 1], stride: [1, 1], padding: [0, 0] }.check(BIASED, device);
}

fn nothing_is_square(device: &Device) {
    ODD.check(PLAIN, device);
}

fn one_channel(device: &Device) {
    Conv { x: [1, 1, 6, 3], weight: [1, 1, 3, 3], stride: [1, 1], padding: [0, 0] }.check(BIASED, device);
}

fn an_empty_batch(device: &Device) {
    let empty = Conv { x: [0, 8, 5, 6], ..SMALL };
    empty.check(Parts { scale: true, bias: true, residual: true, relu: true }, device);
    Conv { weight: [8, 16, 3, 3], ..empty }.check_transposed(true, device);
}

fn every_epilogue(device: &Device) {
    for set in 1..16 {
        let [scale, bias, residual, relu] = [1, 2, 4, 8].map(|bit| set & bit != 0);
        SMALL.check(Parts { scale, bias, residual, relu }, device);
    }
}

fn a_whole_epilogue_on_odd_channels(device: &Device) {
    ODD.check(Parts { scale: true, bias: true, residual: true, relu: true }, device);
}

fn the_input_as_its_own_residual(device: &Device) {
    let op = |x| {
        let [x, weight] = split(x);
        x.clone().conv2d_fused(weight, WIDE.options(), ConvEpilogue { residual: Some(x), ..ConvEpilogue::default() })
    };
    let reference = |x: &[Array]| WIDE.reference(&x[0], &x[1]).zip(&x[0], |y, x| y + x);
    Check::new("conv(x) + x", WIDE.inputs()).run(device, op, reference);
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
    Conv { x: [2, 16, 3, 4], weight: [16, 8, 2, 2], stride: [2, 2], padding: [0, 0] }.check_transposed(true, device);
}

fn transposed_and_not_square(device: &Device) {
    Conv { x: [2, 3, 4, 5], weight: [3, 5, 3, 2], stride: [2, 3], padding: [1, 0] }.check_transposed(false, device);
}
