//! Notices an `f16` overflow at inference. The box ops drop NaNs, so it would pass for an image with fewer objects.

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Error, Result};

use crate::Image;

/// The default watches nothing, and costs nothing.
#[derive(Default)]
pub(super) struct OverflowWatch {
    is_on: bool,
    /// For each watched tensor: zero, or NaN if any of its values is not finite.
    marks: Vec<Tensor>,
}

impl OverflowWatch {
    /// The other dtypes have the range of `f32`, and are not watched.
    pub fn new(dtype: DType) -> Self {
        Self { is_on: dtype == DType::F16, marks: Vec::new() }
    }

    pub fn watch(&mut self, outputs: &Tensor) {
        if self.is_on {
            self.marks.push((outputs.clone() * 0.0).sum_all().cast(DType::F32));
        }
    }

    /// Waits for the device, if anything was watched.
    pub fn check(self, images: &[Image]) -> Result<()> {
        if self.marks.is_empty() || Tensor::stack(self.marks, 0).sum_all().item::<f32>()?.is_finite() {
            return Ok(());
        }
        let names = Vec::from_iter(images.iter().map(Image::name)).join(", ");
        Err(Error::invalid(format!(
            "{names}: an activation passed 65,504, the most that f16 holds. Set the dtype to f32 or bf16"
        )))
    }
}
