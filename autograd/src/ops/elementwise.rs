use ebbtide_device::{
    DType, Layout,
    kernels::{Map, MapOp},
};

use crate::{Call, Tensor};

/// Applies `op` to broadcast operands, off the tape. It overwrites one of them if it can, and otherwise lays the
/// result out like the first that has its whole shape. The result has excess precision if an operand with as many elements has.
#[track_caller]
pub(crate) fn map<const N: usize>(op: MapOp, operands: [Tensor; N], dtype: DType) -> Tensor {
    let shape = operands.iter().try_fold(operands[0].shape(), |shape, operand| shape.broadcast(&operand.shape()));
    let Some(shape) = shape else { panic!("{op:?}: the shapes do not broadcast: {operands:?}") };
    let is_whole = |operand: &Tensor| operand.shape() == shape && !operand.layout().is_broadcast();
    let layout = operands.iter().find(|operand| is_whole(operand)).map(|operand| operand.layout().packed());
    let layout = layout.unwrap_or(Layout::contiguous(shape));
    let keeps_excess =
        operands.iter().any(|x| x.has_excess_precision() && x.dtype() == dtype && x.count() == shape.count());
    let (operands, stored) = (operands.map(Tensor::unrounded), if keeps_excess { DType::F32 } else { dtype });
    // The result's layout must not depend on who else holds an operand: it decides the order of later sums.
    let is_spare = |spare: &Tensor| spare.dtype() == stored && spare.layout().matches(&layout) && spare.can_overwrite();
    let in_place = operands.iter().position(is_spare);

    let call = Call::new(operands[0].device(), Map { op, in_place });
    let broadcast = operands.map(|operand| {
        let layout = operand.layout().broadcast_to(shape).expect("the shape came from broadcasting");
        operand.with_layout(layout)
    });
    call.operands_and_output(broadcast, in_place, layout, stored).run().standing_for(dtype)
}
