//! Compiled kernels on disk. Whatever goes wrong here costs only the time to compile again.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use ebbtide_device::{AtomicFile, Result};
use sha2::{Digest, Sha256};

/// A file starts with the hash of the rest, because the driver takes a cubin without its length and trusts it.
const CHECKSUM_BYTES: usize = 32;

/// Programs whose graphs keep changing would otherwise fill the disk. Past this, the older half goes.
const MAX_FILES: usize = 4096;

pub(super) struct Cache(PathBuf);

impl Cache {
    pub fn of_user() -> Option<Self> {
        let named = env::var_os(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" }).map(PathBuf::from);
        let root = named.filter(|root| root.is_absolute()).or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(Self(root.join("ebbtide").join("kernels")))
    }

    /// `key` is everything that the result depends on.
    pub fn get_or_make(&self, key: &[&str], make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let name: String = Sha256::digest(key.join("\0")).iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.0.join(name);
        if let Some(found) = read(&path) {
            return Ok(found);
        }
        let made = make()?;
        let _ = self.write(&path, &made);
        Ok(made)
    }

    fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        self.prune(MAX_FILES)?;
        let mut file = AtomicFile::create_private(path)?;
        file.write_all(&Sha256::digest(contents))?;
        file.write_all(contents)?;
        file.commit_without_sync()
    }

    fn prune(&self, most: usize) -> io::Result<()> {
        let mut files = Vec::from_iter(fs::read_dir(&self.0)?.flatten());
        if files.len() >= most {
            files.sort_by_cached_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
            files[..files.len() - most / 2].iter().for_each(|file| drop(fs::remove_file(file.path())));
        }
        Ok(())
    }
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (checksum, contents) = file.split_at_checked(CHECKSUM_BYTES)?;
    (Sha256::digest(contents)[..] == *checksum).then(|| contents.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(cache: &Cache, key: &[&str], if_missing: u8) -> u8 {
        cache.get_or_make(key, || Ok(vec![if_missing; 100])).unwrap()[99]
    }

    #[test]
    fn each_key_is_made_once() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().join("new"));
        assert_eq!([get(&cache, &["a", "b"], 1), get(&cache, &["ab", ""], 2), get(&cache, &["a", "b"], 3)], [1, 2, 1]);
    }

    #[test]
    fn a_damaged_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().into());
        get(&cache, &["a"], 0);
        let path = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        for length in [1, 32, 131] {
            fs::write(&path, &fs::read(&path).unwrap()[..length.into()]).unwrap();
            assert_eq!([get(&cache, &["a"], length), get(&cache, &["a"], 0)], [length; 2]);
        }
    }

    #[test]
    fn a_full_cache_keeps_its_newer_half() {
        let folder = tempfile::tempdir().unwrap();
        for age in 0..8 {
            let file = fs::File::create(folder.path().join(age.to_string())).unwrap();
            file.set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(60 * age)).unwrap();
        }
        let left = |most| {
            Cache(folder.path().into()).prune(most).unwrap();
            Vec::from_iter((0..8).filter(|age| folder.path().join(age.to_string()).exists()))
        };
        assert_eq!((left(9).len(), left(8)), (8, vec![0, 1, 2, 3]));
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache(file.path().join("kernels"));
        assert_eq!([get(&cache, &["a"], 1), get(&cache, &["a"], 2)], [1, 2]);
    }
}
