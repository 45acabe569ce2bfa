//! The backward pass of the finest level, where the backbone's map wants no gradient.
//!
//! The level is `smooth ⋆ (lateral · map + upsampled)`, with nothing but sums and products. So its gradients follow from
//! the map and from the coarser level, and the merged map between them, the largest of the pyramid, need not be saved.
//! Nor is its gradient made: upsampling and then smoothing is one transposed convolution of 4 × 4 taps, with 4/9 of the
//! arithmetic.

use ebbtide_autograd::{Call, ConvEpilogue, ConvOptions, Saved, Slots, TapeEntry, Tensor};
use ebbtide_device::kernels::{ConvSettings, ConvWeightGrad};

use super::Level;

/// The products of weights cost as much as `channels` pixels do, and some launches. This many times as many repay them.
const MIN_PIXELS_A_CHANNEL: usize = 512;

/// Whether [`record`] can take this level, and is less work than the tape's own way.
pub(super) fn pays(map: &Tensor, coarser: &Tensor, level: &Level) -> bool {
    let ([images, inputs, height, width], [_, channels, rows, columns]) = (map.dims(), coarser.dims());
    let can = !map.is_tracked() && [height, width] == [2 * rows, 2 * columns];
    can && level.smooth.is_tracked() && inputs <= channels && images * height * width >= MIN_PIXELS_A_CHANNEL * channels
}

/// Puts `output`, which was made off the tape, on it. Saves the map, the coarser merged level and the weights.
#[track_caller]
pub(super) fn record(output: Tensor, map: &Tensor, coarser: &Tensor, level: &Level) -> Tensor {
    let Level { lateral, lateral_bias, smooth, smooth_bias } = level;
    let entry = TapeEntry::new([coarser, lateral, lateral_bias, smooth, smooth_bias]);
    let (map, coarser, weights) = (map.save(), coarser.save(), [lateral, lateral_bias, smooth].map(Tensor::save));
    entry.record(output, move |dy, slots| {
        let (dy, [lateral, lateral_bias, smooth]) = (dy.channels_last(), weights.map(Saved::take));
        let ([_, inputs, ..], [channels, ..]) = (lateral.dims::<4>(), smooth.dims::<4>());
        add_channel_sums(slots, 4, &dy);
        let through_lateral = weight_grad(&dy, &map.take(), [channels, inputs, 3, 3], 1, 1);
        slots.add(1, weight_grad(&smooth, &through_lateral, [channels, inputs, 1, 1], 1, 0));

        // The lateral bias is the same at every pixel, so it may as well be added before the upsampling.
        let biased = coarser.take() + lateral_bias.reshape([channels, 1, 1]);
        let through_upsampling = weight_grad(&biased, &dy, [channels, channels, 4, 4], 2, 1);
        drop(biased);
        let taps = Tensor::from_slice(&taps_that_meet(), [9, 16], dy.device()).cast(dy.dtype());
        let pairs = channels * channels;
        let upsampled = through_upsampling.transpose(0, 1).reshape([pairs, 16]).matmul(taps.clone().transpose(0, 1));
        let residual = Some(upsampled.reshape(smooth.shape()));
        slots.add(
            3,
            through_lateral.conv2d_fused(lateral, ConvOptions::new(), ConvEpilogue { residual, ..Default::default() }),
        );

        let widened = smooth.reshape([pairs, 9]).matmul(taps).reshape([channels, channels, 4, 4]).transpose(0, 1);
        let for_coarser = dy.conv2d(widened, None, ConvOptions::new().stride(2).padding(1));
        add_channel_sums(slots, 2, &for_coarser);
        slots.add(0, for_coarser);
    })
}

/// `[3 × 3, 4 × 4]`: 1 where a smoothing tap reads a coarser pixel, for each of the finer pixels around that one.
fn taps_that_meet() -> [f32; 9 * 16] {
    let meets = |tap: usize, place: usize| (tap + place) / 2 == 1;
    std::array::from_fn(|at| f32::from(meets(at / 16 / 3, at % 16 / 4) && meets(at / 16 % 3, at % 4)))
}

/// A bias's gradient. The shift of a frozen norm wants none.
fn add_channel_sums(slots: &mut Slots<'_>, bias: usize, map: &Tensor) {
    if slots.wants(bias) {
        slots.add(bias, map.clone().sum([0, 2, 3]));
    }
}

fn weight_grad(dy: &Tensor, x: &Tensor, shape: [usize; 4], stride: usize, padding: usize) -> Tensor {
    let (device, [dy, x]) = (dy.device(), [dy, x].map(|map| map.clone().channels_last()));
    let (stride, padding) = ([1, stride, stride], [0, padding, padding]);
    let settings = ConvSettings { stride, padding, dilation: [1; 3], groups: 1, tf32: device.tf32() };
    Call::new(device, ConvWeightGrad { settings }).inputs([&dy, &x]).output_channels_last(shape, dy.dtype()).run()
}
