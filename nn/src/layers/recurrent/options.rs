/// How an [`Lstm`](crate::Lstm) or a [`Gru`](crate::Gru) is built. The defaults are PyTorch's: one layer that runs one
/// way, with biases and no dropout, on inputs whose first axis is time.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecurrentOptions {
    pub(super) layers: usize,
    pub(super) directions: usize,
    pub(super) dropout: f32,
    pub(super) bias: bool,
    pub(super) batch_first: bool,
}

impl Default for RecurrentOptions {
    fn default() -> Self {
        Self { layers: 1, directions: 1, dropout: 0.0, bias: true, batch_first: false }
    }
}

impl RecurrentOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stacks this many layers, each on the outputs of the one before.
    #[track_caller]
    pub fn layers(self, layers: usize) -> Self {
        assert!(layers > 0, "a recurrent network needs at least 1 layer");
        Self { layers, ..self }
    }

    /// Each layer also runs from the last step to the first, with weights of its own. Those outputs follow the others
    /// along the last axis.
    pub fn bidirectional(self) -> Self {
        Self { directions: 2, ..self }
    }

    /// In training, drops the outputs of each layer but the last with this probability.
    #[track_caller]
    pub fn dropout(self, probability: f32) -> Self {
        assert!((0.0..=1.0).contains(&probability), "dropout needs a probability from 0 to 1, got {probability}");
        Self { dropout: probability, ..self }
    }

    /// Leaves out both biases.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// Inputs and outputs are `[B, T, …]`. States keep their shape.
    pub fn batch_first(self) -> Self {
        Self { batch_first: true, ..self }
    }
}
