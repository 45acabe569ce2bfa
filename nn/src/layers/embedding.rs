use ebbtide_autograd::{Param, Tensor, embed};
use ebbtide_device::{DType, Shape};

use crate::{Init, Linear, Module};

/// A table with one learnt vector for each index, such as a token.
///
/// ```
/// # use ebbtide_autograd::Tensor;
/// # use ebbtide_device::{DType, Device};
/// # use ebbtide_nn::*;
/// # let device = Device::dry();
/// let table = Embedding::new(1000, 64, &mut Init::new(&device, 0));
/// let head = table.tied_output();
/// let vectors = table.forward(Tensor::from_slice(&[5, 42, 7], [1, 3], &device), DType::BF16);
/// assert_eq!(head.forward(vectors).dims(), [1, 3, 1000]);
/// ```
#[derive(Debug, Module)]
#[non_exhaustive]
#[must_use]
pub struct Embedding {
    /// `[entries, width]`.
    pub weight: Param,
}

impl Embedding {
    /// `entries` vectors of `width` values, drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(entries: usize, width: usize, init: &mut Init) -> Self {
        Self { weight: Param::new(init.normal([entries, width], 1.0)) }
    }

    /// An output layer from `width` features to a logit for each entry, whose weight is this very table.
    pub fn tied_output(&self) -> Linear {
        Linear { weight: self.weight.clone(), bias: None, adapter: Default::default() }
    }

    /// `i32` indices `[…]` to their vectors `[…, width]` in `dtype`. A negative index, as for padding, gives zeros.
    /// One past the table is an [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange). Saves the indices.
    #[track_caller]
    pub fn forward(&self, indices: Tensor, dtype: DType) -> Tensor {
        let fits = indices.dtype() == DType::I32 && dtype.is_float();
        assert!(fits, "Embedding needs i32 indices and a float dtype, got {indices:?} and {dtype}");
        let (table, count) = (self.weight.tensor(), indices.count());
        let shape = Shape::from_iter(indices.shape().iter().copied().chain([table.shape()[1]]));
        embed(table, indices.reshape([count]), dtype).reshape(shape)
    }
}
