use ebbtide_device::{Shape, kernels::Window};

use super::sides::{Sides, all_sides, map_shape, reach, triple};
use crate::Tensor;

/// A GPU counts a window's positions in an `i32`.
const MAX_POSITIONS: usize = 1 << 30;

/// A pooling window of `N` sides. By default its stride is its size, and there is no padding.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PoolOptions<const N: usize = 2> {
    size: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    ceil_mode: bool,
    count_include_pad: bool,
}

impl<const N: usize> PoolOptions<N> {
    /// A window of this size.
    pub fn new(size: impl Into<Sides<N>>) -> Self {
        let Sides(size) = size.into();
        Self { size, stride: size, padding: [0; N], dilation: [1; N], ceil_mode: false, count_include_pad: true }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Sides<N>>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// Padding on each side, at most half of the window.
    pub fn padding(self, padding: impl Into<Sides<N>>) -> Self {
        Self { padding: padding.into().0, ..self }
    }

    /// The distance between a window's taps, for max pooling only.
    pub fn dilation(self, dilation: impl Into<Sides<N>>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Whether to keep a last window that reaches past the padding, if it starts before the input ends. By default it
    /// is dropped.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether the padding counts as zeros in a mean, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    pub(super) fn window(self) -> Window {
        let [size, stride, dilation] = [self.size, self.stride, self.dilation].map(|sides| triple(sides, 1));
        Window { size, stride, padding: triple(self.padding, 0), dilation, counts_padding: self.count_include_pad }
    }

    #[track_caller]
    pub(super) fn output_shape(self, op: &str, x: &Tensor) -> Shape {
        let (n, c, input) = x.expect_map::<N>(op);
        let taps = self.size.into_iter().fold(1, usize::saturating_mul);
        let reaches = all_sides::<N>(|axis| reach(self.size[axis], self.dilation[axis]));
        let is_short = |side: &usize| (1..=MAX_POSITIONS).contains(side);
        let is_valid = is_short(&taps) && self.stride.iter().chain(&self.dilation).all(is_short);
        let Some(reaches) = reaches.filter(|reaches| is_valid && reaches.iter().all(is_short)) else {
            panic!("{op}: a window's positions, its stride and its dilation must be from 1 to 2³⁰: {self:?}")
        };
        let is_padded_less = (0..N).all(|axis| self.padding[axis] <= self.size[axis] / 2);
        assert!(is_padded_less, "{op}: the padding must be at most half of the window's size: {self:?}");
        let count = |axis: usize| {
            let (stride, padding) = (self.stride[axis], self.padding[axis]);
            let slack = if self.ceil_mode { stride - 1 } else { 0 };
            let count = (input[axis] + 2 * padding + slack).checked_sub(reaches[axis])? / stride + 1;
            (input[axis] > 0).then(|| count.min((input[axis] + padding).div_ceil(stride)))
        };
        match all_sides::<N>(count) {
            Some(sides) => map_shape(n, c, &sides),
            None => panic!("{op}: {self:?} does not fit {x:?}"),
        }
    }
}
