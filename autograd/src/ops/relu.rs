//! The way back through a ReLU, from its output or from one bit an element.

use ebbtide_device::{
    DType, Layout,
    kernels::{ApplySigns, MapOp},
};

use super::second_order::through_slope;
use crate::{
    Call, TapeEntry, Tensor,
    recompute::{Kept, SignsSave, View},
};

/// What a ReLU's rule saves: its output, until nothing else keeps that, and then only where it is positive.
#[derive(Clone)]
pub(crate) struct SavedRelu {
    save: SignsSave,
    view: View,
    dtype: DType,
}

impl SavedRelu {
    /// `output` fills its buffer, as a kernel's result does.
    #[track_caller]
    pub fn new(output: &Tensor) -> Self {
        let save = match output.has_excess_precision() {
            // It passes its precision on to the gradient, which bits would not.
            true => SignsSave::whole(&output.value),
            false => SignsSave::new(&output.value, output.dtype),
        };
        Self { save, view: output.view, dtype: output.dtype }
    }

    /// The gradient from before the ReLU. It is on the tape if `dy` is, so it serves second-order rules too.
    pub fn pass_back(self, dy: Tensor) -> Tensor {
        match self.save.restore() {
            Kept::Output(y) => {
                through_slope(MapOp::ReluBackward, dy, Tensor::new(y, self.view).standing_for(self.dtype))
            }
            Kept::Signs(signs) => {
                let layout = Layout::contiguous([self.view.layout.shape.count().div_ceil(8)].into());
                through_signs(dy, Tensor::new(signs, View { dtype: DType::U8, layout }), self.view.layout)
            }
        }
    }
}

/// `dy` where an output that lay in `layout` was positive, and 0 elsewhere. Saves the signs.
fn through_signs(dy: Tensor, signs: Tensor, layout: Layout) -> Tensor {
    let (entry, dtype) = (TapeEntry::new([&dy]), dy.dtype());
    // The order of later sums follows the layout, so the result lies as that of an elementwise op would.
    let result = if dy.layout().is_broadcast() { layout } else { dy.layout().packed() };
    let dy = dy.unrounded().to_layout(layout);
    let (in_place, stored) = (dy.can_overwrite(), dy.dtype());
    let call = Call::new(dy.device(), ApplySigns { in_place });
    let dx = call.operands_and_output([dy], in_place.then_some(0), layout, stored).input(&signs).run();
    let dx = dx.to_layout(result).standing_for(dtype);
    let Some(signs) = entry.save_for(0, &signs) else { return dx };
    entry.record_differentiable(dx, move |gradient, slots| slots.add(0, through_signs(gradient, signs.take(), layout)))
}
