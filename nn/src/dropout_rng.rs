//! A dropout's random state, which an optimiser's file holds beside the weights.

use ebbtide_autograd::Generator;

#[derive(Debug)]
pub(crate) struct DropoutRng {
    pub generator: Generator,
    pub is_seeded_by_rank: bool,
}

/// A seed and the count of draws from it. One rank saves for all, so a seed that is a rank's own is left out.
pub(crate) type RngState = (Option<u64>, u64);

impl DropoutRng {
    pub fn state(&self) -> RngState {
        let [seed, count] = self.generator.state();
        ((!self.is_seeded_by_rank).then_some(seed), count)
    }

    pub fn set_state(&mut self, (seed, count): RngState) {
        let generator = Generator::from_state([seed.unwrap_or(self.generator.state()[0]), count]);
        *self = Self { generator, is_seeded_by_rank: seed.is_none() };
    }
}
