mod batch_norm;
mod conv;
mod dropout;
mod epilogue;
mod linear;
mod resample;

pub use batch_norm::BatchNorm2d;
pub use conv::{Conv2d, ConvTranspose2d};
pub use dropout::Dropout;
pub use epilogue::Epilogue;
pub use linear::Linear;
pub use resample::{AvgPool2d, MaxPool2d, Upsample};
