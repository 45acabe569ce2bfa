//! Notices outputs that are not finite, at inference. The box ops drop NaNs, so they would pass for fewer objects.

use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{DType, Error, Result, kernels::FindNotFinite};

use crate::Image;

/// The default watches nothing, and costs nothing.
#[derive(Default)]
pub(super) struct OverflowWatch {
    dtype: Option<DType>,
    /// Zero, or NaN if any value that was watched is not finite.
    mark: Option<Tensor>,
}

impl OverflowWatch {
    pub fn new(dtype: DType) -> Self {
        Self { dtype: Some(dtype), mark: None }
    }

    pub fn watch(&mut self, outputs: &[Tensor]) {
        if self.dtype.is_some() {
            self.mark = Some(mark(outputs.iter().chain(&self.mark)));
        }
    }

    /// Waits for the device, if anything was watched.
    pub fn check(self, images: &[Image]) -> Result<()> {
        if self.mark.map(|mark| mark.item()).transpose()?.is_none_or(f32::is_finite) {
            return Ok(());
        }
        let cause = match self.dtype {
            Some(DType::F16) => "an activation passed 65,504, the most that f16 holds. Set the dtype to f32 or bf16",
            _ => "the model's outputs are not finite: its training diverged, or its weights are damaged",
        };
        Err(Error::invalid(format!("{}: {cause}", Vec::from_iter(images.iter().map(Image::name)).join(", "))))
    }
}

fn mark<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Tensor {
    let dense: Vec<_> = tensors.map(|tensor| tensor.clone().to_layout(tensor.layout().packed())).collect();
    Call::new(dense[0].device(), FindNotFinite).inputs(&dense).output([], DType::F32).run()
}
