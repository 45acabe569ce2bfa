//! The LoRA adapter that a `Linear` may hold. `lora` adds, saves and loads those of a whole model.

use std::sync::Arc;

use ebbtide_autograd::{Param, Tensor};
use parking_lot::Mutex;

/// Adds `alpha / rank · up · down` to a layer's weight.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// `[rank, inputs]`.
    pub down: Param,
    /// `[outputs, rank]`.
    pub up: Param,
    pub alpha: f32,
}

/// It is shared so that a visitor, which cannot change a module, can fill it.
pub(crate) type AdapterSlot = Arc<Mutex<Option<Adapter>>>;

/// A layer that can take an adapter.
pub(crate) struct AdapterSite {
    pub name: String,
    pub weight: Param,
    pub slot: AdapterSlot,
}

impl Adapter {
    /// What peft calls `down` and `up`.
    pub const NAMES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, &Param)> {
        Self::NAMES.into_iter().zip([&self.down, &self.up])
    }

    pub fn rank(&self) -> usize {
        self.down.tensor().shape()[0]
    }

    pub fn scale(&self) -> f32 {
        self.alpha / self.rank() as f32
    }

    /// What it adds to the layer's output.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        // The scale goes where the values are fewest.
        (x.linear(self.down.tensor(), None) * self.scale()).linear(self.up.tensor(), None)
    }
}
