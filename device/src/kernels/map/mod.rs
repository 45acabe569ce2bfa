//! Elementwise ops, alone and in chains.
//!
//! All arrays of a launch have one shape, with any dtype, strides and alignment each. Inputs may be broadcast, and an
//! output may have gaps, which keep their contents. An op computes in `f32`, unless [`MapOp::is_exact_on`] its dtypes.
//! A float stored as an integer is truncated and saturates.

mod chain;
mod functions;
mod generate;
mod table;

pub use chain::{Chain, Form, Source, Term};
pub use functions::{GELU_CUBIC, NORMAL_PEAK};
pub use generate::{Formula, Reads};
pub use table::MapOp;

/// Operands → output, element by element. A back end runs it as a [`Chain`] of one op.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    pub op: MapOp,
    /// The operand that is the output's present contents. It is left out of the inputs.
    pub in_place: Option<usize>,
}

impl MapOp {
    /// Whether it reads each element's *position*: its offset in the op's output.
    pub fn is_positional(self) -> bool {
        matches!(self, Self::Count { .. } | Self::Bernoulli { .. })
    }

    /// Whether it computes in `i32` when its operands and output have these dtypes. Results then wrap around, and a
    /// division rounds towards zero, and gives 0 for a divisor of 0.
    pub fn is_exact_on(self, dtypes: impl IntoIterator<Item = crate::DType>) -> bool {
        let is_scaled = matches!(self, Self::Mul { scale } if scale != 1.0);
        dtypes.into_iter().all(|dtype| !dtype.is_float())
            && !is_scaled
            && self.formula().is_some_and(|formula| formula.on_integers.is_some())
    }

    fn name_in_reports(self) -> &'static str {
        match self {
            Self::Fill(_) | Self::Count { .. } => "a fill",
            Self::Copy => "a copy or cast",
            Self::Bernoulli { .. } => "a random tensor",
            Self::ReluBackward => "ReLU's gradient",
            _ => "an elementwise op",
        }
    }
}

impl crate::Kernel for Map {
    fn name(&self) -> &'static str {
        self.op.name_in_reports()
    }
}
