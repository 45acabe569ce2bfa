use std::sync::Arc;

use ebbtide_autograd::{Generator, Tensor};
use parking_lot::Mutex;

use crate::{Init, Module, Visitor, module::Parts};

/// In training, zeroes elements at random and scales the rest to keep the mean. In evaluation it does nothing.
#[derive(Debug)]
#[must_use]
pub struct Dropout {
    probability: f32,
    draws: Arc<Mutex<Draws>>,
    training: bool,
}

/// Where a dropout's masks come from.
#[derive(Debug)]
pub(crate) struct Draws {
    generator: Generator,
    is_seeded_by_rank: bool,
}

/// A seed and the count of draws from it. One rank saves for all, so a seed that is a rank's own is left out.
pub(crate) type Position = (Option<u64>, u64);

impl Draws {
    pub fn position(&self) -> Position {
        let [seed, count] = self.generator.state();
        ((!self.is_seeded_by_rank).then_some(seed), count)
    }

    pub fn resume(&mut self, (seed, count): Position) {
        let generator = Generator::from_state([seed.unwrap_or(self.generator.state()[0]), count]);
        *self = Self { generator, is_seeded_by_rank: seed.is_none() };
    }
}

/// Notes that `model` trains on several ranks, so that a resume does not give all of them one rank's masks.
#[doc(hidden)]
pub fn keep_seeds_by_rank(model: &dyn Module) {
    Parts::of(model).draws.iter().for_each(|draws| draws.lock().is_seeded_by_rank = true);
}

impl Dropout {
    /// Zeroes each element with this probability. It keeps a generator of its own, forked from `init`,
    /// which is saved and loaded with an optimiser's state.
    #[track_caller]
    pub fn new(probability: f32, init: &mut Init) -> Self {
        assert!((0.0..=1.0).contains(&probability), "Dropout needs a probability from 0 to 1, got {probability}");
        let draws = Draws { generator: init.generator().fork(), is_seeded_by_rank: false };
        Self { probability, draws: Arc::new(Mutex::new(draws)), training: true }
    }

    /// Draws a new mask for each call, and saves it: a byte an element.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        if self.training { x.dropout(self.probability, &mut self.draws.lock().generator) } else { x }
    }
}

impl Module for Dropout {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.draws(&self.draws);
    }

    fn set_training(&mut self, training: bool) {
        self.training = training;
    }
}
