use std::{collections::BTreeMap, fs, path::Path};

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device, Element, Error, Result};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

/// Named arrays of `f32`, `i32` or `u8` on the host, as in a safetensors file. A missing name is a panic.
#[derive(Default)]
pub struct Arrays(BTreeMap<String, Array>);

struct Array {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn dtype_in_file<T: Element>() -> Dtype {
    match T::DTYPE {
        DType::F32 => Dtype::F32,
        DType::I32 => Dtype::I32,
        DType::U8 => Dtype::U8,
        other => panic!("arrays hold no {other}"),
    }
}

impl Arrays {
    /// From the bytes of a file.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let tensors = SafeTensors::deserialize(bytes).map_err(Error::invalid)?;
        let own =
            |view: TensorView| Array { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
        Ok(Self(tensors.iter().map(|(name, view)| (name.into(), own(view))).collect()))
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&fs::read(path).map_err(|cause| Error::file(path, cause))?)
    }

    /// Writes a file.
    pub fn write(&self, path: &Path) -> Result<()> {
        let views = self.0.iter().map(|(name, Array { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).expect("the bytes fill the shape"))
        });
        safetensors::serialize_to_file(views, None, path).map_err(|cause| Error::file(path, cause))
    }

    /// The names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// An array's values, in row-major order.
    pub fn get<T: Element>(&self, name: &str) -> Vec<T> {
        let array = self.0.get(name).unwrap_or_else(|| panic!("there is no array {name}"));
        assert_eq!(array.dtype, dtype_in_file::<T>(), "the dtype of {name}");
        bytemuck::pod_collect_to_vec(&array.bytes)
    }

    /// An array, copied to a device.
    pub fn tensor<T: Element>(&self, name: &str, device: &Device) -> Tensor {
        Tensor::from_slice(&self.get::<T>(name), &self.0[name].shape[..], device)
    }

    /// Adds row-major values.
    pub fn insert<T: Element>(&mut self, name: impl Into<String>, values: &[T], shape: &[usize]) {
        let bytes = bytemuck::cast_slice(values).into();
        self.0.insert(name.into(), Array { dtype: dtype_in_file::<T>(), shape: shape.into(), bytes });
    }

    /// Adds a tensor's values.
    pub fn insert_tensor(&mut self, name: impl Into<String>, tensor: &Tensor) -> Result<()> {
        match tensor.dtype() {
            DType::I32 => self.insert(name, &tensor.to_vec::<i32>()?, &tensor.shape()),
            DType::U8 => self.insert(name, &tensor.to_vec::<u8>()?, &tensor.shape()),
            _ => self.insert(name, &tensor.to_vec::<f32>()?, &tensor.shape()),
        }
        Ok(())
    }
}
