//! Windows over maps. The output's shape gives its size, so the last window may reach past the padding.

use crate::DType;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// The taps along each side: at most 2³⁰ in all.
    pub size: [usize; 3],
    pub stride: [usize; 3],
    /// At most half of the size.
    pub padding: [usize; 3],
    /// The distance between taps. It is 1 for a mean.
    pub dilation: [usize; 3],
    /// Whether the padding counts as zeros in a mean. What lies past the padding never does.
    pub counts_padding: bool,
}

impl Window {
    pub fn taps(&self) -> usize {
        self.size.iter().product()
    }

    /// The positions from the first tap to the last.
    pub fn reach(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// The narrowest that can number the taps.
    pub fn winner_dtype(&self) -> DType {
        if self.taps() <= 256 { DType::U8 } else { DType::I32 }
    }
}

/// `x` → `y` and, if there is a second output, a map of each window's winning tap, numbered in row-major order. The
/// first of equals wins, a NaN wins over numbers, and padding never wins. A window that meets no input gives -∞.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool(pub Window);

/// `dy`, the winners → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct MaxPoolBackward(pub Window);

/// `x` → `y`.
#[derive(Clone, Copy, Debug)]
pub struct AvgPool(pub Window);

/// `dy` → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct AvgPoolBackward(pub Window);

/// `x` → `y`, larger or smaller. Position `i` reads `i * input_size / output_size`, in integers.
#[derive(Clone, Copy, Debug)]
pub struct UpsampleNearest;

/// `dy` → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct UpsampleNearestBackward {
    pub accumulate: bool,
}

super::built_in!(MaxPool, "max pooling");
super::built_in!(MaxPoolBackward, "max pooling's gradient");
super::built_in!(AvgPool, "average pooling");
super::built_in!(AvgPoolBackward, "average pooling's gradient");
super::built_in!(UpsampleNearest, "upsampling");
super::built_in!(UpsampleNearestBackward, "upsampling's gradient");
