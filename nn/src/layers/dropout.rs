use ebbtide_autograd::{Generator, Tensor};
use parking_lot::Mutex;

use crate::{Init, Module, Visitor};

/// In training, zeroes elements at random and scales the rest to keep the mean. In evaluation it does nothing.
#[derive(Debug)]
#[must_use]
pub struct Dropout {
    probability: f32,
    generator: Mutex<Generator>,
    training: bool,
}

impl Dropout {
    /// Zeroes each element with this probability. It keeps a generator of its own, forked from `init`.
    #[track_caller]
    pub fn new(probability: f32, init: &mut Init) -> Self {
        assert!((0.0..=1.0).contains(&probability), "Dropout needs a probability from 0 to 1, got {probability}");
        Self { probability, generator: Mutex::new(init.generator().fork()), training: true }
    }

    /// Draws a new mask for each call, and saves it: a byte an element.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        if self.training { x.dropout(self.probability, &mut self.generator.lock()) } else { x }
    }
}

impl Module for Dropout {
    fn visit(&self, _: &mut Visitor<'_>) {}

    fn set_training(&mut self, training: bool) {
        self.training = training;
    }
}
