//! Collects a graph's nodes, constants, inputs and outputs, and names them.

use std::cell::{Cell, RefCell};

use super::{
    schema::{
        AttributeKind, AttributeProto, Dimension, Element, GraphProto, NodeProto, TensorProto, TensorShapeProto,
        TensorTypeProto, TypeProto, ValueInfoProto,
    },
    value::Value,
};

#[derive(Default)]
pub struct Graph {
    proto: RefCell<GraphProto>,
    /// Each value's, by its index.
    names: RefCell<Vec<String>>,
    /// What the names of new nodes start with, for viewers, profiles and a runtime's errors.
    stage: Cell<&'static str>,
}

#[derive(Clone, Copy)]
pub enum Attribute<'a> {
    Float(f32),
    Int(i64),
    Text(&'a str),
    Ints(&'a [i64]),
}

/// One axis of an input or an output.
#[derive(Clone, Copy)]
pub enum Axis {
    Fixed(usize),
    Named(&'static str),
}

/// An input or an output, as users see it.
pub struct Port<'a> {
    pub name: &'a str,
    pub element: Element,
    pub axes: &'a [Axis],
    pub doc: &'a str,
}

impl Graph {
    pub fn begin_stage(&self, name: &'static str) {
        self.stage.set(name);
    }

    pub fn input(&self, port: Port<'_>) -> Value<'_> {
        self.proto.borrow_mut().input.push(port.describe());
        self.named(port.name)
    }

    pub fn output(&self, port: Port<'_>, value: Value<'_>) {
        let output = self.named(port.name);
        self.push("Identity", &[value], &[], &[output]);
        self.proto.borrow_mut().output.push(port.describe());
    }

    /// Stands for an optional input that is left out.
    pub fn skipped(&self) -> Value<'_> {
        self.named("")
    }

    pub fn weight(&self, name: &str, shape: &[usize], values: &[f32]) -> Value<'_> {
        self.initializer(name, shape, Element::F32, values.iter().map(|value| value.to_le_bytes()))
    }

    /// Equal constants are stored once: each is named after its contents.
    pub fn floats(&self, shape: &[usize], values: &[f32]) -> Value<'_> {
        self.weight(&format!("f32{shape:?}={values:?}"), shape, values)
    }

    pub fn ints(&self, shape: &[usize], values: &[i64]) -> Value<'_> {
        let bytes = values.iter().map(|value| value.to_le_bytes());
        self.initializer(&format!("i64{shape:?}={values:?}"), shape, Element::I64, bytes)
    }

    /// An op with `N` outputs.
    pub fn node<const N: usize>(
        &self,
        op: &str,
        inputs: &[Value<'_>],
        attributes: &[(&str, Attribute<'_>)],
    ) -> [Value<'_>; N] {
        let name = self.next_name(op);
        let outputs = std::array::from_fn(|index| self.named(&format!("{name}:{index}")));
        self.push(op, inputs, attributes, &outputs);
        outputs
    }

    pub fn finish(self, name: &str) -> GraphProto {
        GraphProto { name: name.into(), ..self.proto.into_inner() }
    }

    fn next_name(&self, op: &str) -> String {
        format!("{}/{op}_{}", self.stage.get(), self.proto.borrow().node.len())
    }

    fn named(&self, name: &str) -> Value<'_> {
        let mut names = self.names.borrow_mut();
        names.push(name.into());
        Value { graph: self, index: names.len() - 1 }
    }

    fn initializer<const N: usize>(
        &self,
        name: &str,
        shape: &[usize],
        element: Element,
        bytes: impl Iterator<Item = [u8; N]>,
    ) -> Value<'_> {
        let initializers = &mut self.proto.borrow_mut().initializer;
        if initializers.iter().all(|known| known.name != name) {
            initializers.push(TensorProto {
                dims: shape.iter().map(|&side| side as i64).collect(),
                data_type: element as i32,
                name: name.into(),
                raw_data: Vec::from_iter(bytes).into_flattened(),
            });
        }
        self.named(name)
    }

    fn push(&self, op: &str, inputs: &[Value<'_>], attributes: &[(&str, Attribute<'_>)], outputs: &[Value<'_>]) {
        let names =
            |values: &[Value<'_>]| values.iter().map(|value| self.names.borrow()[value.index].clone()).collect();
        let node = NodeProto {
            input: names(inputs),
            output: names(outputs),
            name: self.next_name(op),
            op_type: op.into(),
            attribute: attributes.iter().map(|&(name, attribute)| attribute.describe(name)).collect(),
        };
        self.proto.borrow_mut().node.push(node);
    }
}

impl Attribute<'_> {
    fn describe(self, name: &str) -> AttributeProto {
        let of = |kind: AttributeKind| AttributeProto { name: name.into(), kind: kind as i32, ..Default::default() };
        match self {
            Self::Float(value) => AttributeProto { f: Some(value), ..of(AttributeKind::Float) },
            Self::Int(value) => AttributeProto { i: Some(value), ..of(AttributeKind::Int) },
            Self::Text(text) => AttributeProto { s: Some(text.into()), ..of(AttributeKind::Text) },
            Self::Ints(values) => AttributeProto { ints: values.into(), ..of(AttributeKind::Ints) },
        }
    }
}

impl Port<'_> {
    fn describe(&self) -> ValueInfoProto {
        let dimension = |axis: &Axis| match *axis {
            Axis::Fixed(length) => Dimension { dim_value: Some(length as i64), dim_param: None },
            Axis::Named(name) => Dimension { dim_value: None, dim_param: Some(name.into()) },
        };
        let shape = TensorShapeProto { dim: self.axes.iter().map(dimension).collect() };
        let kind = TypeProto { tensor_type: TensorTypeProto { elem_type: self.element as i32, shape } };
        ValueInfoProto { name: self.name.into(), kind, doc_string: self.doc.into() }
    }
}
