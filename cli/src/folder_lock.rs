//! One writer to a folder.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use ebbtide::{Error, Result};

/// The lock lasts until the file is dropped or the process ends, however it ends.
pub fn take(folder: &Path, if_taken: &str) -> Result<File> {
    let lock = File::open(folder).map_err(|cause| Error::file(folder, cause))?;
    // Some network file systems have no locks, and a writer there goes without.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Err(Error::file(folder, if_taken));
    }
    Ok(lock)
}
