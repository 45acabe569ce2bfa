use std::any::Any;

use crate::{DType, Kernel, Layout, Shape, kernels::ConvForward};

/// A convolution of fewer input channels, such as a stem, takes about as long as one of this many.
const TILE_CHANNELS: usize = 64;

/// What one kernel call has to do, by count and not by clock, so that every device makes the same decisions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub bytes: usize,
    pub operations: u64,
    /// What tensor cores do besides, on padding.
    wasted: u64,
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
        let (operations, any): (_, &dyn Any) = (kernel.operations(inputs, outputs), kernel);
        let is_dense_convolution = any.is::<ConvForward>() && inputs[0][1] == inputs[1][1];
        let channels = if is_dense_convolution { inputs[1][1].clamp(1, TILE_CHANNELS) } else { TILE_CHANNELS };
        Self { bytes, operations, wasted: operations / channels as u64 * (TILE_CHANNELS - channels) as u64 }
    }

    /// Of a copy.
    pub fn of_bytes(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// Roughly its seconds on a large GPU. Only the ratios matter.
    pub fn cost(self) -> f64 {
        3e-6 + (self.bytes as f64 / 2.5e12).max((self.operations + self.wasted) as f64 / 5e14)
    }
}
