use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io::{Seek, Write},
    path::Path,
};

use ebbtide_autograd::Tensor;
use ebbtide_device::{AtomicFile, DType, Element, Error, Result, bf16, f16};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{VERSION, VERSION_KEY, checksum, expect_distinct_names, open::to_floats};
use crate::Module;

/// Writes a module's parameters as a safetensors file, which PyTorch can load. The file appears whole or not at all.
/// A NaN, or an infinity in a weight, is an error that leaves the earlier file. State may be infinite, as a mask is.
///
/// Tensors are row-major, and a tied one is written under each of its names. Beside `metadata`, the file holds the
/// keys `format`, `ebbtide_format_version` and `ebbtide_checksums`, which are reserved. The same values give the same
/// bytes.
pub fn save_weights(module: &dyn Module, path: impl AsRef<Path>, metadata: &[(&str, &str)]) -> Result<()> {
    save_module(module, Vec::new(), path.as_ref(), metadata)
}

/// Like [`save_weights`], with more tensors beside the module's.
pub(crate) fn save_module(
    module: &dyn Module,
    more: Vec<(String, Tensor)>,
    path: &Path,
    metadata: &[(&str, &str)],
) -> Result<()> {
    stage_module(module, more, path, metadata)?.commit().map_err(|cause| Error::file(path, cause))
}

/// Like [`save_module`], but the file is yet to be committed.
pub(crate) fn stage_module(
    module: &dyn Module,
    more: Vec<(String, Tensor)>,
    path: &Path,
    metadata: &[(&str, &str)],
) -> Result<AtomicFile> {
    let parameters = module.parameters();
    let states = parameters.iter().filter(|(_, param)| param.is_state()).map(|(name, _)| name.as_str()).collect();
    let tensors = parameters.iter().map(|(name, param)| (name.clone(), param.tensor())).chain(more);
    stage(tensors.collect(), &states, path, metadata)
}

/// Like [`save_weights`]. A view is copied only while it is written.
#[doc(hidden)]
pub fn save_tensors(tensors: Vec<(String, Tensor)>, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
    stage(tensors, &HashSet::new(), path, metadata)?.commit().map_err(|cause| Error::file(path, cause))
}

fn stage(
    mut tensors: Vec<(String, Tensor)>,
    may_be_infinite: &HashSet<&str>,
    path: &Path,
    metadata: &[(&str, &str)],
) -> Result<AtomicFile> {
    expect_distinct_names(&tensors, path)?;
    // Wider elements go first, so that every tensor is aligned.
    tensors.sort_by_cached_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name.clone()));
    let mut header = Header::new(&tensors, metadata)?;

    let unwritable = |cause| Error::file(path, cause);
    let mut file = AtomicFile::create(path).map_err(unwritable)?;
    // The header is written again once the checksums are known, at the same length.
    file.write_all(&header.to_bytes()).map_err(unwritable)?;
    for (name, tensor) in &tensors {
        let (dtype, download) = stored_as(tensor.dtype())?;
        download(tensor, &mut |bytes| {
            if let Some(value) = first_unsound(dtype, bytes, may_be_infinite.contains(name.as_str())) {
                return Err(Error::file(path, format!("nothing was saved, because `{name}` holds {value}")));
            }
            header.checksums.insert(name, crc32fast::hash(bytes));
            file.write_all(bytes).map_err(unwritable)
        })?;
    }
    file.as_file().rewind().and_then(|()| file.write_all(&header.to_bytes())).map_err(unwritable)?;
    Ok(file)
}

fn first_unsound(dtype: Dtype, bytes: &[u8], allows_infinity: bool) -> Option<f32> {
    const PIECE_BYTES: usize = 1 << 16;
    let pieces = bytes.chunks(PIECE_BYTES).map_while(|piece| to_floats(dtype, piece));
    // A loop that cannot stop early compiles to vectors.
    let suspects = pieces.filter(|piece| !piece.iter().fold(true, |all, value| all & value.is_finite()));
    suspects.flatten().find(|value| value.is_nan() || (value.is_infinite() && !allows_infinity))
}

struct Header<'a> {
    notes: BTreeMap<String, String>,
    entries: Map<String, Value>,
    own_checksum: u32,
    checksums: BTreeMap<&'a str, u32>,
}

impl<'a> Header<'a> {
    fn new(tensors: &'a [(String, Tensor)], metadata: &[(&str, &str)]) -> Result<Self> {
        let reserved = [("format", "pt".into()), (VERSION_KEY, VERSION.to_string()), (checksum::KEY, String::new())];
        let mut notes = BTreeMap::from(reserved.map(|(key, value)| (key.to_owned(), value)));
        for &(key, value) in metadata {
            if notes.insert(key.to_owned(), value.to_owned()).is_some() {
                return Err(Error::invalid(format!("the metadata key `{key}` is reserved, or given twice")));
            }
        }
        let (mut entries, mut described, mut end) = (Map::new(), Vec::new(), 0);
        for (name, tensor) in tensors {
            let (dtype, offsets) = (stored_as(tensor.dtype())?.0, [end, end + tensor.count() * tensor.dtype().size()]);
            entries.insert(name.clone(), json!({"dtype": dtype, "shape": tensor.shape()[..], "data_offsets": offsets}));
            described.push((name.as_str(), dtype, tensor.shape().to_vec()));
            end = offsets[1];
        }
        let checksums = tensors.iter().map(|(name, _)| (name.as_str(), 0)).collect();
        Ok(Self { own_checksum: checksum::of_header(notes.iter(), described), notes, entries, checksums })
    }

    /// With its length before it.
    fn to_bytes(&self) -> Vec<u8> {
        let (mut notes, mut entries) = (self.notes.clone(), self.entries.clone());
        let checksums = [self.own_checksum].into_iter().chain(self.checksums.values().copied());
        notes.insert(checksum::KEY.into(), checksum::to_text(checksums));
        entries.insert("__metadata__".into(), json!(notes));
        let mut text = Value::Object(entries).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
    }
}

/// Lends a tensor's bytes.
type Download = fn(&Tensor, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

fn stored_as(dtype: DType) -> Result<(Dtype, Download)> {
    // Not `to_vec`: the news of a skipped step must not cost the sound weights their save.
    fn bytes<T: Element>(tensor: &Tensor, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        take(bytemuck::cast_slice(&tensor.download::<T>()?))
    }
    Ok(match dtype {
        DType::F32 => (Dtype::F32, bytes::<f32>),
        DType::BF16 => (Dtype::BF16, bytes::<bf16>),
        DType::F16 => (Dtype::F16, bytes::<f16>),
        DType::I32 => (Dtype::I32, bytes::<i32>),
        DType::U8 => (Dtype::U8, bytes::<u8>),
        other => return Err(Error::invalid(format!("a weight file cannot hold {other}"))),
    })
}
