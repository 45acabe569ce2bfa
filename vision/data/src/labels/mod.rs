//! Labelled photos on disk. Every format is read into the same form as a COCO file.

mod check;
mod classes;
mod contrast;
mod dataset;
mod entry;
mod folder;
mod json;
mod kind;
mod layout;
mod listing;
mod locate;
mod mask_files;
mod object;
mod open;
mod options;
mod outline;
mod photo_file;
mod problem;
mod repeats;
mod results;
mod scalar;
mod spelling;
mod split;
mod tools;

pub use check::Checked;
pub use dataset::{ClassCount, CocoDataset};
pub use layout::{Layout, Source};
pub use options::CheckOptions;
pub use problem::Problem;
pub use results::{ScoredResults, score_results};
