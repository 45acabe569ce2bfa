use std::sync::Arc;

use ebbtide_autograd::{AttentionOptions, Tensor};
use parking_lot::Mutex;

use crate::{Init, Module, Visitor, dropout_rng::DropoutRng, module::Members};

/// In training, zeroes elements at random and scales the rest to keep the mean. In evaluation it does nothing.
#[derive(Debug)]
#[must_use]
pub struct Dropout {
    probability: f32,
    rng: Arc<Mutex<DropoutRng>>,
    training: bool,
}

/// Notes that `model` trains on several ranks, so that a resume does not give all of them one rank's masks.
#[doc(hidden)]
pub fn keep_seeds_by_rank(model: &dyn Module) {
    Members::of(model).rngs.iter().for_each(|rng| rng.lock().is_seeded_by_rank = true);
}

impl Dropout {
    /// Zeroes each element with this probability. It keeps a generator of its own, forked from `init`,
    /// which is saved and loaded with an optimiser's state.
    #[track_caller]
    pub fn new(probability: f32, init: &mut Init) -> Self {
        assert!((0.0..=1.0).contains(&probability), "Dropout needs a probability from 0 to 1, got {probability}");
        let rng = DropoutRng { generator: init.generator().fork(), is_seeded_by_rank: false };
        Self { probability, rng: Arc::new(Mutex::new(rng)), training: true }
    }

    /// Draws a new mask for each call. Backward draws it again, so it takes no memory.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        if self.training { x.dropout(self.probability, &mut self.rng.lock().generator) } else { x }
    }

    /// In training, adds this dropout to the weights of one [attention](Tensor::attention).
    pub fn on_attention(&self, options: AttentionOptions) -> AttentionOptions {
        if self.training { options.dropout(self.probability, &mut self.rng.lock().generator) } else { options }
    }
}

impl Module for Dropout {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.rng(&self.rng);
    }

    fn set_training(&mut self, training: bool) {
        self.training = training;
    }
}
