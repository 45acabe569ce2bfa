//! Where a mask lies, and how large it is.

/// A mask's window and area, which take less work than its bits.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub(crate) window: [usize; 4],
    pub(crate) area: usize,
}

impl Footprint {
    pub(crate) fn bbox(&self) -> [f32; 4] {
        corners(self.window)
    }
}

pub(super) fn corners([left, top, width, height]: [usize; 4]) -> [f32; 4] {
    [left, top, left + width, top + height].map(|edge| edge as f32)
}
