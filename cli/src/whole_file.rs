//! Files that appear whole or not at all.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use ebbtide::{Error, Result};

pub fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().expect("it is within a folder");
    let write = || -> io::Result<()> {
        // Opened by hand: the usual temporary file is one that only its owner may read.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        file.as_file_mut().write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|cause| Error::file(path, cause))
}
