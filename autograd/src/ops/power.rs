use ebbtide_device::kernels::MapOp;

use super::{
    map,
    operand::{Operand, Value, shared_dtype},
};
use crate::{TapeEntry, Tensor};

impl Tensor {
    /// Each float to the power of its exponent. For a number as the base, make it a scalar with [`full`](Self::full).
    ///
    /// The base's gradient is 0 where the exponent is. The exponent's is 0 where the base is, unless the exponent is
    /// negative. Saves both.
    #[track_caller]
    pub fn pow(self, exponent: impl Operand) -> Self {
        self.expect_float("pow");
        let exponent = match exponent.value() {
            Value::Tensor(exponent) => exponent,
            Value::Float(exponent) => return self.powf(exponent),
            Value::Integer(exponent) => return self.powf(exponent as f32),
        };
        let (dtype, entry) = (shared_dtype("pow", &self, &exponent), TapeEntry::new([&self, &exponent]));
        let saved = entry.wants_any().then(|| [self.save(), exponent.save()]);
        let power = map(MapOp::Power, [self, exponent], dtype);
        let Some([base, exponent]) = saved else { return power };
        entry.record(power, move |dy, slots| {
            let operands = [dy, base.take(), exponent.take()];
            if slots.wants(1) {
                slots.add(1, map(MapOp::PowerExponentBackward, operands.clone(), dtype));
            }
            if slots.wants(0) {
                slots.add(0, map(MapOp::PowerBaseBackward, operands, dtype));
            }
        })
    }
}
