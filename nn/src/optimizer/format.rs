//! What an optimiser keeps for each weight.

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, kernels::CompactAdamWStep};

#[derive(Clone, Copy)]
pub(super) struct Format<'a> {
    /// What files call the optimiser.
    pub kind: &'a str,
    /// In the order in which its kernel takes them.
    pub buffers: &'a [Buffer],
}

/// A tensor of state, with its name in files.
#[derive(Clone, Copy)]
pub(super) enum Buffer {
    /// An `f32` for each element, laid out like the weight.
    Floats(&'static str),
    /// A byte for each element, in the order of the weight's memory.
    Bytes(&'static str),
    /// Two `bf16` for each block of those.
    BlockPairs(&'static str),
}

impl Format<'_> {
    pub fn is_compact(&self) -> bool {
        self.buffers.iter().any(|buffer| matches!(buffer, Buffer::Bytes(_)))
    }

    pub fn expect_weight(&self, name: &str, weight: &Tensor) {
        assert!(
            weight.dtype() == DType::F32 || (weight.dtype() == DType::BF16 && self.is_compact()),
            "an optimiser needs f32 weights, and `{name}` is {weight:?}. Only `AdamW::compact` takes bf16 too"
        );
    }
}

impl Buffer {
    pub fn name(self) -> &'static str {
        let (Self::Floats(name) | Self::Bytes(name) | Self::BlockPairs(name)) = self;
        name
    }

    pub fn zeros_for(self, weight: &Tensor) -> Tensor {
        let (count, device) = (weight.count(), weight.device());
        match self {
            Self::Floats(_) => weight.zeros_like(),
            Self::Bytes(_) => Tensor::zeros([count], DType::U8, device),
            Self::BlockPairs(_) => Tensor::zeros([count.div_ceil(CompactAdamWStep::BLOCK), 2], DType::BF16, device),
        }
    }

    /// A tensor of its shape, dtype and layout, for a file to replace.
    pub fn stand_in_for(self, weight: Tensor) -> Tensor {
        if matches!(self, Self::Floats(_)) { weight } else { self.zeros_for(&weight) }
    }
}
