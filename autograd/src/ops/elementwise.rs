use ebbtide_device::{
    DType, Layout,
    kernels::{Map, MapOp},
};

use crate::{Call, Tensor, recompute::View};

/// Applies `op` to broadcast operands, off the tape. The result lies like the first that has its whole shape, and has
/// excess precision if an operand with as many elements has.
#[track_caller]
pub(crate) fn map<const N: usize>(op: MapOp, operands: [Tensor; N], dtype: DType) -> Tensor {
    let shape = operands.iter().try_fold(operands[0].shape(), |shape, operand| shape.broadcast(&operand.shape()));
    let Some(shape) = shape else { panic!("{op:?}: the shapes do not broadcast: {operands:?}") };
    let is_whole = |operand: &Tensor| operand.shape() == shape && !operand.layout().is_broadcast();
    let layout = operands.iter().find(|operand| is_whole(operand)).map(|operand| operand.layout().packed());
    let layout = layout.unwrap_or_else(|| Layout::contiguous(shape));
    let keeps_excess =
        operands.iter().any(|x| x.has_excess_precision() && x.dtype() == dtype && x.count() == shape.count());
    let (mut operands, stored) = (operands.map(Tensor::unrounded), if keeps_excess { DType::F32 } else { dtype });
    let result = match into_product(op, &mut operands, &layout, stored) {
        Some(product) => product,
        None => map_into(op, operands, layout, stored),
    };
    result.standing_for(dtype)
}

/// Like [`map`], in a given dense layout, for operands without excess precision.
#[track_caller]
pub(super) fn map_into<const N: usize>(op: MapOp, operands: [Tensor; N], layout: Layout, dtype: DType) -> Tensor {
    let mut call = Call::new(operands[0].device(), Map { op, in_place: None });
    for operand in operands {
        let broadcast = operand.layout().broadcast_to(layout.shape).expect("the shape came from broadcasting");
        call = call.take_input(operand.with_layout(broadcast));
    }
    call.output_with_layout(layout, dtype).defer()
}

/// The result, if an operand is a matrix product that has yet to run and can take the op in.
fn into_product(op: MapOp, operands: &mut [Tensor], layout: &Layout, dtype: DType) -> Option<Tensor> {
    let is_like_result = |x: &Tensor| x.dtype() == dtype && x.layout().matches(layout) && x.fills_buffer();
    let product = match (op, operands) {
        (MapOp::Affine { scale, shift: 0.0 }, [x]) if is_like_result(x) => x.value.scale_product(scale).then_some(x)?,
        (MapOp::Add, [a, b]) if a.device() == b.device() => {
            let takes_first = a.value.is_open_product() && b.value.is_adapter() && !a.value.is_adapter();
            let (product, addend) = if b.value.is_open_product() && !takes_first { (b, a) } else { (a, b) };
            let fits = product.value.is_open_product() && is_like_result(product) && is_like_result(addend);
            let (value, other) = (&mut product.value, &addend.value);
            (fits && (value.adapt_product(other) || value.add_to_product(other))).then_some(())?;
            product.checks = product.checks.join(&addend.checks);
            product
        }
        _ => return None,
    };
    Some(Call::result(product.value.clone(), View { dtype, layout: *layout }, product.checks.clone()))
}
