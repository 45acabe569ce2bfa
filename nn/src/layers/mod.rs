mod batch_norm;
mod conv;
mod dropout;
mod embedding;
mod epilogue;
mod linear;
mod resample;
mod sample_norm;

pub use batch_norm::BatchNorm2d;
pub use conv::{Conv2d, ConvTranspose2d};
pub use dropout::{Dropout, keep_seeds_by_rank};
use ebbtide_autograd::Tensor;
pub use embedding::Embedding;
pub use epilogue::Epilogue;
pub use linear::Linear;
pub use resample::{AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d, Upsample};
pub use sample_norm::{GroupNorm, LayerNorm, RmsNorm};

/// The end of an epilogue, unfused.
#[track_caller]
fn add_then_relu(mut y: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
    if let Some(residual) = residual {
        y = y + residual;
    }
    if relu { y.relu() } else { y }
}
