//! Detections as the files of labelling tools and spreadsheets.
//!
//! ```
//! use ebbtide_vision_data::{Detection, write};
//!
//! let found = [Detection::new([10.0, 10.0, 30.0, 20.0], 1, 0.9, vec![1.0; 28 * 28], [40, 40])];
//! let labelme = write::labelme("photo.jpg", [40, 40], &found, &["brick".into()]);
//! assert!(labelme.contains("brick") && write::yolo_labels(&found).starts_with("0 0."));
//! ```

mod labels;
mod photo;
mod polygons;
mod table;
mod trace;

pub use labels::{labelme, yolo_data, yolo_labels};
pub use photo::PhotoCopy;
pub use polygons::polygons;
pub use table::{TableWriter, as_text};
