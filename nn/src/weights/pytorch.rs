//! Reads what `torch.save` wrote. The pickle is parsed as data, and no code in it is run.

use std::{collections::HashMap, io, path::Path};

use pytorch_reader::{DType, PytorchReader, Tensor};
use safetensors::Dtype;

use super::contents::{Contents, StoredTensor};

pub(super) fn open(path: &Path) -> io::Result<Contents> {
    let reader = PytorchReader::new(path).map_err(|cause| {
        io::Error::other(format!("it is truncated, damaged, or no PyTorch .pth file of plain tensors ({cause})"))
    })?;
    let tensors = reader.into_tensors().into_iter().map(|(name, tensor)| (name, stored(tensor))).collect();
    Ok(Contents { tensors, metadata: HashMap::new() })
}

fn stored(tensor: Tensor) -> StoredTensor {
    let (_, dtype, shape, read) = tensor.into_parts();
    let dtype = match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
    };
    StoredTensor { dtype, shape, has_checksum: true, read: Box::new(read) }
}
