//! The inputs of a check, and the ways in which they can lie on a device.

use ebbtide::{DType, Device, Element, Tensor, bf16, f16};
use ebbtide_testing::random_values;

use crate::reference::for_each_index;

pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// How values lie in memory. Each is made on the host and then viewed, so no kernel is trusted with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lie {
    RowMajor,
    /// The second axis is the innermost.
    ChannelsLast,
    /// The last two axes are swapped.
    Transposed,
    /// Row-major, from one element into its buffer.
    Unaligned,
    /// On every other element of its buffer.
    Strided,
}

impl Lie {
    pub const ALL: [Self; 5] = [Self::RowMajor, Self::ChannelsLast, Self::Transposed, Self::Unaligned, Self::Strided];

    pub fn floats(self, values: &[f32], shape: &[usize], dtype: DType, device: &Device) -> Tensor {
        if dtype == DType::F32 {
            return self.upload(values, f32::NAN, shape, device);
        }
        if dtype == DType::F16 {
            return self.upload(
                &values.iter().copied().map(f16::from_f32).collect::<Vec<_>>(),
                f16::NAN,
                shape,
                device,
            );
        }
        self.upload(&values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>(), bf16::NAN, shape, device)
    }

    /// `filler` goes where no op should look.
    pub fn upload<T: Element>(self, values: &[T], filler: T, shape: &[usize], device: &Device) -> Tensor {
        let rank = shape.len();
        let flat = |values: Vec<T>| Tensor::from_slice(&values, [values.len()], device);
        let mut order: Vec<_> = (0..rank).collect();
        match self {
            Self::Unaligned => return flat([&[filler], values].concat()).narrow(0, 1, values.len()).reshape(shape),
            Self::Strided => {
                return flat(values.iter().flat_map(|&value| [value, filler]).collect()).step_by(0, 2).reshape(shape);
            }
            Self::ChannelsLast if rank > 2 => order[1..].rotate_left(1),
            Self::Transposed if rank > 1 => order.swap(rank - 2, rank - 1),
            _ => return Tensor::from_slice(values, shape, device),
        }
        let stored_shape: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let inverse: Vec<_> = (0..rank).map(|axis| order.iter().position(|&from| from == axis).unwrap()).collect();
        let mut stored = Vec::new();
        for_each_index(&stored_shape, |index| {
            stored.push(values[(0..rank).fold(0, |flat, axis| flat * shape[axis] + index[inverse[axis]])]);
        });
        Tensor::from_slice(&stored, stored_shape, device).permute(inverse)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// In the dtype under test.
    Activation,
    /// Tried both as an `f32` master and in the dtype under test.
    Weight,
    AlwaysF32,
}

#[derive(Clone)]
pub struct Input {
    pub shape: Vec<usize>,
    pub role: Role,
    shaping: fn(f32) -> f32,
    given: Option<Vec<f32>>,
}

/// Random values from -1 to 1.
pub fn activation(shape: &[usize]) -> Input {
    Input { shape: shape.to_vec(), role: Role::Activation, shaping: |value| value, given: None }
}

pub fn weight(shape: &[usize]) -> Input {
    Input { role: Role::Weight, ..activation(shape) }
}

pub fn always_f32(shape: &[usize]) -> Input {
    Input { role: Role::AlwaysF32, ..activation(shape) }
}

impl Input {
    pub fn shaped_by(self, shaping: fn(f32) -> f32) -> Self {
        Self { shaping, ..self }
    }

    /// From 0.5 to 2.5.
    pub fn positive(self) -> Self {
        self.shaped_by(|value| value + 1.5)
    }

    /// Halfway between multiples of 1/16, which are then safe places for kinks.
    pub fn off_grid(self) -> Self {
        self.shaped_by(|value| ((value * 16.0).floor() + 0.5) / 16.0)
    }

    pub fn with_values(self, values: Vec<f32>) -> Self {
        Self { given: Some(values), ..self }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// All are exact in `bf16`.
    pub fn values(&self, seed: u64) -> Vec<f32> {
        let values = self.given.clone().unwrap_or_else(|| random_values(self.count(), seed));
        values.into_iter().map(|value| bf16::from_f32((self.shaping)(value)).to_f32()).collect()
    }
}
