//! What cuDNN and cuBLASLt leave undone, as elementwise passes over their output.

use ebbtide_device::{
    Array, CudaCall, Result,
    kernels::{Map, MapOp},
};

use super::map::run_one;

pub(crate) fn fill_with_zeros(output: &Array, call: &CudaCall<'_>) -> Result<()> {
    run_one(Map { op: MapOp::Fill(0.0), in_place: None }, &[], output, call)
}

pub(crate) fn copy(input: Array, output: &Array, call: &CudaCall<'_>) -> Result<()> {
    run_one(Map { op: MapOp::Copy, in_place: None }, &[input], output, call)
}

/// `output = relu?(output + terms)`
pub(crate) fn add_then_relu(output: &Array, terms: &[Array], relu: bool, call: &CudaCall<'_>) -> Result<()> {
    let update = |op, inputs: &[Array]| run_one(Map { op, in_place: Some(0) }, inputs, output, call);
    terms.iter().try_for_each(|&term| update(MapOp::Add, &[term]))?;
    if relu { update(MapOp::Relu, &[]) } else { Ok(()) }
}

/// `output` becomes zero where `by` is not positive.
pub(crate) fn gate(output: &Array, by: Array, call: &CudaCall<'_>) -> Result<()> {
    run_one(Map { op: MapOp::ReluBackward, in_place: Some(0) }, &[by], output, call)
}

/// [`add_then_relu`] for channels-last maps, where each pixel of `term` serves 2 × 2 of `output`.
pub(crate) fn add_upsampled_then_relu(
    mut output: Array,
    mut term: Array,
    relu: bool,
    call: &CudaCall<'_>,
) -> Result<()> {
    let [images, channels, height, width] = term.dims();
    assert!(output.shape == [images, channels, 2 * height, 2 * width], "{term:?} is not half of {output:?}");
    let (shape, row) = ([images * height, 2, width, 2, channels].into(), width * channels);
    (output.shape, output.strides) = (shape, [4 * row, 2 * row, 2 * channels, channels, 1].into());
    (term.shape, term.strides) = (shape, [row, 0, channels, 0, 1].into());
    add_then_relu(&output, &[term], relu, call)
}

/// A bias with the shape of `output`, which runs along `axis` and repeats along the others.
pub(crate) fn spread(mut bias: Array, output: &Array, axis: usize) -> Array {
    bias.shape = output.shape;
    bias.strides = (0..output.shape.len()).map(|other| usize::from(other == axis)).collect();
    bias
}
