use ebbtide_device::kernels::ConvSettings;

use super::sides::{Sides, all_sides, reach, triple};
use crate::Tensor;

/// How a convolution steps over an input of `N` sides. By default the stride, the dilation and the groups are 1, and
/// there is no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions<const N: usize = 2> {
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    output_padding: [usize; N],
    pub(super) groups: usize,
}

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        Self { stride: [1; N], padding: [0; N], dilation: [1; N], output_padding: [0; N], groups: 1 }
    }
}

impl<const N: usize> ConvOptions<N> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// Zeros on each side.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self { padding: padding.into().0, ..self }
    }

    /// The distance between a window's taps.
    pub fn dilation(self, dilation: impl Into<Sides<N>>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Cuts the input's and the output's channels into so many groups, and joins each only to its own. With a group for
    /// each input channel, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Positions that a transposed convolution adds at the end of each side, fewer than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl Into<Sides<N>>) -> Self {
        Self { output_padding: output_padding.into().0, ..self }
    }

    pub(super) fn divides(self, channels: usize) -> bool {
        self.groups > 0 && channels.is_multiple_of(self.groups)
    }

    pub(super) fn has_output_padding(self) -> bool {
        self.output_padding != [0; N]
    }

    pub(super) fn has_valid_output_padding(self) -> bool {
        (0..N).all(|axis| self.output_padding[axis] < self.stride[axis].max(self.dilation[axis]).max(1))
    }

    /// How many times a window fits along each side, unless it does not fit at all.
    pub(super) fn output_sides(self, input: [usize; N], window: [usize; N]) -> Option<[usize; N]> {
        all_sides(|axis| {
            let padded = input[axis].checked_add(self.padding[axis].checked_mul(2)?)?;
            let room = padded.checked_sub(reach(window[axis], self.dilation[axis])?)?;
            Some(room.checked_div(self.stride[axis])? + 1)
        })
    }

    /// The same for a transposed convolution.
    pub(super) fn transposed_sides(self, input: [usize; N], window: [usize; N]) -> Option<[usize; N]> {
        all_sides(|axis| {
            let last = input[axis].checked_sub(1).filter(|_| self.stride[axis] > 0)?.checked_mul(self.stride[axis])?;
            let whole = last.checked_add(reach(window[axis], self.dilation[axis])?)?;
            let side = whole.checked_add(self.output_padding[axis])?.checked_sub(self.padding[axis].checked_mul(2)?)?;
            (side > 0).then_some(side)
        })
    }

    pub(super) fn settings_for(self, x: &Tensor) -> ConvSettings {
        let (stride, padding, dilation) = (triple(self.stride, 1), triple(self.padding, 0), triple(self.dilation, 1));
        ConvSettings { stride, padding, dilation, groups: self.groups, tf32: x.device().tf32() }
    }
}
