//! Step functions.

use ebbtide_device::kernels::MapOp;

use super::map;
use crate::{TapeEntry, Tensor};

impl Tensor {
    /// -1, 0 or 1, for floats. A NaN stays NaN. Its gradient is 0.
    #[track_caller]
    pub fn sign(self) -> Self {
        self.in_steps("sign", MapOp::Sign)
    }

    /// The greatest whole number that is no greater, for floats. Its gradient is 0.
    #[track_caller]
    pub fn floor(self) -> Self {
        self.in_steps("floor", MapOp::Floor)
    }

    /// The nearest whole number, and the even one of two, for floats. Its gradient is 0.
    #[track_caller]
    pub fn round(self) -> Self {
        self.in_steps("round", MapOp::Round)
    }

    #[track_caller]
    fn in_steps(self, name: &str, op: MapOp) -> Self {
        self.expect_float(name);
        let (entry, dtype) = (TapeEntry::new([&self]), self.dtype());
        entry.record(map(op, [self], dtype), |dy, slots| {
            slots.add(0, Self::zeros([], dy.dtype(), dy.device()).broadcast_to(dy.shape()));
        })
    }
}
