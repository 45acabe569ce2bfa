/// No input → a dense output whose element `i`, in memory order, is `distribution.sample(random_bits(seed, i))`.
#[derive(Clone, Copy, Debug)]
pub struct Random {
    pub seed: u64,
    pub distribution: Distribution,
}

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, std: f32 },
}

/// No input → a dense `i32` output whose element `i` is `low` plus the top half of `random_bits(seed, i) * span`.
#[derive(Clone, Copy, Debug)]
pub struct RandomIntegers {
    pub seed: u64,
    pub low: i32,
    pub span: u32,
}

/// 64 random bits that depend on the seed and the index alone, so every device and every replay draws the same.
#[inline]
pub fn random_bits(seed: u64, index: u64) -> u64 {
    // SplitMix64's output function, over a stream that starts at the scrambled seed.
    fn scramble(mut z: u64) -> u64 {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
    scramble(scramble(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// True for this share of the indices.
#[inline]
pub fn is_drawn(seed: u64, index: u64, probability: f32) -> bool {
    unit(random_bits(seed, index) >> 40) < probability
}

#[inline]
fn unit(bits: u64) -> f32 {
    (bits & 0xff_ffff) as f32 / 16_777_216.0
}

impl Distribution {
    pub fn sample(self, bits: u64) -> f32 {
        let (first, second) = (unit(bits >> 40), unit(bits));
        match self {
            Self::Uniform { low, high } => low + (high - low) * first,
            Self::Normal { mean, std } => {
                mean + std * (-2.0 * (1.0 - first).ln()).sqrt() * (std::f32::consts::TAU * second).cos()
            }
        }
    }
}

super::built_in!(Random, "a random tensor");
super::built_in!(RandomIntegers, "random integers");
