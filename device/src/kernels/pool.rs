//! Windows over maps. Pairs are height, width, and the output's shape gives its size.

#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// At most 2³⁰ positions in all, and 256 in max pooling.
    pub size: [usize; 2],
    pub stride: [usize; 2],
    /// At most half of the size.
    pub padding: [usize; 2],
}

/// `x` → `y` and, if there is a second output, a `u8` map of the winner's position `row * width + column` in each
/// window. The first of equals wins, a NaN wins over numbers, and padding never wins.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool(pub Window);

/// `dy`, the winners → `dx`.
#[derive(Clone, Copy, Debug)]
pub struct MaxPoolBackward(pub Window);

/// `x` → `y`. Padding counts as zeros.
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
