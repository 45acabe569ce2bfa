use crate::{DType, Kernel, Layout, Shape};

/// What one kernel call has to do, by count and not by clock, so that every device makes the same decisions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub bytes: usize,
    pub operations: u64,
}

impl Work {
    /// Of a kernel on these operands, the inputs first.
    pub fn of(kernel: &dyn Kernel, operands: impl Iterator<Item = (DType, Layout)>, inputs: usize) -> Self {
        let (mut bytes, mut shapes) = (0, Vec::<Shape>::new());
        for (dtype, layout) in operands {
            bytes += layout.shape.count().min(layout.span()) * dtype.size();
            shapes.push(layout.shape);
        }
        let (inputs, outputs) = shapes.split_at(inputs);
        Self { bytes, operations: kernel.operations(inputs, outputs) }
    }

    /// Roughly its seconds on a large GPU. Only the ratios matter.
    pub fn cost(self) -> f64 {
        3e-6 + (self.bytes as f64 / 2.5e12).max(self.operations as f64 / 5e14)
    }
}
