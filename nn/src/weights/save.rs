use std::{cmp::Reverse, collections::BTreeMap, fs::File, io::Write, path::Path};

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Element, Error, Result, bf16, f16};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{VERSION, VERSION_KEY, expect_distinct_names};
use crate::Module;

/// Writes a module's parameters as a safetensors file, which PyTorch can load. The file appears whole or not at all.
///
/// Tensors are row-major, and a tied one is written under each of its names. Beside `metadata`, the file holds the
/// keys `format` and `ebbtide_format_version`, which are reserved. The same values give the same bytes.
pub fn save_weights(module: &dyn Module, path: impl AsRef<Path>, metadata: &[(&str, &str)]) -> Result<()> {
    save_tensors(tensors_of(module), path.as_ref(), metadata)
}

pub(crate) fn tensors_of(module: &dyn Module) -> Vec<(String, Tensor)> {
    module.parameters().into_iter().map(|(name, param)| (name, param.tensor())).collect()
}

/// Like [`save_weights`]. A view is copied only while it is written.
#[doc(hidden)]
pub fn save_tensors(mut tensors: Vec<(String, Tensor)>, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
    expect_distinct_names(&tensors, path)?;
    let mut notes = BTreeMap::from([("format".into(), "pt".into()), (VERSION_KEY.into(), VERSION.to_string())]);
    for &(key, value) in metadata {
        if notes.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(Error::invalid(format!("the metadata key `{key}` is reserved, or given twice")));
        }
    }
    // Wider elements go first, so that every tensor is aligned.
    tensors.sort_by_cached_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name.clone()));
    let (mut header, mut end) = (Map::from_iter([("__metadata__".into(), json!(notes))]), 0);
    for (name, tensor) in &tensors {
        let offsets = [end, end + tensor.count() * tensor.dtype().size()];
        let entry =
            json!({"dtype": stored_as(tensor.dtype())?.0, "shape": tensor.shape()[..], "data_offsets": offsets});
        header.insert(name.to_string(), entry);
        end = offsets[1];
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let unwritable = |cause| Error::file(path, cause);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Opened by hand: the usual temporary file is one that only its owner may read.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map_err(unwritable)?;
    let mut write = |bytes: &[u8]| file.as_file_mut().write_all(bytes).map_err(unwritable);
    write(&(header.len() as u64).to_le_bytes())?;
    write(&header)?;
    for (_, tensor) in &tensors {
        write(&stored_as(tensor.dtype())?.1(tensor)?)?;
    }
    file.as_file().sync_all().map_err(unwritable)?;
    file.persist(path).map(drop).map_err(|failure| unwritable(failure.error))
}

type Download = fn(&Tensor) -> Result<Vec<u8>>;

fn stored_as(dtype: DType) -> Result<(Dtype, Download)> {
    fn bytes<T: Element>(tensor: &Tensor) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&tensor.to_vec::<T>()?).to_vec())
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
