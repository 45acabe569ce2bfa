use std::ops::Range;

use ebbtide_device::{
    DType, Device, Layout, Shape, bf16, f16,
    kernels::{Distribution, Map, MapOp, Random, RandomIntegers},
};

use crate::{Call, Generator, Tensor};

/// No finite value of `dtype` is larger in size.
fn greatest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => bf16::MAX.into(),
        _ => f32::MAX.into(),
    }
}

impl Tensor {
    /// One value everywhere. A finite one stays finite: past the end of `dtype` it becomes that end.
    #[track_caller]
    pub fn full(shape: impl Into<Shape>, value: f64, dtype: DType, device: &Device) -> Self {
        Self::filled(Layout::contiguous(shape.into()), value, dtype, device)
    }

    /// Zeros.
    #[track_caller]
    pub fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Self {
        Self::full(shape, 0.0, dtype, device)
    }

    /// Ones.
    #[track_caller]
    pub fn ones(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Self {
        Self::full(shape, 1.0, dtype, device)
    }

    /// The integers of `range` along one axis, [`cast`](Self::cast) to `dtype`.
    #[track_caller]
    pub fn arange(range: Range<i32>, dtype: DType, device: &Device) -> Self {
        let layout = Layout::contiguous([range.len()].into());
        Self::generated(MapOp::Count { start: range.start }, layout, DType::I32, device).cast(dtype)
    }

    /// Zeros whose shape reads NCHW and which lie channels-last.
    #[track_caller]
    pub fn zeros_channels_last(shape: [usize; 4], dtype: DType, device: &Device) -> Self {
        Self::filled(Layout::channels_last(shape.into()), 0.0, dtype, device)
    }

    /// Zeros of this tensor's shape, dtype, device and order of axes in memory.
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        Self::filled(self.layout().packed(), 0.0, self.dtype(), self.device())
    }

    /// `f32` values drawn evenly from `low` to `high`.
    #[track_caller]
    pub fn uniform(shape: impl Into<Shape>, low: f32, high: f32, generator: &mut Generator, device: &Device) -> Self {
        let distribution = Distribution::Uniform { low, high };
        Self::random(shape.into(), distribution, generator, device)
    }

    /// `f32` values drawn from a normal distribution.
    #[track_caller]
    pub fn normal(shape: impl Into<Shape>, mean: f32, std: f32, generator: &mut Generator, device: &Device) -> Self {
        let distribution = Distribution::Normal { mean, std };
        Self::random(shape.into(), distribution, generator, device)
    }

    /// `i32` values drawn evenly from `range`.
    #[doc(alias = "randint")]
    #[track_caller]
    pub fn random_integers(
        shape: impl Into<Shape>,
        range: Range<i32>,
        generator: &mut Generator,
        device: &Device,
    ) -> Self {
        assert!(!range.is_empty(), "random_integers: the range {range:?} is empty");
        let kernel =
            RandomIntegers { seed: generator.next_u64(), low: range.start, span: range.end.abs_diff(range.start) };
        Call::new(device, kernel).output(shape, DType::I32).run()
    }

    #[track_caller]
    pub(super) fn filled(layout: Layout, value: f64, dtype: DType, device: &Device) -> Self {
        // An infinity in place of a mask's -1e9 would turn the softmax of a row that is all masked into NaN.
        let value = if value.is_finite() { value.clamp(-greatest(dtype), greatest(dtype)) } else { value };
        let filled = Self::generated(MapOp::Fill(value), layout, dtype, device);
        // A number joins its readers' kernels. A tensor that is asked for by its size takes its memory at once.
        if filled.count() > 1 {
            drop(filled.value.buffer());
        }
        filled
    }

    /// The result of an elementwise op without operands.
    #[track_caller]
    pub(super) fn generated(op: MapOp, layout: Layout, dtype: DType, device: &Device) -> Self {
        Call::new(device, Map { op, in_place: None }).output_with_layout(layout, dtype).defer()
    }

    #[track_caller]
    fn random(shape: Shape, distribution: Distribution, generator: &mut Generator, device: &Device) -> Self {
        Call::new(device, Random { seed: generator.next_u64(), distribution }).output(shape, DType::F32).run()
    }
}
