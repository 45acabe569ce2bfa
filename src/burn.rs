//! Exchanging data with [Burn](https://burn.dev) 0.22, by way of the host. It needs the feature `burn`.
//!
//! Gradients do not cross: each framework keeps its own tape.

use std::fmt::Display;

use burn_tensor::{DType as BurnDType, Shape as BurnShape, TensorData};

use crate::{DType, Device, Element, Error, Result, Shape, Tensor, bf16, f16};

/// Copies what a Burn tensor's `into_data` gave to a device, in the dtype that [`from_dtype`] names.
///
/// It fails for a dtype or shape that has no twin here, and for an integer that `i32` does not hold.
#[track_caller]
pub fn from_data(data: &TensorData, device: &Device) -> Result<Tensor> {
    let (dtype, shape) = (from_dtype(data.dtype())?, from_shape(data.shape())?);
    Ok(match data.dtype() {
        BurnDType::F32 => Tensor::from_slice(values::<f32>(data)?, shape, device),
        BurnDType::BF16 => Tensor::from_slice(values::<bf16>(data)?, shape, device),
        BurnDType::F16 => Tensor::from_slice(values::<f16>(data)?, shape, device),
        BurnDType::I32 => Tensor::from_slice(values::<i32>(data)?, shape, device),
        BurnDType::U8 => Tensor::from_slice(values::<u8>(data)?, shape, device),
        BurnDType::I64 => Tensor::from_slice(&narrowed::<i64>(data)?, shape, device),
        BurnDType::U64 => Tensor::from_slice(&narrowed::<u64>(data)?, shape, device),
        BurnDType::U32 => Tensor::from_slice(&narrowed::<u32>(data)?, shape, device),
        // The rest lose nothing on the way.
        _ if dtype == DType::I32 => Tensor::from_slice(&Vec::from_iter(data.iter::<i32>()), shape, device),
        _ if dtype == DType::U8 => {
            Tensor::from_slice(&Vec::from_iter(data.iter::<bool>().map(u8::from)), shape, device)
        }
        _ => Tensor::from_slice(&Vec::from_iter(data.iter::<f32>()), shape, device),
    })
}

/// A tensor's values in its own dtype, for a Burn tensor's `from_data`. It waits for the device.
///
/// A mask comes as `u8`, which `convert::<bool>()` turns into Burn's booleans. Burn's tensors have at least one axis,
/// so give a scalar one first.
pub fn to_data(tensor: &Tensor) -> Result<TensorData> {
    fn read<T: Element + burn_tensor::Element>(tensor: &Tensor) -> Result<TensorData> {
        Ok(TensorData::new(tensor.to_vec::<T>()?, to_shape(tensor.shape())))
    }
    match to_dtype(tensor.dtype()) {
        BurnDType::BF16 => read::<bf16>(tensor),
        BurnDType::F16 => read::<f16>(tensor),
        BurnDType::I32 => read::<i32>(tensor),
        BurnDType::U8 => read::<u8>(tensor),
        _ => read::<f32>(tensor),
    }
}

/// The dtype that Burn's data takes here. Booleans become `u8`, `Flex32` becomes `f32`, and integers other than `u8`
/// become `i32`. It fails for `f64` and for quantised data.
pub fn from_dtype(dtype: BurnDType) -> Result<DType> {
    use BurnDType::*;
    match dtype {
        F32 | Flex32 => Ok(DType::F32),
        BF16 => Ok(DType::BF16),
        F16 => Ok(DType::F16),
        I8 | I16 | I32 | I64 | U16 | U32 | U64 => Ok(DType::I32),
        U8 | Bool(_) => Ok(DType::U8),
        F64 => Err(Error::invalid("ebbtide has no f64: call convert::<f32>() on Burn's data first")),
        QFloat(_) => Err(Error::invalid("ebbtide has no quantised dtypes: dequantize Burn's tensor first")),
    }
}

/// Burn's name for a dtype.
pub fn to_dtype(dtype: DType) -> BurnDType {
    match dtype {
        DType::F32 => BurnDType::F32,
        DType::BF16 => BurnDType::BF16,
        DType::F16 => BurnDType::F16,
        DType::I32 => BurnDType::I32,
        DType::U8 => BurnDType::U8,
        other => unreachable!("{other} has no name in Burn"),
    }
}

/// The same sizes. It fails past [`Shape::MAX_RANK`] axes.
pub fn from_shape(shape: &BurnShape) -> Result<Shape> {
    let (sizes, most) = (shape.as_slice(), Shape::MAX_RANK);
    if sizes.len() > most {
        return Err(Error::invalid(format!("a tensor has at most {most} axes, and Burn's shape is {sizes:?}")));
    }
    Ok(sizes.into())
}

/// The same sizes.
pub fn to_shape(shape: Shape) -> BurnShape {
    shape.iter().copied().collect()
}

fn values<T: burn_tensor::Element>(data: &TensorData) -> Result<&[T]> {
    // An empty buffer need not be aligned, and Burn would refuse it for that.
    if data.num_elements() == 0 {
        return Ok(&[]);
    }
    data.as_slice().map_err(|cause| Error::invalid(format!("Burn's data cannot be read: {cause}")))
}

fn narrowed<T: burn_tensor::Element + TryInto<i32> + Display>(data: &TensorData) -> Result<Vec<i32>> {
    let narrow = |(index, &value): (usize, &T)| {
        value.try_into().map_err(|_| Error::invalid(format!("element {index} of Burn's data, {value}, is past i32")))
    };
    values(data)?.iter().enumerate().map(narrow).collect()
}
