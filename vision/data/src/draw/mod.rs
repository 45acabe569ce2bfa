//! Writes what was labelled or found: overlays, masks as PNG, and COCO results.
//!
//! ```
//! use ebbtide_vision_data::{Dataset, Shapes, draw::{FileNames, Overlay}};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let (shapes, mut names) = (Shapes::new(1, 128, 0), FileNames::default());
//! let sample = shapes.get(0)?;
//! let path = folder.path().join(names.stem(sample.photo.name()) + ".png");
//! Overlay::new(sample.photo).objects(&sample.target, shapes.classes()).save(path)?;
//! # Ok::<(), ebbtide_vision_data::Error>(())
//! ```

mod names;
mod overlay;
mod png;
mod results;
mod text;

pub use names::FileNames;
pub use overlay::Overlay;
pub use png::{save_instance_ids, save_mask};
pub use results::ResultsWriter;

/// The name of a label, or its number if it has none.
pub(crate) fn class_name(classes: &[String], label: u32) -> String {
    classes.get((label as usize).wrapping_sub(1)).cloned().unwrap_or_else(|| label.to_string())
}
