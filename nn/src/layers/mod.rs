mod batch_norm;
mod conv;
mod dropout;
mod embedding;
mod epilogue;
mod instance_norm;
mod linear;
mod recurrent;
mod resample;
mod sample_norm;

pub use batch_norm::{BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormNd};
pub use conv::{Conv1d, Conv2d, Conv3d, ConvNd, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeNd};
pub use dropout::{Dropout, keep_seeds_by_rank};
use ebbtide_autograd::Tensor;
pub use embedding::Embedding;
pub use epilogue::Epilogue;
pub use instance_norm::{InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, InstanceNormNd};
pub use linear::Linear;
pub use recurrent::{Gru, Lstm, RecurrentOptions};
pub use resample::{AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveAvgPoolNd};
pub use resample::{AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d, AdaptiveMaxPoolNd};
pub use resample::{AvgPool1d, AvgPool2d, AvgPool3d, AvgPoolNd, MaxPool1d, MaxPool2d, MaxPool3d, MaxPoolNd};
pub use resample::{Upsample, Upsample1d, Upsample3d, UpsampleNd};
pub use sample_norm::{GroupNorm, LayerNorm, RmsNorm};

/// The end of an epilogue, unfused.
#[track_caller]
fn add_then_relu(mut y: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
    if let Some(residual) = residual {
        y = y + residual;
    }
    if relu { y.relu() } else { y }
}
