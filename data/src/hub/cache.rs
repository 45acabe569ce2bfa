//! A model's folder in the cache that Hugging Face's own tools use.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ebbtide_device::{AtomicFile, Error, Result};

pub(super) struct ModelCache {
    pub folder: PathBuf,
}

impl ModelCache {
    pub fn new(root: &Path, owner: &str, model: &str) -> Self {
        Self { folder: root.join(format!("models--{owner}--{model}")) }
    }

    /// The file of this name, at the commit that the main branch had when it was last asked for.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.main_ref()).ok()?;
        Some(self.snapshot(commit.trim(), name)).filter(|path| path.is_file())
    }

    /// An empty file, for [`insert`](Self::insert) once it is whole.
    pub fn create(&self, commit: &str, name: &str) -> io::Result<AtomicFile> {
        fs::create_dir_all(&self.folder)?;
        AtomicFile::create_in(&self.folder, &self.snapshot(commit, name))
    }

    /// Puts a file in its place, and points the main branch at its commit.
    pub fn insert(&self, file: AtomicFile, commit: &str) -> Result<PathBuf> {
        let path = file.path().to_owned();
        put_in_place(file)?;
        let mut main_ref = AtomicFile::create_in(&self.folder, &self.main_ref()).map_err(Error::io(&self.folder))?;
        main_ref.write_all(commit.as_bytes()).map_err(Error::io(self.main_ref()))?;
        put_in_place(main_ref).map(|()| path)
    }

    fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    fn main_ref(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }
}

fn put_in_place(file: AtomicFile) -> Result<()> {
    let path = file.path().to_owned();
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    file.commit().map_err(Error::io(path))
}
