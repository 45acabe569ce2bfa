//! Letting a deferred matrix product take in the scale or the sum that follows it. It then rounds once and not twice, so
//! whether it does may depend on the program alone, and never on a checkpoint or a budget.

use std::{any::Any, slice, sync::Arc};

use ebbtide_device::kernels::MatMul;

use super::{
    Handle, KernelCall,
    defer::{Also, make_before},
    graph::Graph,
    recording,
    store::with_graph,
};

impl Handle {
    /// Whether it is a product that only this handle has seen, and that can still take in a sum.
    pub fn is_open_product(&self) -> bool {
        with_graph(&self.device, |graph| self.open_product(graph).is_some())
    }

    /// Multiplies an open product, or gives false.
    pub fn scale_product(&mut self, scale: f32) -> bool {
        with_graph(&self.device, |graph| {
            let open = self.open_product(graph).filter(|(kernel, _)| !kernel.bias && kernel.scale == 1.0);
            let Some((kernel, call)) = open.filter(|_| scale.is_normal()) else { return false };
            graph.replace_call(self.id, with_kernel(&call, MatMul { scale, ..kernel }));
            true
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
        let mut call = with_kernel(&call, MatMul { addend: true, ..kernel });
        call.inputs.push(call.outputs[0].view);
        recording::save_operands(&call, slice::from_ref(addend));
        let region = recording::region();
        with_graph(&self.device, |graph| {
            // Another thread may have made it since.
            let is_open = self.open_product(graph).is_some();
            if is_open {
                graph.replace_call(self.id, call);
                graph.add_operand(self.id, addend.id, region.as_ref());
            }
            is_open
        })
    }

    fn open_product(&self, graph: &Graph) -> Option<(MatMul, Arc<KernelCall>)> {
        let value = &graph.values[self.id];
        let is_unseen = value.handles == 1 && value.saves == 0 && value.readers.is_empty() && !value.is_claimed;
        let call = &graph.recipes[value.recipe.filter(|_| is_unseen && value.is_deferred && value.is_absent())?].call;
        let kernel: &dyn Any = &*call.kernel;
        let kernel = kernel.downcast_ref::<MatMul>().filter(|it| !it.addend && !it.accumulate && !it.relu)?;
        Some((*kernel, call.clone()))
    }
}

fn with_kernel(call: &KernelCall, kernel: MatMul) -> KernelCall {
    let (place, inputs, outputs) = (call.place.clone(), call.inputs.clone(), call.outputs.clone());
    KernelCall { kernel: Box::new(kernel), place, inputs, outputs }
}
