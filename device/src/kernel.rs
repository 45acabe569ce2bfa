use std::any::Any;

use crate::{CudaCall, DType, Error, HostInput, HostOutput, Layout, Result, Shape};

/// One computation on a device, with its settings as fields.
///
/// A kernel is a pure function of its inputs and of the outputs that it updates: a checkpoint keeps it and runs it
/// again. So randomness comes from a seed in a field. New outputs start with arbitrary contents, and a kernel is not
/// run when all of its outputs are empty.
///
/// A kernel can live as long as its outputs do, so large data belongs in an input and not in a field.
///
/// ```
/// # use ebbtide_device::{HostInput, HostOutput, Kernel, Result};
/// struct Floor;
///
/// impl Kernel for Floor {
///     fn name(&self) -> &'static str {
///         "floor"
///     }
///
///     fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
///         let x = inputs[0].to_f32();
///         outputs[0].with_f32(|y| y.iter_mut().zip(x.iter()).for_each(|(y, x)| *y = x.floor()));
///         Ok(())
///     }
/// }
/// ```
pub trait Kernel: Any + Send + Sync {
    /// Names it in errors.
    fn name(&self) -> &'static str;

    /// Scratch bytes that it needs on a GPU. They come from the allocator, and the dry device counts them.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Its multiplications and additions on operands of these shapes, if they outweigh its reads and writes.
    /// A budget weighs this in choosing what to recompute, and profiles show it.
    fn operations(&self, _inputs: &[Shape], _outputs: &[Shape]) -> u64 {
        0
    }

    /// Runs it on the CPU.
    fn cpu(&self, _inputs: &[HostInput<'_>], _outputs: &mut [HostOutput<'_>]) -> Result<()> {
        Err(Error::Unavailable(format!("{} has no CPU kernel", self.name())))
    }

    /// Enqueues it on a CUDA device.
    fn cuda(&self, _call: &CudaCall<'_>) -> Result<()> {
        Err(Error::Unavailable(format!("{} has no CUDA kernel", self.name())))
    }
}

/// An input or output of one launch. Its address holds only for that launch, since blocks move.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Array {
    /// The address of the first element. It means nothing if the array is empty.
    pub address: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape,
    /// The distance between neighbours along each axis, in elements. Zero on a broadcast axis.
    pub strides: Shape,
}

impl Array {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.count()
    }

    /// The shape as an array. Panics on another number of axes.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        match self.shape[..].try_into() {
            Ok(dims) => dims,
            Err(_) => panic!("expected {N} axes, got the shape {:?}", self.shape),
        }
    }

    /// Whether it is row-major without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout().is_row_major() || self.shape.contains(&0)
    }

    /// Whether it has three axes or more, `[N, C, …]`, and lies in memory as `[N, …, C]` without gaps.
    pub fn is_channels_last(&self) -> bool {
        self.shape.len() >= 3 && self.layout().matches(&Layout::channels_last(self.shape))
    }

    #[doc(hidden)]
    pub fn layout(&self) -> Layout {
        Layout { shape: self.shape, strides: self.strides, offset: 0 }
    }
}
