//! The list of the labels, their photos and the table that `predict` has written. People correct these where they lie,
//! so it tells which are still as they were written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::{Component, Path, PathBuf},
};

use ebbtide::{Error, Result};
use serde::{Deserialize, Serialize};

pub const LEDGER: &str = "written.jsonl";

#[derive(Serialize, Deserialize)]
struct Line {
    file: PathBuf,
    /// A photo has none.
    crc32c: Option<u32>,
}

/// Each file's path within the folder, and its checksum.
pub struct Ledger {
    folder: PathBuf,
    files: BTreeMap<PathBuf, Option<u32>>,
}

impl Ledger {
    /// A file is noted before it is written, so a run that is cut short leaves none that is not.
    pub fn note(folder: &Path, file: &str, contents: Option<&[u8]>) -> Result<()> {
        let (path, line) = (folder.join(LEDGER), Line { file: file.into(), crc32c: contents.map(crc32c::crc32c) });
        let ledger = File::options().create(true).append(true).open(&path);
        let line = format!("{}\n", serde_json::json!(line));
        ledger.and_then(|mut ledger| ledger.write_all(line.as_bytes())).map_err(|cause| Error::file(&path, cause))
    }

    /// It passes over a torn line, and any that names a file outside the `roots` of the folder.
    pub fn read(folder: &Path, roots: &[&str]) -> Self {
        let bytes = fs::read(folder.join(LEDGER)).unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Line>);
        let is_within = |Line { file, .. }: &Line| {
            file.components().all(|part| matches!(part, Component::Normal(_)))
                && roots.iter().any(|root| file.starts_with(root))
        };
        Self { folder: folder.into(), files: lines.filter(is_within).map(|line| (line.file, line.crc32c)).collect() }
    }

    /// Whether it names this file, or one in this folder.
    pub fn names(&self, path: &Path) -> bool {
        self.files.range(path.to_owned()..).next().is_some_and(|(file, _)| file.starts_with(path))
    }

    pub fn first_edited(&self) -> Option<PathBuf> {
        let checked = self.files.iter().filter_map(|(file, checksum)| Some((self.folder.join(file), (*checksum)?)));
        let mut edited = checked.filter(|(path, sum)| fs::read(path).is_ok_and(|bytes| crc32c::crc32c(&bytes) != *sum));
        edited.next().map(|(path, _)| path)
    }

    /// Removes its files, the folders that this empties, and last of all itself.
    pub fn remove_all(self) -> Result<()> {
        for file in self.files.keys().map(PathBuf::as_path).chain([Path::new(LEDGER)]) {
            let path = self.folder.join(file);
            if path.is_file() {
                fs::remove_file(&path).map_err(|cause| Error::file(&path, cause))?;
            }
            for folder in path.ancestors().take(file.components().count()).skip(1) {
                // This fails if anything is left in it.
                fs::remove_dir(folder).ok();
            }
        }
        Ok(())
    }
}
