//! Reads the safetensors format: a header's length, the header as JSON, and the tensors' bytes.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    sync::Arc,
};

use parking_lot::Mutex;
use safetensors::tensor::{Metadata, TensorInfo};

use super::contents::{Contents, StoredTensor};

pub(super) const LENGTH_BYTES: usize = size_of::<u64>();
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn open(mut file: File) -> io::Result<Contents> {
    let refuse = |cause: String| Err(io::Error::other(cause));
    let file_bytes = file.seek(SeekFrom::End(0))?;
    let length = read_at(&mut file, 0, LENGTH_BYTES)?;
    let header_bytes = u64::from_le_bytes(length.try_into().expect("that many bytes were read"));
    if header_bytes > MAX_HEADER_BYTES {
        return refuse(format!("it is no safetensors file: its header is past the limit of {MAX_HEADER_BYTES} bytes"));
    }
    let data_start = LENGTH_BYTES as u64 + header_bytes;
    if data_start > file_bytes {
        return refuse(format!("it is truncated: its {file_bytes} bytes end within the header"));
    }
    let header: Metadata = match serde_json::from_slice(&read_at(&mut file, LENGTH_BYTES as u64, header_bytes as _)?) {
        Ok(header) => header,
        Err(cause) => return refuse(format!("it is no valid safetensors file: invalid JSON in its header: {cause}")),
    };
    let described = data_start.saturating_add(header.data_len() as u64);
    if described != file_bytes {
        let fault = if described > file_bytes { "is truncated" } else { "has bytes to spare" };
        return refuse(format!("it {fault}: it has {file_bytes} bytes, and its header describes {described}"));
    }

    let file = Arc::new(Mutex::new(file));
    let stored = |info: &TensorInfo| {
        let (file, (start, end)) = (file.clone(), info.data_offsets);
        let read = move || read_at(&mut file.lock(), data_start + start as u64, end - start);
        StoredTensor { dtype: info.dtype, shape: info.shape.clone(), has_checksum: false, read: Box::new(read) }
    };
    Ok(Contents {
        tensors: header.tensors().into_iter().map(|(name, info)| (name, stored(info))).collect(),
        metadata: header.metadata().clone().unwrap_or_default(),
    })
}

fn read_at(file: &mut File, start: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.seek(SeekFrom::Start(start))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}
