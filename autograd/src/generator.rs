use ebbtide_device::kernels::random_bits;

/// A seeded source of randomness. It is a plain value, with no global twin: clones draw the same numbers, and so does
/// every device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generator {
    seed: u64,
    draws: u64,
}

impl Generator {
    /// The same seed gives the same draws.
    pub fn new(seed: u64) -> Self {
        Self { seed, draws: 0 }
    }

    /// 64 random bits, such as a seed for one kernel.
    pub fn next_u64(&mut self) -> u64 {
        self.draws += 1;
        random_bits(self.seed, self.draws)
    }

    /// An independent generator, such as one for a layer to keep.
    pub fn fork(&mut self) -> Self {
        Self::new(self.next_u64())
    }
}
