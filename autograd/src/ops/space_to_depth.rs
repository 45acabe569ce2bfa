//! Tensor cores want many channels, and a photo has three. A convolution that strides over few channels equals one that
//! does not, over blocks of pixels that are stacked as channels. A patch embedding then has a window of one block.

use ebbtide_device::{Shape, kernels::ConvSettings};

use crate::Tensor;

/// The 16-bit channels that make an aligned pixel.
const ALIGNED_CHANNELS: usize = 8;

/// How a convolution without groups or dilation walks its input.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    stride: [usize; 2],
    padding: [usize; 2],
    /// The height and width of its output.
    count: [usize; 2],
}

impl Windows {
    /// Of a convolution of images with this `output`, if it gains from that.
    pub fn worth_stacking(settings: ConvSettings, x: &Tensor, weight: &Tensor, output: Shape) -> Option<Self> {
        let ([stride, padding, dilation], &[_, _, height, width]) = (settings.planar(), &*output) else { return None };
        let has_blocks = (0..2).all(|axis| stride[axis].is_multiple_of(2) && weight.shape()[2 + axis] >= stride[axis]);
        let is_narrow = x.dtype().size() == 2 && x.count() > 0 && (3..ALIGNED_CHANNELS).contains(&x.shape()[1]);
        let is_plain = settings.groups == 1 && dilation == [1; 2];
        (has_blocks && is_narrow && is_plain).then_some(Self { stride, padding, count: [height, width] })
    }

    /// The input and the weight of the same convolution with no stride and no padding.
    #[track_caller]
    pub fn stack(&self, x: Tensor, weight: Tensor) -> [Tensor; 2] {
        let taps = [0, 1].map(|axis| weight.shape()[2 + axis].div_ceil(self.stride[axis]));
        let blocks = [0, 1].map(|axis| self.count[axis] - 1 + taps[axis]);
        [self.stacked(x, self.padding, blocks), self.stacked(weight, [0; 2], taps)]
    }

    /// So many `blocks` of the map, after `before` zeros, and with zeros past its end.
    #[track_caller]
    fn stacked(&self, mut map: Tensor, before: [usize; 2], blocks: [usize; 2]) -> Tensor {
        let ([count, channels, ..], [height, width]) = (map.dims::<4>(), self.stride);
        let all = channels + usize::from(!(channels * height * width).is_multiple_of(ALIGNED_CHANNELS));
        let mut widths = [(0, 0), (0, all - channels), (0, 0), (0, 0)];
        for axis in 0..2 {
            let side = blocks[axis] * self.stride[axis];
            let before = before[axis].min(side);
            let kept = map.shape()[2 + axis].min(side - before);
            map = map.narrow(2 + axis, 0, kept);
            widths[2 + axis] = (before, side - before - kept);
        }
        let cut = map.pad(widths, 0.0).reshape([count, all, blocks[0], height, blocks[1], width]);
        let stacked = cut.permute([0, 2, 4, 1, 3, 5]).reshape([count, blocks[0], blocks[1], all * height * width]);
        stacked.permute([0, 3, 1, 2])
    }
}
