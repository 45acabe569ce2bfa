use std::mem::{self, Discriminant};

use smallvec::SmallVec;

use super::{Map, MapOp};
use crate::{Array, DType, Kernel, Layout};

/// Several elementwise ops in one pass. Each term is rounded to its dtype, so the results have the bits that the ops
/// give one by one. All outputs lie alike.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub terms: Vec<Term>,
    /// The term that each output gets.
    pub results: SmallVec<[u8; 8]>,
    /// The positions that the positional ops read, in their order.
    pub positions: Vec<Layout>,
}

#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub source: Source,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Input(usize),
    /// What an output holds before the launch.
    Output(usize),
    /// An op of earlier terms. It ignores those past its arity.
    Op(MapOp, [u8; 3]),
}

/// All that a chain's code depends on. It leaves out shapes, settings, and which inputs are overwritten.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    /// Each term's op, and then its operands, its dtype and whether it is exact, as bits.
    terms: SmallVec<[(Option<Discriminant<MapOp>>, u32); 8]>,
    results: SmallVec<[u8; 8]>,
}

impl Chain {
    /// The most terms that read an array or positions, and outputs, together.
    pub const MAX_ARRAYS: usize = 20;

    /// Of one op on inputs of these dtypes.
    pub fn of(Map { op, in_place }: Map, inputs: impl IntoIterator<Item = DType>, output: &Array) -> Self {
        let read = |(index, dtype)| Term { source: Source::Input(index), dtype };
        let mut terms = Vec::from_iter(inputs.into_iter().enumerate().map(read));
        if let Some(operand) = in_place {
            terms.insert(operand, Term { source: Source::Output(0), dtype: output.dtype });
        }
        assert_eq!(terms.len(), op.arity(), "the operands of {op:?}");
        let results = SmallVec::from_elem(terms.len() as u8, 1);
        terms.push(Term { source: Source::Op(op, [0, 1, 2]), dtype: output.dtype });
        Self { terms, results, positions: Vec::from_iter(op.is_positional().then(|| output.layout())) }
    }

    pub fn ops(&self) -> impl Iterator<Item = MapOp> {
        self.terms.iter().filter_map(|term| if let Source::Op(op, _) = term.source { Some(op) } else { None })
    }

    /// Whether one of its terms computes in `i32`.
    pub fn is_exact(&self, term: &Term) -> bool {
        let Source::Op(op, operands) = term.source else { return false };
        let dtypes = operands[..op.arity()].iter().map(|&operand| self.terms[usize::from(operand)].dtype);
        op.is_exact_on([term.dtype].into_iter().chain(dtypes))
    }

    pub fn form(&self) -> Form {
        let describe = |term: &Term| match term.source {
            Source::Op(op, [a, b, c]) => {
                let kind = (term.dtype as u8) << 1 | u8::from(self.is_exact(term));
                (Some(mem::discriminant(&op)), u32::from_le_bytes([a, b, c, kind]))
            }
            Source::Input(_) | Source::Output(_) => (None, term.dtype as u32),
        };
        Form { terms: self.terms.iter().map(describe).collect(), results: self.results.clone() }
    }

    /// Panics unless it can run on these arrays.
    pub fn expect(&self, inputs: &[Array], outputs: &[Array]) {
        let layout = outputs[0].layout();
        let is_valid = |(index, term): (usize, &Term)| match term.source {
            Source::Input(input) => inputs[input].dtype == term.dtype && inputs[input].shape == layout.shape,
            Source::Output(output) => outputs[output].dtype == term.dtype,
            Source::Op(MapOp::Count { .. }, _) => term.dtype == DType::I32,
            Source::Op(MapOp::Bernoulli { .. }, _) => term.dtype == DType::U8,
            Source::Op(op, operands) => operands[..op.arity()].iter().all(|&operand| usize::from(operand) < index),
        };
        let is_stored = |(&result, output): (&u8, &Array)| {
            self.terms[usize::from(result)].dtype == output.dtype && output.layout().matches(&layout)
        };
        assert!(
            self.terms.iter().enumerate().all(is_valid)
                && self.results.len() == outputs.len()
                && self.results.iter().zip(outputs).all(is_stored)
                && self.positions.len() == self.ops().filter(|op| op.is_positional()).count()
                && self.positions.iter().all(|positions| positions.shape == layout.shape),
            "{self:?} cannot take {inputs:?} to {outputs:?}"
        );
    }
}

impl Kernel for Chain {
    fn name(&self) -> &'static str {
        let mut ops = self.ops();
        match (ops.next(), ops.next()) {
            (Some(only), None) => only.name_in_reports(),
            _ => "fused elementwise ops",
        }
    }
}
