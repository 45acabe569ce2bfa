//! The JSON files that go with weights.

use std::{fs::File, io::Read, path::Path};

use serde::de::DeserializeOwned;

/// As for a safetensors header.
const MAX_BYTES: u64 = 100_000_000;

/// Reads a file that holds one JSON object. The error is the cause alone, without the path.
#[doc(hidden)]
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).map_err(|it| it.to_string())?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("it is past the limit of {MAX_BYTES} bytes"));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|cause| format!("it is no JSON object of the right kind: {cause}"))
}
