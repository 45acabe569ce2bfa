//! What launchers assert of their arrays. A failure is a bug in an op, which would otherwise corrupt memory.

use ebbtide_device::{Array, CudaArg, DType};

/// Exactly `N` inputs or outputs.
#[track_caller]
pub(super) fn exactly<const N: usize>(arrays: &[Array]) -> &[Array; N] {
    match arrays.try_into() {
        Ok(arrays) => arrays,
        Err(_) => panic!("a kernel expected {N} arrays, got {arrays:?}"),
    }
}

#[track_caller]
pub(super) fn row_major(array: &Array, dtype: DType, shape: &[usize]) {
    assert!(
        array.dtype == dtype && *array.shape == *shape && array.is_contiguous(),
        "a kernel expected row-major {dtype} {shape:?}, got {array:?}"
    );
}

/// The `float*` argument for a row-major `f32` array of this shape.
#[track_caller]
pub(super) fn f32_pointer(array: &Array, shape: &[usize]) -> CudaArg<'static> {
    row_major(array, DType::F32, shape);
    array.address.into()
}

/// The shape of a row-major array of floats.
#[track_caller]
pub(super) fn floats<const N: usize>(array: &Array) -> [usize; N] {
    assert!(array.dtype.is_float() && array.is_contiguous(), "a kernel expected row-major floats, got {array:?}");
    array.dims()
}

/// The NCHW shape of a channels-last array of floats.
#[track_caller]
pub(super) fn float_map(array: &Array) -> [usize; 4] {
    assert!(array.dtype.is_float() && array.is_channels_last(), "a kernel expected a map of floats, got {array:?}");
    array.dims()
}

/// The same for a map of one to three sides, as a volume.
#[track_caller]
pub(super) fn float_volume(array: &Array) -> [usize; 5] {
    assert!(array.dtype.is_float() && array.is_channels_last(), "a kernel expected a map of floats, got {array:?}");
    array.shape.as_volume()
}

/// `array` has this dtype, and the shape and layout of `model`.
#[track_caller]
pub(super) fn laid_out_like(array: &Array, dtype: DType, model: &Array) {
    assert!(
        array.dtype == dtype && array.layout().matches(&model.layout()),
        "a kernel expected {dtype} laid out like {model:?}, got {array:?}"
    );
}

/// `array` can be read as flat.
#[track_caller]
pub(super) fn dense(array: &Array) {
    assert!(array.layout().is_dense(), "a kernel expected an array without gaps or repeats, got {array:?}");
}
