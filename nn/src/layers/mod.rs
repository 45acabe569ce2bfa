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
pub(crate) use dropout::Draws;
pub use dropout::{Dropout, keep_seeds_by_rank};
pub use embedding::Embedding;
pub use epilogue::Epilogue;
pub use linear::Linear;
pub use resample::{AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d, Upsample};
pub use sample_norm::{GroupNorm, LayerNorm, RmsNorm};
