//! What the ops on a feature pyramid share. `pyramid.cuh` is the GPU's side.

use bytemuck::{Pod, Zeroable};
use ebbtide_autograd::{Call, Slots, Tensor};
use ebbtide_device::{Array, CudaArg, DType, Kernel};

const MAX_LEVELS: usize = 8;
/// With this many channels, a RoI's bins still have 32-bit offsets.
const MAX_CHANNELS: usize = 1 << 16;

/// The shapes of maps that differ only in height and width.
#[derive(Clone, Debug)]
pub(super) struct Pyramid {
    pub(super) images: usize,
    pub(super) channels: usize,
    pub(super) dtype: DType,
    pub(super) sizes: Vec<[usize; 2]>,
}

impl Pyramid {
    #[track_caller]
    pub(super) fn of(op: &str, levels: &[Tensor]) -> Self {
        let alike = |level: &Tensor| {
            let (shape, first) = (level.shape(), &levels[0]);
            shape.len() == 4 && shape[..2] == first.shape()[..2] && level.dtype() == first.dtype()
        };
        assert!(
            (1..=MAX_LEVELS).contains(&levels.len()) && levels.iter().all(alike) && levels[0].dtype().is_float(),
            "{op} takes 1 to {MAX_LEVELS} float maps [N, C, H, W] that differ only in H and W, got {levels:?}"
        );
        let [images, channels, ..] = levels[0].dims::<4>();
        let sizes: Vec<_> = levels.iter().map(|level| [level.shape()[2], level.shape()[3]]).collect();
        assert!(
            (1..=MAX_CHANNELS).contains(&channels)
                && images < 1 << 24
                && sizes.iter().all(|[height, width]| (1..1 << 28).contains(&height.saturating_mul(*width))),
            "{op} takes maps of 1 to {MAX_CHANNELS} channels, 1 to 2^28 pixels and up to 2^24 images, got {levels:?}"
        );
        Self { images, channels, dtype: levels[0].dtype(), sizes }
    }

    fn shape(&self, level: usize) -> [usize; 4] {
        [self.images, self.channels, self.sizes[level][0], self.sizes[level][1]]
    }

    /// The elements in one image of a level.
    pub(super) fn image_len(&self, level: usize) -> usize {
        self.sizes[level][0] * self.sizes[level][1] * self.channels
    }

    /// Where a pixel's channels start within one image of a level.
    pub(super) fn pixel_offset(&self, level: usize, y: usize, x: usize) -> usize {
        (y * self.sizes[level][1] + x) * self.channels
    }

    /// Runs a kernel that adds into the gradients of the levels that want one. `kernel` is told which those are, and gets a
    /// bit for each level whose gradient is new. That holds zeros, unless the kernel `fills` it.
    pub(super) fn add_gradients<K: Kernel>(
        &self,
        slots: &mut Slots<'_>,
        inputs: &[Tensor],
        fills: bool,
        kernel: impl FnOnce(Vec<usize>, i32) -> K,
    ) {
        let wanted: Vec<_> = (0..self.sizes.len()).filter(|&level| slots.wants(level)).collect();
        let partials: Vec<_> = wanted.iter().map(|&level| (level, slots.take(level))).collect();
        let fresh = partials.iter().map(|(level, partial)| i32::from(partial.is_none()) << level).sum();
        let device = inputs[0].device();
        let mut call = Call::new(device, kernel(wanted.clone(), fresh)).inputs(inputs);
        for (level, partial) in partials {
            call = match partial {
                Some(partial) => call.update(partial.channels_last()),
                None if fills => call.output_channels_last(self.shape(level), self.dtype),
                None => call.update(Tensor::zeros_channels_last(self.shape(level), self.dtype, device)),
            };
        }
        for (level, gradient) in wanted.into_iter().zip(call.run_vec()) {
            slots.add(level, gradient);
        }
    }

    /// The kernel argument for `maps`, which are the given `levels`, and the widest access that suits them and the
    /// dense array `other`.
    pub(super) fn for_cuda(
        &self,
        levels: impl ExactSizeIterator<Item = usize>,
        maps: &[Array],
        other: &Array,
    ) -> (CudaPyramid, Access) {
        let mut pyramid = CudaPyramid {
            count: self.sizes.len() as i32,
            images: self.images as i32,
            channels: self.channels as i32,
            dtype: self.dtype.code() as i32,
            ..Zeroable::zeroed()
        };
        for (level, size) in pyramid.levels.iter_mut().zip(&self.sizes) {
            [level.height, level.width] = size.map(|side| side as i32);
        }
        assert!(levels.len() == maps.len() && other.dtype == self.dtype);
        for (level, map) in levels.zip(maps) {
            assert!(map.shape == self.shape(level) && map.dtype == self.dtype && map.is_channels_last());
            pyramid.levels[level].data = map.address;
        }
        let aligned = maps.iter().chain([other]).all(|array| array.address.is_multiple_of(16));
        let access = match self.dtype {
            _ if !aligned || !self.channels.is_multiple_of(8) => Access::Narrow,
            DType::BF16 => Access::WideBF16,
            DType::F16 => Access::WideF16,
            _ => Access::WideF32,
        };
        (pyramid, access)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CudaLevel {
    data: u64,
    height: i32,
    width: i32,
    pub(super) scale: f32,
    pub(super) min_area: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CudaPyramid {
    pub(super) levels: [CudaLevel; MAX_LEVELS],
    count: i32,
    images: i32,
    channels: i32,
    /// The prelude's `F32`, `BF16` or `F16`.
    dtype: i32,
}

impl<'a> From<&'a CudaPyramid> for CudaArg<'a> {
    fn from(pyramid: &'a CudaPyramid) -> Self {
        Self::Struct(bytemuck::bytes_of(pyramid))
    }
}

/// How many channels a GPU thread reads at once. Each way is a function of its own.
#[derive(Clone, Copy)]
pub(super) enum Access {
    WideF32,
    WideBF16,
    WideF16,
    Narrow,
}

impl Access {
    pub(super) fn width(self) -> usize {
        match self {
            Self::WideF32 | Self::WideBF16 | Self::WideF16 => 8,
            Self::Narrow => 1,
        }
    }
}

/// The name that `FOR_EACH_ACCESS` gives to a kernel's variant for an `Access`.
macro_rules! variant {
    ($kernel:literal, $access:expr) => {
        match $access {
            $crate::ops::features::pyramid::Access::WideF32 => concat!($kernel, "_f32x8"),
            $crate::ops::features::pyramid::Access::WideBF16 => concat!($kernel, "_bf16x8"),
            $crate::ops::features::pyramid::Access::WideF16 => concat!($kernel, "_f16x8"),
            $crate::ops::features::pyramid::Access::Narrow => concat!($kernel, "_x1"),
        }
    };
}
pub(super) use variant;

/// `sums += weight * values`, as far as the shorter goes.
pub(super) fn add_scaled(sums: &mut [f32], weight: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}
