//! Scale jitter: a zoom within a frame that keeps its size, so that a batch takes the same memory with it as without.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::view::{View, times};
use crate::{Result, Sample};

#[derive(Clone, Copy)]
pub(super) struct Jitter {
    pub scale: f32,
    /// That of [`View::new`].
    pub place: [f32; 2],
}

impl Jitter {
    pub fn draw([least, most]: [f32; 2], random: &mut ChaCha8Rng) -> Self {
        Self { scale: random.random_range(least..=most), place: [random.random(), random.random()] }
    }

    /// The sample, zoomed, in a frame of `[width, height]`. Its masks are resized as the detector resizes them.
    pub fn apply(self, sample: Sample, frame: [usize; 2]) -> Result<Sample> {
        let reframe = |sample: &Sample, frame| View::new(sample.photo.size(), 1.0, frame, self.place).sample(sample);
        if self.scale > 1.0 {
            // Cropping first resamples only what stays in view.
            Ok(reframe(&sample, times(sample.photo.size(), self.scale.recip()))?.resize(frame))
        } else {
            reframe(&sample.resize(times(frame, self.scale)), frame)
        }
    }
}
