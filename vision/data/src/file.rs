//! Reading files up to a limit.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::{Error, Result};

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Opens a file and gives its length, unless that is past `limit` bytes.
pub(crate) fn open(path: &Path, limit: u64) -> io::Result<(File, u64)> {
    let file = File::open(path)?;
    match file.metadata()?.len() {
        length if length <= limit => Ok((file, length)),
        length => {
            let (count, unit) = if limit < 1 << 30 { (limit >> 20, "MiB") } else { (limit >> 30, "GiB") };
            Err(io::Error::other(format!("{length} bytes are past the limit of {count} {unit}")))
        }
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

pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(text(path, &read(path, MAX_TEXT_BYTES)?)?.into_owned())
}

/// The lines of a text file that are not blank, trimmed.
pub(crate) fn read_lines(path: &Path) -> Result<Vec<String>> {
    Ok(read_text(path)?.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect())
}
