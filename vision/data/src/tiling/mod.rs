//! How a detector sees a photo that is too large to take whole.

mod choice;

use serde::{Deserialize, Serialize};

/// Scales every photo by one factor, and cuts it into square tiles that overlap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tiling {
    /// The model's pixels for each of the photo's.
    pub scale: f32,
    /// A tile's side, in the model's pixels.
    pub side: usize,
    /// The least that neighbouring tiles share, in the model's pixels.
    pub overlap: usize,
}

impl Tiling {
    /// Says what is wrong with it, if anything.
    pub fn check(&self) -> Result<(), String> {
        let Self { scale, side, overlap } = *self;
        if !(0.01..=8.0).contains(&scale) {
            return Err(format!("the scale is from 0.01 to 8, not {scale}"));
        }
        if !(32..=8192).contains(&side) {
            return Err(format!("a tile's side is from 32 to 8192, not {side}"));
        }
        if overlap > side / 2 {
            return Err(format!("tiles of {side} overlap by at most {}, not {overlap}", side / 2));
        }
        Ok(())
    }
}
