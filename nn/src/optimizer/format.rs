//! What an optimiser keeps for each weight.

use ebbtide_autograd::Tensor;
use ebbtide_device::DType;

#[derive(Clone, Copy)]
pub(super) struct Format {
    /// What files call the optimiser.
    pub kind: &'static str,
    /// In the order in which its kernel takes them.
    pub buffers: &'static [Buffer],
}

/// A tensor of state, with its name in files.
#[derive(Clone, Copy)]
pub(super) enum Buffer {
    /// An `f32` for each element, laid out like the weight.
    Floats(&'static str),
}

impl Format {
    pub fn expect_weight(&self, name: &str, weight: &Tensor) {
        assert!(weight.dtype() == DType::F32, "an optimiser needs f32 weights, and `{name}` is {weight:?}");
    }
}

impl Buffer {
    pub fn name(self) -> &'static str {
        let Self::Floats(name) = self;
        name
    }

    pub fn zeros_for(self, weight: &Tensor) -> Tensor {
        weight.zeros_like()
    }
}
