use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    path::Path,
};

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::{DType, Element, Error, Result, bf16};
use safetensors::{Dtype, tensor::TensorView};

use super::{VERSION, VERSION_KEY, expect_distinct_names};
use crate::Module;

/// Writes a module's parameters as a safetensors file, which PyTorch can load. The file appears whole or not at all.
///
/// Tensors are row-major, and a tied one is written under each of its names. Beside `metadata`, the file holds the
/// keys `format` and `ebbtide_format_version`, which are reserved.
pub fn save_weights(module: &dyn Module, path: impl AsRef<Path>, metadata: &[(&str, &str)]) -> Result<()> {
    save_parameters(&module.parameters(), path.as_ref(), metadata)
}

pub(crate) fn save_parameters(parameters: &[(String, Param)], path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
    expect_distinct_names(parameters, path)?;
    let mut header = HashMap::from([("format".into(), "pt".into()), (VERSION_KEY.into(), VERSION.to_string())]);
    for &(key, value) in metadata {
        if header.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(Error::invalid(format!("the metadata key `{key}` is reserved, or given twice")));
        }
    }
    let values = parameters.iter().map(|(_, param)| download(&param.tensor())).collect::<Result<Vec<_>>>()?;
    let views = parameters.iter().zip(&values).map(|((name, param), (dtype, bytes))| {
        (name, TensorView::new(*dtype, param.tensor().shape().to_vec(), bytes).expect("the bytes fill the shape"))
    });
    let bytes = safetensors::serialize(views, Some(header)).map_err(|cause| Error::file(path, cause))?;
    write_atomically(path, &bytes).map_err(|cause| Error::file(path, cause))
}

fn download(tensor: &Tensor) -> Result<(Dtype, Vec<u8>)> {
    fn bytes<T: Element>(tensor: &Tensor) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&tensor.to_vec::<T>()?).to_vec())
    }
    Ok(match tensor.dtype() {
        DType::F32 => (Dtype::F32, bytes::<f32>(tensor)?),
        DType::BF16 => (Dtype::BF16, bytes::<bf16>(tensor)?),
        DType::I32 => (Dtype::I32, bytes::<i32>(tensor)?),
        DType::U8 => (Dtype::U8, bytes::<u8>(tensor)?),
        other => return Err(Error::invalid(format!("a weight file cannot hold {other}"))),
    })
}

fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    // Opened by hand: the usual temporary file is one that only its owner may read.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
