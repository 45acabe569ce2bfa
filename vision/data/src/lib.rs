//! Photos, instance masks, data sets and COCO scoring. Everything here runs on the host and holds no tensors.
//!
//! Sizes read `[width, height]`, and boxes read `[x1, y1, x2, y2]` in pixels.
//!
//! ```
//! use std::sync::Arc;
//! use ebbtide_vision_data::{Loader, LoaderOptions, Shapes};
//!
//! let shapes = Arc::new(Shapes::new(100, 64, 0));
//! for batch in Loader::new(shapes, LoaderOptions::new(8).seed(1))?.take(3) {
//!     assert_eq!(batch?.len(), 8);
//! }
//! # Ok::<(), ebbtide_vision_data::Error>(())
//! ```

mod bilinear;
mod dataset;
mod detection;
pub mod draw;
mod file;
mod labels;
mod loader;
mod mask;
mod photo;
#[doc(hidden)]
pub mod predictions;
mod resize;
mod sample;
mod score;
mod shapes;
mod tiling;
pub mod write;

pub use dataset::{Dataset, Truth};
pub use detection::Detection;
#[doc(inline)]
pub use ebbtide_data::hub;
pub use ebbtide_data::{DataLoader, Epoch};
pub use ebbtide_device::{Error, Result};
pub use labels::{
    CheckOptions, Checked, ClassCount, CocoDataset, Layout, Problem, ScoredResults, Source, score_results,
};
pub use loader::{Loader, LoaderOptions};
pub use mask::Mask;
pub use photo::{Contrast, Photo};
pub use resize::Resize;
pub use sample::{Sample, Target};
pub use score::{COCO_DETECTIONS, MAX_DETECTIONS, Scorer, Scores, detections_for};
pub use shapes::Shapes;
pub use tiling::Tiling;
