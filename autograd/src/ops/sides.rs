//! The sides of a map: a length, or a height and a width, or a depth, a height and a width.

use ebbtide_device::{Layout, Shape};

use crate::Tensor;

/// A number for each of a map's `N` sides. One number converts to all of them. `Pair` is its name for a height and a
/// width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sides<const N: usize = 2>(pub [usize; N]);

impl<const N: usize> From<usize> for Sides<N> {
    fn from(all: usize) -> Self {
        Self([all; N])
    }
}

impl<const N: usize> From<[usize; N]> for Sides<N> {
    fn from(sides: [usize; N]) -> Self {
        Self(sides)
    }
}

impl<const N: usize> Sides<N> {
    /// How a map of so many sides is written in a message.
    #[doc(hidden)]
    pub const MAP: &str = ["[N, C, L]", "[N, C, H, W]", "[N, C, D, H, W]"][N - 1];
}

/// Depth, height and width, as kernels take them.
pub(super) fn triple<const N: usize>(sides: [usize; N], absent: usize) -> [usize; 3] {
    let mut triple = [absent; 3];
    triple[3 - N..].copy_from_slice(&sides);
    triple
}

pub(super) fn map_shape(images: usize, channels: usize, sides: &[usize]) -> Shape {
    [images, channels].iter().chain(sides).copied().collect()
}

/// The shape under which one value for each channel broadcasts against a map of this rank.
pub(super) fn channel_shape(channels: usize, rank: usize) -> Shape {
    (1..rank).map(|axis| if axis == 1 { channels } else { 1 }).collect()
}

/// `side(axis)` for each axis, if all have one.
pub(super) fn all_sides<const N: usize>(side: impl Fn(usize) -> Option<usize>) -> Option<[usize; N]> {
    (0..N).try_fold([0; N], |mut sides, axis| {
        sides[axis] = side(axis)?;
        Some(sides)
    })
}

/// The positions that a window spans, unless it is empty or has no dilation.
pub(super) fn reach(taps: usize, dilation: usize) -> Option<usize> {
    taps.checked_sub(1).filter(|_| dilation > 0)?.checked_mul(dilation)?.checked_add(1)
}

/// The shape `[N, C, H, W]` under which norms see `[N, C, …]`. It is a view of a channels-last tensor.
pub(super) fn as_images(shape: Shape) -> Shape {
    if shape.len() == 4 { shape } else { [shape[0], shape[1], 1, shape[2..].iter().product()].into() }
}

impl Tensor {
    /// The images, the channels and the sides.
    #[track_caller]
    pub(super) fn expect_map<const N: usize>(&self, op: &str) -> (usize, usize, [usize; N]) {
        let shape = self.shape();
        assert!(
            shape.len() == N + 2 && self.dtype().is_float(),
            "{op} needs a float {}, got {self:?}",
            Sides::<N>::MAP
        );
        (shape[0], shape[1], std::array::from_fn(|side| shape[2 + side]))
    }

    /// The images and the channels of `[N, C, …]`, with any number of sides.
    #[track_caller]
    pub(super) fn expect_channel_axis(&self, op: &str) -> [usize; 2] {
        assert!(self.shape().len() >= 2 && self.dtype().is_float(), "{op} needs a float [N, C, …], got {self:?}");
        [self.shape()[0], self.shape()[1]]
    }

    /// [`channels_last`](Self::channels_last), for a matrix too.
    #[track_caller]
    pub(super) fn channels_innermost(self) -> Self {
        let layout = Layout::channels_last(self.shape());
        self.to_layout(layout)
    }
}
