//! Where RoIAlign samples along one axis. `bins.cuh` is the same, rounding for rounding.

/// One side of a box on a map of `length` pixels, cut into equal bins.
#[derive(Clone, Copy)]
pub(super) struct Bins {
    start: f32,
    step: f32,
    length: usize,
}

impl Bins {
    /// A side shorter than one pixel of the map counts as one pixel.
    pub(super) fn new([from, to]: [f32; 2], scale: f32, size: usize, length: usize) -> Self {
        Self { start: from * scale, step: (to * scale - from * scale).max(1.0) / size as f32, length }
    }

    /// The side of a bin, in pixels of the map.
    pub(super) fn step(self) -> f32 {
        self.step
    }

    /// The pixels that a bin's `samples` evenly spaced samples blend, with weights that make their mean.
    /// A sample more than one pixel off the map counts as zero.
    pub(super) fn taps(self, bin: usize, samples: usize) -> impl Iterator<Item = (usize, f32)> + Clone {
        let (start, spacing) = (self.start + bin as f32 * self.step, self.step / samples as f32);
        let (last, share) = (self.length - 1, 1.0 / samples as f32);
        (0..samples)
            .map(move |sample| start + (sample as f32 + 0.5) * spacing)
            .filter(move |position| (-1.0..=self.length as f32).contains(position))
            .flat_map(move |position| {
                let clamped = position.clamp(0.0, last as f32);
                let near = (clamped as usize).min(last);
                let fraction = clamped - near as f32;
                [(near, share * (1.0 - fraction)), ((near + 1).min(last), share * fraction)]
            })
    }
}
