//! Reading files up to a limit, and writing them whole or not at all.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result};

const MAX_LIST_BYTES: u64 = 1 << 30;

/// Opens a file and gives its length, unless that is past `limit` bytes.
pub(crate) fn open(path: &Path, limit: u64) -> io::Result<(File, u64)> {
    let file = File::open(path)?;
    match file.metadata()?.len() {
        length if length <= limit => Ok((file, length)),
        length => Err(io::Error::other(format!("{length} bytes are past the limit of {} GiB", limit >> 30))),
    }
}

/// Reads a whole file, unless it is longer than `limit` bytes.
pub(crate) fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let (file, length) = open(path, limit)?;
        let mut bytes = Vec::with_capacity(length as usize);
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().map_err(Error::io(path))
}

/// The text in a file's bytes: UTF-8, or UTF-16 after its byte-order mark.
pub(crate) fn text<'a>(path: &Path, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Error::Annotations {
            path: path.into(),
            cause: "not UTF-8 or UTF-16 text; save it as UTF-8".into(),
        });
    }
    Ok(text)
}

/// The lines of a text file that are not blank, trimmed.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<String>> {
    let bytes = read(path, MAX_LIST_BYTES)?;
    Ok(text(path, &bytes)?
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(String::from)
        .collect())
}

/// A file under a temporary name, which is removed unless it is published. Publishing replaces a link, not its target.
pub(crate) struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl Draft {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        // `create_new` gives the usual permissions, where a plain temporary file is its owner's alone.
        let file = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), |name| File::create_new(name))?;
        Ok(Self { file, path: path.into() })
    }

    pub(crate) fn publish(self) -> io::Result<()> {
        self.file.persist(self.path).map(drop).map_err(io::Error::from)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.as_file_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
