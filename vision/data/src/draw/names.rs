//! File names made from names that came with the data.

use std::collections::{HashMap, HashSet};
use std::path::Path;

const MAX_BYTES: usize = 150;

/// Gives out file names that stay inside their folder, and differ from each other even where case is ignored.
#[derive(Debug, Default)]
pub struct FileNames {
    taken: HashSet<String>,
    repeats: HashMap<String, usize>,
}

impl FileNames {
    /// The last part of `name` without its extension, in letters, digits, `-`, `_` and inner dots.
    /// A stem that was given out before gets `-2`, `-3` and so on.
    pub fn stem(&mut self, name: &str) -> String {
        let last_part = name.rsplit(['/', '\\']).next().unwrap_or_default();
        let written = Path::new(last_part).file_stem().unwrap_or_default().to_string_lossy();
        let plain = written.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
        let base = match plain[..plain.floor_char_boundary(MAX_BYTES)].trim_matches('.') {
            "" => "unnamed",
            base => base,
        };
        let repeats = self.repeats.entry(base.to_lowercase()).or_default();
        loop {
            *repeats += 1;
            let stem = if *repeats == 1 { base.to_owned() } else { format!("{base}-{repeats}") };
            if self.taken.insert(stem.to_lowercase()) {
                return stem;
            }
        }
    }
}
