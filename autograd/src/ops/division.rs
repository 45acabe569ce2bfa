//! Division that rounds down, as Python's `//` and `%` do.

use ebbtide_device::{DType, kernels::MapOp};

use super::{
    map,
    operand::{Operand, Value, shared_dtype},
};
use crate::{TapeEntry, Tensor};

impl Tensor {
    /// The quotient, rounded down, of any dtype. It leaves the tape. An integer divisor of 0 is an
    /// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange).
    #[track_caller]
    pub fn floor_divide(self, divisor: impl Operand) -> Self {
        let (dtype, divisor) = (self.dtype(), self.divisor("floor_divide", divisor.value()));
        map(MapOp::FloorDiv, [self, divisor], dtype)
    }

    /// What [`floor_divide`](Self::floor_divide) leaves. It has the divisor's sign, unlike Rust's `%`.
    /// Saves both if the divisor's gradient is wanted.
    #[doc(alias = "mod")]
    #[track_caller]
    pub fn remainder(self, divisor: impl Operand) -> Self {
        let (dtype, divisor) = (self.dtype(), self.divisor("remainder", divisor.value()));
        let entry = TapeEntry::new([&self, &divisor]);
        let saved = entry.wants(1).then(|| [self.save(), divisor.save()]);
        entry.record(map(MapOp::Remainder, [self, divisor], dtype), move |dy, slots| {
            if let Some([a, b]) = saved {
                let quotient = map(MapOp::FloorDiv, [a.take(), b.take()], DType::F32);
                slots.add(1, map(MapOp::Mul { scale: -1.0 }, [dy.clone(), quotient], dtype));
            }
            slots.add(0, dy);
        })
    }

    /// A number stays `f32` beside 16-bit floats, as it does in `/`.
    #[track_caller]
    fn divisor(&self, op: &'static str, divisor: Value) -> Self {
        if let Value::Tensor(divisor) = &divisor {
            shared_dtype(op, self, divisor);
        }
        if self.dtype().is_float() {
            return divisor.into_tensor(op, DType::F32, self.device());
        }
        let is_known = matches!(divisor, Value::Integer(number) if number != 0);
        let divisor = divisor.into_tensor(op, self.dtype(), self.device());
        if is_known { divisor } else { divisor.checked_as_divisor(op) }
    }
}
