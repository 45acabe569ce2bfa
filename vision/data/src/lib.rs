//! Photos, instance masks, data sets and COCO scoring. Everything here runs on the host and holds no tensors.
//!
//! Sizes read `[width, height]`, and boxes read `[x1, y1, x2, y2]` in pixels.

mod bilinear;
mod detection;
mod error;
mod mask;
mod photo;
mod resize;
mod sample;

pub use detection::Detection;
pub use error::{Error, Result};
pub use mask::Mask;
pub use photo::Photo;
pub use resize::Resize;
pub use sample::{Sample, Target};
