//! Linear interpolation along one axis, with half-pixel centres and no antialiasing.

/// The two source pixels that one resized pixel blends.
#[derive(Clone, Copy)]
pub(crate) struct Tap {
    near: usize,
    far: usize,
    far_weight: f32,
}

impl Tap {
    /// The tap of pixel `at` when `from` pixels become `to`.
    pub(crate) fn new(at: usize, from: usize, to: usize) -> Self {
        let source = (from as f32 / to as f32 * (at as f32 + 0.5) - 0.5).max(0.0);
        let near = (source as usize).min(from - 1);
        Self { near, far: (near + 1).min(from - 1), far_weight: source - near as f32 }
    }

    #[inline]
    pub(crate) fn blend(self, value: impl Fn(usize) -> f32) -> f32 {
        value(self.near) * (1.0 - self.far_weight) + value(self.far) * self.far_weight
    }
}
