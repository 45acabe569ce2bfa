//! The size at which a detector sees a photo.

/// Scales a photo until its shorter side is `shorter`, unless its longer side reaches `longest` first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resize {
    /// The length that the shorter side aims for.
    pub shorter: usize,
    /// The most that the longer side may be.
    pub longest: usize,
}

impl Resize {
    /// The usual proportions: `longest` is 5/3 of `shorter`, so 800 gives 1333.
    pub fn new(shorter: usize) -> Self {
        Self { shorter, longest: shorter.saturating_mul(5) / 3 }
    }

    /// The new `[width, height]`, rounded down as torchvision rounds it, with sides of at least 1.
    pub fn apply(&self, size: [usize; 2]) -> [usize; 2] {
        let (short, long) = (size[0].min(size[1]) as f64, size[0].max(size[1]) as f64);
        let scale = (self.shorter as f64 / short).min(self.longest as f64 / long);
        size.map(|side| ((side as f64 * scale) as usize).max(1))
    }
}
