//! Excess precision: a 16-bit tensor whose values are stored in `f32`.
//!
//! A sum or a log-probability needs more than 16 bits, so PyTorch's autocast gives them as `f32` and lets any op mix
//! dtypes. Here ops never mix dtypes, so the result keeps its input's dtype and puts off the rounding. Views, lookups,
//! reductions, elementwise ops, `cat`, casts and reads use the stored values. For any other op, `Call` rounds them first.
//! Gradients have it too: those of such tensors, and the long sums of `tape/slots.rs`.

use ebbtide_device::DType;

use crate::Tensor;

impl Tensor {
    #[doc(hidden)]
    pub fn has_excess_precision(&self) -> bool {
        self.dtype != self.view.dtype
    }

    /// As a tensor of the dtype that its values are stored in, off the tape.
    pub(crate) fn unrounded(self) -> Self {
        Self { dtype: self.view.dtype, edge: None, ..self }
    }

    /// Undoes `unrounded`: an `f32` tensor stands for one of `dtype`.
    #[doc(hidden)]
    pub fn standing_for(self, dtype: DType) -> Self {
        debug_assert!(dtype == self.view.dtype || (dtype.is_float() && self.view.dtype == DType::F32));
        Self { dtype, ..self }
    }

    /// Without excess precision. If that takes a copy, it is off the tape.
    #[track_caller]
    pub(crate) fn rounded(self) -> Self {
        let (dtype, layout) = (self.dtype, self.layout().packed());
        if self.has_excess_precision() { self.copy_as(dtype, layout) } else { self }
    }
}
