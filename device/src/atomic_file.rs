//! Files that appear whole or not at all.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// A file that has a temporary name until it is committed, and is removed if it is dropped before that.
///
/// Committing replaces whatever is at its path: a symbolic link itself, and not the link's target.
pub struct AtomicFile {
    temporary: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// With the permissions of any new file.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::create_in(folder_of(path), path)
    }

    /// Like [`create`](Self::create), with the temporary name in another folder of the same file system.
    pub fn create_in(folder: &Path, path: &Path) -> io::Result<Self> {
        // Opened by hand: the usual temporary file is one that only its owner may read.
        let temporary = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        Ok(Self { temporary, path: path.into() })
    }

    /// One that only its owner may read or write.
    pub fn create_private(path: &Path) -> io::Result<Self> {
        Ok(Self { temporary: NamedTempFile::new_in(folder_of(path))?, path: path.into() })
    }

    /// Creates, fills and commits a file.
    pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
        let mut file = Self::create(path)?;
        file.write_all(contents)?;
        file.commit()
    }

    /// For seeking, and for reading back.
    pub fn as_file(&self) -> &File {
        self.temporary.as_file()
    }

    /// Where it will appear.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits for the disk first, so that a power cut too leaves the earlier file or this one.
    pub fn commit(self) -> io::Result<()> {
        self.as_file().sync_all()?;
        self.commit_without_sync()
    }

    /// For what is cheap to make again.
    pub fn commit_without_sync(self) -> io::Result<()> {
        Ok(self.temporary.persist(self.path).map(drop)?)
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.as_file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.as_file().flush()
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(all(test, unix))]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn a_file_that_is_not_committed_leaves_only_the_earlier_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        AtomicFile::write(&path, b"earlier").unwrap();
        AtomicFile::create(&path).unwrap().write_all(b"later").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"earlier");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_replaced_and_its_target_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
        fs::write(&target, "target").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        AtomicFile::write(&link, b"new").unwrap();
        assert_eq!([link, target].map(|path| fs::read_to_string(path).unwrap()), ["new", "target"]);
    }

    #[test]
    fn permissions_are_the_usual_ones_unless_it_is_private() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["plain", "atomic", "private"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "").unwrap();
        AtomicFile::write(&paths[1], b"").unwrap();
        AtomicFile::create_private(&paths[2]).unwrap().commit().unwrap();
        let [plain, atomic, private] = paths.map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!([atomic, private], [plain, 0o600]);
    }
}
