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

/// A bias with the shape of `output`, which runs along `axis` and repeats along the others.
pub(crate) fn spread(mut bias: Array, output: &Array, axis: usize) -> Array {
    bias.shape = output.shape;
    bias.strides = (0..output.shape.len()).map(|other| usize::from(other == axis)).collect();
    bias
}
