//! A training framework whose autograd is built around GPU memory.

#[cfg(feature = "burn")]
pub mod burn;
pub mod language;
mod open_device;
pub mod parallel;
pub mod plan;

pub use ebbtide_autograd::{
    AttentionOptions, ConvOptions, Generator, Gradients, Operand, Order, Pair, Param, PoolOptions, Tensor,
};
pub use ebbtide_autograd::{checkpoint, is_grad_enabled, no_grad};
pub use ebbtide_cuda::{CudaCard, CudaLibrary, CudaSetup};
pub use ebbtide_device::{
    Bytes, DType, Device, DeviceKind, Element, Error, MemoryStats, OutOfMemory, Result, Shape, bf16, f16,
};
pub use ebbtide_device::{
    Category, Ceilings, Holder, MemoryReport, Phase, Profile, ProfileRow, Timeline, TimelinePoint, scope,
};
#[doc(inline)]
pub use ebbtide_nn as nn;
#[doc(inline)]
pub use ebbtide_vision as vision;
pub use ebbtide_vision::data::{DataLoader, Epoch};
pub use open_device::OpenDevice;

/// What an op of your own is made of. The built-in ops use the same parts.
pub mod op {
    pub use ebbtide_autograd::{Call, Saved, Slots, TapeEntry, grad_check};
    pub use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel};
}

/// What a training loop needs, for `use ebbtide::prelude::*`.
pub mod prelude {
    pub use crate::nn::{AdamW, Epilogue, Init, LossScale, Module, Optimizer, ParamGroup, Schedule, Sgd};
    pub use crate::nn::{AdaptiveAvgPool2d, AdaptiveMaxPool2d};
    pub use crate::nn::{AvgPool2d, BatchNorm2d, Conv2d, ConvTranspose2d, Dropout, Linear, MaxPool2d, Upsample};
    pub use crate::nn::{Embedding, GroupNorm, LayerNorm, RmsNorm};
    pub use crate::{AttentionOptions, ConvOptions, Order, PoolOptions, checkpoint, no_grad};
    pub use crate::{Bytes, DType, DataLoader, Device, DeviceKind, Generator, Gradients, OpenDevice, Param, Tensor};
}
