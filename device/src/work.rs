use std::any::Any;

use smallvec::SmallVec;

use crate::{
    DType, Kernel, Layout, Shape,
    kernels::{Chain, ConvForward, Source},
};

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
        let (mut bytes, mut shapes, any): (_, SmallVec<[Shape; 6]>, &dyn Any) = (0, SmallVec::new(), kernel);
        let terms = any.downcast_ref::<Chain>().map_or(&[][..], |chain| &chain.terms);
        for (index, (dtype, layout)) in operands.enumerate() {
            // A chain that works in place reads its output too.
            let is_read =
                terms.iter().any(|term| matches!(term.source, Source::Output(output) if inputs + output == index));
            bytes += (1 + usize::from(is_read)) * layout.shape.count().min(layout.span()) * dtype.size();
            shapes.push(layout.shape);
        }
        let (inputs, outputs) = shapes.split_at(inputs);
        let operations = kernel.operations(inputs, outputs);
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
