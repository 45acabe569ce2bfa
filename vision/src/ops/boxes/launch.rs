//! The checks and conversions that the box kernels share.

use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{Array, CudaArg, DType, Device, HostInput, HostOutput, Kernel};

use super::Quad;

/// The channels of an RPN head's map: the objectness of each ratio, then four deltas for each, then one unused.
pub const HEAD_CHANNELS: usize = 16;
/// The anchors of a pixel.
pub const RATIOS: usize = 3;

/// 0 for a missing axis, which the check of the whole shape then reports.
pub fn size_of_axis(tensor: &Tensor, axis: usize) -> usize {
    tensor.shape().get(axis).copied().unwrap_or(0)
}

/// Panics unless an argument of `op` has this shape and one of these dtypes.
#[track_caller]
pub fn check(op: &str, what: &str, tensor: &Tensor, dtypes: &[DType], shape: &[usize]) {
    if !dtypes.contains(&tensor.dtype()) || tensor.shape()[..] != *shape {
        let dtypes = dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        panic!("{op}: {what} must be {dtypes} {shape:?}, not {} {:?}", tensor.dtype(), tensor.shape());
    }
}

/// Panics if a size that `op` was given is past its limit.
#[track_caller]
pub fn check_limit(op: &str, what: &str, size: usize, limit: usize) {
    assert!(size <= limit, "{op}: {what} must be at most {limit}, not {size}");
}

/// A [`check`]ed argument, row-major and off the tape.
#[track_caller]
pub fn dense(op: &str, what: &str, tensor: &Tensor, dtypes: &[DType], shape: &[usize]) -> Tensor {
    check(op, what, tensor, dtypes, shape);
    tensor.clone().detach().contiguous()
}

/// Runs a kernel that makes new row-major outputs.
#[track_caller]
pub fn run<const N: usize>(
    device: &Device,
    kernel: impl Kernel,
    inputs: &[&Tensor],
    outputs: [(DType, &[usize]); N],
) -> [Tensor; N] {
    let mut call = Call::new(device, kernel).inputs(inputs.iter().copied());
    for (dtype, shape) in outputs {
        call = call.output(shape, dtype);
    }
    call.run_array()
}

/// The address of a row-major array of this dtype and shape. Boxes are read 16 bytes at a time, so it is aligned.
#[track_caller]
pub fn address(array: &Array, dtype: DType, shape: &[usize]) -> u64 {
    assert!(array.dtype == dtype && array.shape[..] == *shape, "expected {dtype} {shape:?}, got {array:?}");
    let aligned = shape.last() != Some(&4) || array.address.is_multiple_of(16);
    assert!(array.count() == 0 || (array.is_contiguous() && aligned), "expected a dense array, got {array:?}");
    array.address
}

/// An [`address`] as a kernel's argument.
#[track_caller]
pub fn pointer(array: &Array, dtype: DType, shape: &[usize]) -> CudaArg<'static> {
    address(array, dtype, shape).into()
}

/// A pointer to nothing, for an input that was left out.
pub const NULL: CudaArg<'static> = CudaArg::U64(0);

/// The pixels in one image of an RPN head's map.
#[track_caller]
pub fn head_pixels(head: &Array, images: usize) -> usize {
    let [count, channels, height, width] = head.dims();
    let dense = head.dtype.is_float() && (head.count() == 0 || head.is_channels_last());
    assert!(count == images && channels == HEAD_CHANNELS && dense, "expected an RPN head's map, got {head:?}");
    height * width
}

pub fn quads<'a>(input: &HostInput<'a>) -> &'a [Quad] {
    input.slice().as_chunks().0
}

pub fn quads_mut<'a>(output: &'a mut HostOutput<'_>) -> &'a mut [Quad] {
    output.slice().as_chunks_mut().0
}

/// The list of one image, or of one group, among lists of equal length.
pub fn list<T>(lists: &[T], index: usize, length: usize) -> &[T] {
    &lists[index * length..][..length]
}

/// A count that was read from memory, within the length of its list.
pub fn within(count: i32, length: usize) -> usize {
    (count.max(0) as usize).min(length)
}

/// An index that was read from memory, unless it is padding or past the end.
pub fn position(index: i32, length: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < length)
}
