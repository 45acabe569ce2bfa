//! Whether a download is a whole file of its kind.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek};

use ring::digest::{Context, SHA256};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

use super::request::{Failure, Kind};

const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Checks what came against the kind of file that `name` says, where it knows that kind. A login page or half a file
/// must not stay in the cache. Where an answer states no length, only this shows that it was cut.
pub(super) fn verify(file: &File, name: &str, length: u64) -> Result<(), Failure> {
    let (format, is_cut) = if name.ends_with(".safetensors") {
        match stated_length(file) {
            Some(stated) if stated == length => return Ok(()),
            stated => ("safetensors", stated > Some(length)),
        }
    } else if name.ends_with(".json") {
        match read_json::<IgnoredAny>(file, u64::MAX) {
            Ok(_) => return Ok(()),
            Err(error) => ("JSON", error.is_eof()),
        }
    } else {
        return Ok(());
    };
    let kind = if is_cut { Kind::Transient(None) } else { Kind::Permanent };
    Err(kind.because(format!("the {length} bytes that came are not a whole {format} file")))
}

/// Reads no more than `max_bytes`, and skips a byte-order mark.
pub(super) fn read_json<T: DeserializeOwned>(mut file: &File, max_bytes: u64) -> serde_json::Result<T> {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    file.rewind().map_err(serde_json::Error::io)?;
    let mut reader = io::BufReader::new(file.take(max_bytes));
    if reader.fill_buf().map_err(serde_json::Error::io)?.starts_with(MARK) {
        reader.consume(MARK.len());
    }
    serde_json::from_reader(reader)
}

/// In lower-case hexadecimal.
pub(super) fn sha256(mut file: &File) -> io::Result<String> {
    file.rewind()?;
    let (mut reader, mut hash) = (io::BufReader::with_capacity(1 << 20, file), Context::new(&SHA256));
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The length that a safetensors file's header gives it.
fn stated_length(mut file: &File) -> Option<u64> {
    let mut prefix = [0; 8];
    file.rewind().and_then(|()| file.read_exact(&mut prefix)).ok()?;
    let header_length = Some(u64::from_le_bytes(prefix)).filter(|&length| length <= MAX_HEADER_BYTES)?;
    let header: Map<String, Value> = serde_json::from_reader(io::BufReader::new(file.take(header_length))).ok()?;
    let ends = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64());
    ends.max()?.checked_add(8 + header_length)
}
