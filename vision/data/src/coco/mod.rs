//! Labelled photos on disk. A folder of masks is read into the same form as a COCO file.

mod check;
mod classes;
mod contrast;
mod dataset;
mod entry;
mod folder;
mod json;
mod layout;
mod listing;
mod locate;
mod mask_files;
mod object;
mod open;
mod options;
mod outline;
mod problem;
mod repeats;
mod results;
mod scalar;
mod spelling;
mod split;

pub use check::Checked;
pub use dataset::{ClassCount, CocoDataset};
pub use layout::{Layout, Source};
pub use options::CheckOptions;
pub use problem::Problem;
pub use results::{ScoredResults, score_results};
