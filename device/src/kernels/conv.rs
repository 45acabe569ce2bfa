/// The most that a convolution's plan may take. It is fixed, so that memory does not depend on the card.
pub const CONV_WORKSPACE: usize = 64 << 20;

/// The settings of a cross-correlation of a map `x [N, C, …]` with a map `w [K, C / groups, …]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvSettings {
    pub stride: [usize; 3],
    pub padding: [usize; 3],
    /// The distance between a window's taps.
    pub dilation: [usize; 3],
    /// The channels of `x` and of `y` are each cut into so many runs, and a run of `y` reads only its own of `x`.
    pub groups: usize,
    /// Whether a GPU may round `f32` operands to TF32.
    pub tf32: bool,
}

impl ConvSettings {
    /// The stride, the padding and the dilation, along the height and the width only.
    pub fn planar(self) -> [[usize; 2]; 3] {
        [self.stride, self.padding, self.dilation].map(|[_, rows, columns]| [rows, columns])
    }
}

/// `x`, `w`, then `bias [K]` and `residual` if present → the map `y = relu?(x ⋆ w + residual + bias)`.
///
/// The residual is a map like `y`. On images and without groups it may have half the height and width, and each pixel
/// then serves four.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvForward {
    pub settings: ConvSettings,
    pub bias: bool,
    pub residual: bool,
    pub relu: bool,
}

/// `dy`, `w`, then `x` if gated → `dx`. It is also the forward pass of a transposed convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvDataGrad {
    pub settings: ConvSettings,
    pub accumulate: bool,
    /// Whether `dx`, with what it held before, becomes zero where `x` is not positive: the gradient of a ReLU that made `x`.
    pub gated: bool,
}

/// `dy`, `x` → `dw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvWeightGrad {
    pub settings: ConvSettings,
}

/// Each element of `y` takes a multiplication and an addition for each element of its channel's weights.
fn operations(y: crate::Shape, w: crate::Shape) -> u64 {
    2 * y.count() as u64 * w[1..].iter().product::<usize>() as u64
}

super::built_in!(ConvForward, "a convolution", workspace = CONV_WORKSPACE, operations = |i, o| operations(o[0], i[1]));
super::built_in!(
    ConvDataGrad,
    "a convolution's input gradient",
    workspace = CONV_WORKSPACE,
    operations = |i, _| operations(i[0], i[1])
);
super::built_in!(
    ConvWeightGrad,
    "a convolution's weight gradient",
    workspace = CONV_WORKSPACE,
    operations = |i, o| operations(i[0], o[0])
);
