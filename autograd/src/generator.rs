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

    /// Everything that decides its later draws, to save with a run.
    pub fn state(&self) -> [u64; 2] {
        [self.seed, self.draws]
    }

    /// Goes on from a [`state`](Self::state).
    ///
    /// ```
    /// use ebbtide_autograd::Generator;
    ///
    /// let mut first = Generator::new(7);
    /// first.next_u64();
    /// assert_eq!(Generator::from_state(first.state()).next_u64(), first.next_u64());
    /// ```
    pub fn from_state([seed, draws]: [u64; 2]) -> Self {
        Self { seed, draws }
    }

    /// 64 random bits, such as a seed for one kernel.
    pub fn next_u64(&mut self) -> u64 {
        self.draws = self.draws.wrapping_add(1);
        random_bits(self.seed, self.draws)
    }

    /// An independent generator, such as one for a layer to keep.
    pub fn fork(&mut self) -> Self {
        Self::new(self.next_u64())
    }
}
