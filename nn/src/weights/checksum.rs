//! CRC-32s in a safetensors file's metadata: one for what the header says, and then one for each tensor in the order of
//! their names. They do not depend on where the tensors lie, so a tool may write the same contents anew.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
};

use safetensors::Dtype;
use serde_json::json;

use super::contents::{Contents, StoredTensor};

pub(super) const KEY: &str = "ebbtide_checksums";

/// Of the other metadata, and of each tensor's name, dtype and shape.
pub(super) fn of_header<'a>(
    metadata: impl IntoIterator<Item = (&'a String, &'a String)>,
    tensors: impl IntoIterator<Item = (&'a str, Dtype, Vec<usize>)>,
) -> u32 {
    let metadata: BTreeMap<_, _> = metadata.into_iter().filter(|(key, _)| *key != KEY).collect();
    let tensors: BTreeMap<_, _> = tensors.into_iter().map(|(name, dtype, shape)| (name, (dtype, shape))).collect();
    crc32fast::hash(json!([metadata, tensors]).to_string().as_bytes())
}

/// Its length depends only on how many there are.
pub(super) fn to_text(checksums: impl IntoIterator<Item = u32>) -> String {
    Vec::from_iter(checksums.into_iter().map(|checksum| format!("{checksum:08x}"))).join(" ")
}

/// Verifies the header now, and each tensor whenever it is read. Files from elsewhere have no checksums.
pub(super) fn verified(Contents { mut tensors, metadata }: Contents) -> io::Result<Contents> {
    let Some(text) = metadata.get(KEY) else { return Ok(Contents { tensors, metadata }) };
    let checksums: Vec<_> = text.split(' ').map(|word| u32::from_str_radix(word, 16).ok()).collect();
    let described = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.dtype, tensor.shape.clone()));
    if checksums.len() != 1 + tensors.len() || checksums[0] != Some(of_header(&metadata, described)) {
        return Err(io::Error::other(format!("it is damaged: {}", mismatch("its header"))));
    }
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    let verify = |((name, tensor), &checksum): ((String, StoredTensor), &Option<u32>)| {
        let cause = mismatch(&format!("the tensor `{name}`"));
        let read = move || match (tensor.read)()? {
            bytes if Some(crc32fast::hash(&bytes)) == checksum => Ok(bytes),
            _ => Err(io::Error::new(ErrorKind::InvalidData, cause.clone())),
        };
        (name, StoredTensor { dtype: tensor.dtype, shape: tensor.shape, has_checksum: true, read: Box::new(read) })
    };
    Ok(Contents { tensors: tensors.into_iter().zip(&checksums[1..]).map(verify).collect(), metadata })
}

fn mismatch(what: &str) -> String {
    format!(
        "{what} does not match its checksum. If the file was edited on purpose, save it without the metadata `{KEY}`"
    )
}
