//! A tensor of the graph, and ONNX's ops as its methods.

use std::ops::{Add, Div, Mul, Range, Rem, Sub};

use super::{
    graph::{
        Attribute::{self, Int, Ints},
        Graph,
    },
    schema::Element,
};

#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub graph: &'g Graph,
    pub index: usize,
}

/// A value, or numbers that become a constant. ONNX converts no types, so they must have the other operand's.
pub trait Operand<'g> {
    fn on(self, graph: &'g Graph) -> Value<'g>;
}

impl<'g> Operand<'g> for Value<'g> {
    fn on(self, _: &'g Graph) -> Self {
        self
    }
}

macro_rules! constants {
    ($($number:ty => $make:ident),*) => {$(
        impl<'g> Operand<'g> for $number {
            fn on(self, graph: &'g Graph) -> Value<'g> {
                graph.$make(&[], &[self])
            }
        }

        impl<'g, const N: usize> Operand<'g> for [$number; N] {
            fn on(self, graph: &'g Graph) -> Value<'g> {
                graph.$make(&[N], &self)
            }
        }
    )*};
}
constants!(f32 => floats, i64 => ints);

macro_rules! operators {
    ($($operator:ident::$method:ident => $op:literal),*) => {$(
        impl<'g, T: Operand<'g>> $operator<T> for Value<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary($op, other)
            }
        }
    )*};
}
operators!(Add::add => "Add", Sub::sub => "Sub", Mul::mul => "Mul", Div::div => "Div", Rem::rem => "Mod");

impl<'g> Value<'g> {
    /// An op whose first input this is.
    pub fn op(self, op: &str, others: &[Self], attributes: &[(&str, Attribute<'_>)]) -> Self {
        let [output] = self.graph.node(op, &[&[self], others].concat(), attributes);
        output
    }

    pub fn unary(self, op: &str) -> Self {
        self.op(op, &[], &[])
    }

    pub fn binary(self, op: &str, other: impl Operand<'g>) -> Self {
        self.op(op, &[self.constant(other)], &[])
    }

    /// In the same graph.
    pub fn constant(self, numbers: impl Operand<'g>) -> Self {
        numbers.on(self.graph)
    }

    pub fn relu(self) -> Self {
        self.unary("Relu")
    }

    pub fn min(self, other: impl Operand<'g>) -> Self {
        self.binary("Min", other)
    }

    pub fn max(self, other: impl Operand<'g>) -> Self {
        self.binary("Max", other)
    }

    pub fn cast(self, element: Element) -> Self {
        self.op("Cast", &[], &[("to", Int(element as i64))])
    }

    /// `ReduceMin` or its like, over the last axis.
    pub fn reduce(self, op: &str) -> Self {
        self.op(op, &[], &[("axes", Ints(&[-1])), ("keepdims", Int(0))])
    }

    /// The lengths of these axes, as a list.
    pub fn lengths(self, axes: Range<i64>) -> Self {
        self.unary("Shape").slice(0, axes)
    }

    /// The length of an axis, as a scalar.
    pub fn length(self, axis: i64) -> Self {
        self.unary("Shape").gather(0, axis)
    }

    /// From 0 up to this scalar.
    pub fn count_up(self) -> Self {
        self.constant(0).op("Range", &[self, self.constant(1)], &[])
    }

    /// A 0 keeps an axis's length. With a 0, a -1 is ambiguous for an empty tensor.
    pub fn reshape<const N: usize>(self, shape: [i64; N]) -> Self {
        self.binary("Reshape", shape)
    }

    pub fn unsqueeze(self, axis: i64) -> Self {
        self.binary("Unsqueeze", [axis])
    }

    pub fn permute<const N: usize>(self, axes: [i64; N]) -> Self {
        self.op("Transpose", &[], &[("perm", Ints(&axes))])
    }

    pub fn slice(self, axis: i64, range: Range<i64>) -> Self {
        self.op("Slice", &[range.start, range.end, axis].map(|number| self.constant([number])), &[])
    }

    pub fn gather(self, axis: i64, indices: impl Operand<'g>) -> Self {
        self.op("Gather", &[self.constant(indices)], &[("axis", Int(axis))])
    }

    pub fn concat(axis: i64, parts: &[Self]) -> Self {
        parts[0].op("Concat", &parts[1..], &[("axis", Int(axis))])
    }

    /// A list's greatest values and their indices, `most` or as many as there are. Ties go to the lower index.
    pub fn top(self, most: usize) -> [Self; 2] {
        self.graph.node("TopK", &[self, self.lengths(0..1).min([most as i64])], &[])
    }
}
