//! Letting a deferred matrix product take in the scale or the sum that follows it, and with a sum the low-rank product that
//! gives it. It then rounds once and not twice, so whether it does may depend on the program alone, and never on a
//! checkpoint or a budget.

use std::{any::Any, iter, slice, sync::Arc};

use ebbtide_device::{
    DType,
    kernels::{MapOp, MatMul, has_low_rank},
};

use super::{
    Handle, KernelCall, View,
    defer::{Also, make_before},
    graph::Graph,
    recording,
    store::with_graph,
};

/// What a deferred product does to its left factor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProductKind {
    Full,
    /// It makes a low rank, as the first half of an adapter does.
    Narrowing,
    /// It starts from a low rank, so it holds little while it waits.
    Widening,
}

impl ProductKind {
    pub fn of(call: &KernelCall) -> Self {
        match *call.inputs[1].layout.shape {
            [1, k, n] if has_low_rank(k, n) && k < n => Self::Widening,
            [1, k, n] if has_low_rank(k, n) => Self::Narrowing,
            _ => Self::Full,
        }
    }
}

impl Handle {
    /// Whether it is a product that only this handle has seen, and that can still take in a sum.
    pub fn is_open_product(&self) -> bool {
        with_graph(&self.device, |graph| self.open_product(graph).is_some())
    }

    /// Whether it is a product that a full one can take in.
    pub fn is_adapter(&self) -> bool {
        with_graph(&self.device, |graph| self.adapter(graph).is_some())
    }

    /// Multiplies an open product, or gives false.
    pub fn scale_product(&mut self, scale: f32) -> bool {
        with_graph(&self.device, |graph| {
            let can_scale = |it: &MatMul| !it.bias && it.adapter.is_none() && is_power_of_two(it.scale);
            let open = self.open_product(graph).filter(|(it, _)| can_scale(it) && (it.scale * scale).is_normal());
            let Some((kernel, call)) = open else { return false };
            graph.replace_call(self.id, extended(&call, MatMul { scale: kernel.scale * scale, ..kernel }, &[]));
            true
        })
    }

    /// A value that lies as this deferred one does, and the scale between them, for a product to take in. A budget can
    /// decide whether the value is still deferred, so it gives only a scale that rounds nothing.
    pub fn before_scale(&self) -> Option<(Self, f32)> {
        with_graph(&self.device, |graph| {
            let MapOp::Affine { scale, shift: 0.0 } = graph.op_of(self.id)? else { return None };
            let recipe = graph.recipe_of(self.id);
            let (operand, from, to) = (recipe.operands[0], recipe.call.inputs[0], recipe.call.outputs[0].view);
            let is_alike = from.dtype == to.dtype && from.layout.matches(&to.layout) && from.layout.offset == 0;
            // Gradients in `f16` reach the ends of its range.
            let is_exact = is_power_of_two(scale) && to.dtype != DType::F16;
            (is_alike && is_exact).then(|| (Self::claim(&self.device, graph, operand), scale))
        })
    }

    /// Adds a value that lies as the open product does, or gives false.
    ///
    /// The sum never overwrites that value. cuBLASLt rounds otherwise in place, and a checkpoint or a budget can decide
    /// whether the value is still needed.
    pub fn add_to_product(&mut self, addend: &Self) -> bool {
        make_before(&self.device, &[addend.id], Also::Heavy);
        let open = with_graph(&self.device, |graph| self.open_product(graph));
        let Some((kernel, call)) = open.filter(|_| addend.error().is_none()) else { return false };
        let call = extended(&call, MatMul { addend: true, ..kernel }, &[call.outputs[0].view]);
        self.extend_product(call, slice::from_ref(addend))
    }

    /// Adds an adapter that lies as this open and full product does, by taking over its operands, or gives false.
    pub fn adapt_product(&mut self, adapter: &Self) -> bool {
        let merged = with_graph(&self.device, |graph| {
            let ((kernel, call), (second, other)) = (self.open_product(graph)?, adapter.adapter(graph)?);
            let [own, others] = [&call, &other].map(|call| (call.inputs[0].dtype, call.outputs[0].view.layout.shape));
            let is_full = ProductKind::of(&call) == ProductKind::Full && kernel.adapter.is_none();
            (is_full && own == others && kernel.tf32 == second.tf32).then(|| {
                let kernel = MatMul { adapter: Some(second.scale), addend: second.addend, ..kernel };
                let ids = graph.recipe_of(adapter.id).operands.clone();
                let operands = Vec::from_iter(ids.into_iter().map(|id| Self::claim(&self.device, graph, id)));
                (extended(&call, kernel, &other.inputs), operands)
            })
        });
        merged.is_some_and(|(call, operands)| self.extend_product(call, &operands))
    }

    /// Replaces an open product's call by one that has these further operands.
    fn extend_product(&mut self, call: KernelCall, operands: &[Self]) -> bool {
        recording::save_operands(&call, operands);
        let region = recording::region();
        with_graph(&self.device, |graph| {
            // Another thread may have made it since.
            let is_open = self.open_product(graph).is_some();
            if is_open {
                graph.replace_call(self.id, call);
                operands.iter().for_each(|operand| graph.add_operand(self.id, operand.id, region.as_ref()));
            }
            is_open
        })
    }

    fn open_product(&self, graph: &Graph) -> Option<(MatMul, Arc<KernelCall>)> {
        self.unseen_product(graph).filter(|(kernel, _)| !kernel.addend)
    }

    fn adapter(&self, graph: &Graph) -> Option<(MatMul, Arc<KernelCall>)> {
        self.unseen_product(graph).filter(|(it, call)| !it.bias && ProductKind::of(call) == ProductKind::Widening)
    }

    fn unseen_product(&self, graph: &Graph) -> Option<(MatMul, Arc<KernelCall>)> {
        let value = &graph.values[self.id];
        let is_unseen = value.handles == 1 && value.saves == 0 && value.readers.is_empty() && !value.is_claimed;
        let call = &graph.recipes[value.recipe.filter(|_| is_unseen && value.is_deferred && value.is_absent())?].call;
        let kernel: &dyn Any = &*call.kernel;
        let kernel = kernel.downcast_ref::<MatMul>().filter(|it| !it.accumulate && !it.relu)?;
        Some((*kernel, call.clone()))
    }
}

fn is_power_of_two(scale: f32) -> bool {
    scale > 0.0 && scale.is_normal() && scale.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1
}

fn extended(call: &KernelCall, kernel: MatMul, more_inputs: &[View]) -> KernelCall {
    let inputs = iter::chain(&call.inputs, more_inputs).copied().collect();
    KernelCall { kernel: Box::new(kernel), place: call.place.clone(), inputs, outputs: call.outputs.clone() }
}
