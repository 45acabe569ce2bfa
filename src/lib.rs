//! A training framework whose autograd is built around GPU memory.
//!
//! Models are plain structs, and the loop is yours. This one learns whether two numbers have the same sign:
//!
//! ```
//! use ebbtide::prelude::*;
//!
//! #[derive(Module)]
//! struct Net {
//!     hidden: Linear,
//!     head: Linear,
//! }
//!
//! impl Net {
//!     fn forward(&self, x: Tensor) -> Tensor {
//!         self.head.forward(self.hidden.forward(x).gelu())
//!     }
//! }
//!
//! let device = Device::best()?;
//! let init = &mut Init::new(&device, 0);
//! let mut net = Net { hidden: Linear::new(2, 32, init), head: Linear::new(32, 2, init) };
//! let points = init.normal([256, 2], 1.0);
//! let labels = (points.clone().slice(1, ..1) * points.clone().slice(1, 1..)).gt(0).cast(DType::I32).squeeze(1);
//!
//! let mut optimizer = AdamW::new(0.02);
//! for _ in 0..100 {
//!     let loss = net.forward(points.clone()).cross_entropy(labels.clone());
//!     optimizer.step(&mut net, loss.backward()?)?;
//! }
//!
//! let accuracy = no_grad(|| net.forward(points)).argmax(1).eq(labels).mean_all();
//! assert!(accuracy.item::<f32>()? > 0.95);
//! # Ok::<(), ebbtide::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | Compute, and take gradients | [`Tensor`], [`Tensor::backward`], [`no_grad`] |
//! | Build, train and save a model | [`nn`], [`DataLoader`] |
//! | Need less memory | [`Device::set_budget`], [`checkpoint`], [`Tensor::backward_onto`] |
//! | See where memory goes, or predict it without a GPU | [`Device::memory_report`], [`plan`](mod@plan) |
//! | Start from a known model | [`vision`], [`language`], [`hub`] |
//! | Add an op | [`op`] |
//! | Train on several GPUs | [`parallel`] |
//!
//! The default features `vision` and `hub` give the modules of those names, and `vision` turns `hub` on.

#[cfg(feature = "burn")]
pub mod burn;
pub mod plan;

pub use ebbtide_autograd::{
    AttentionOptions, ConvOptions, Generator, Gradients, KvCache, Operand, Order, Pair, Param, PoolOptions, Sides,
    Tensor,
};
pub use ebbtide_autograd::{BceOptions, CrossEntropyOptions, CtcOptions, KlDivOptions, Reduction};
pub use ebbtide_autograd::{GridPadding, GridSampleOptions};
pub use ebbtide_autograd::{checkpoint, is_grad_enabled, no_grad};
pub use ebbtide_cuda::{CudaCard, CudaLibrary, CudaSetup};
#[cfg(feature = "hub")]
#[doc(inline)]
pub use ebbtide_data::hub;
pub use ebbtide_data::{DataLoader, Epoch};
pub use ebbtide_device::{
    Axes, Axis, Bytes, DType, Device, DeviceKind, Element, Error, MemoryStats, OutOfMemory, Result, Shape, bf16, f16,
};
pub use ebbtide_device::{
    Category, Ceilings, Holder, MemoryReport, Phase, Profile, ProfileRow, Timeline, TimelinePoint, scope,
};
#[doc(inline)]
pub use ebbtide_language as language;
#[doc(inline)]
pub use ebbtide_nn as nn;
pub use ebbtide_open::OpenDevice;
#[cfg(feature = "vision")]
#[doc(inline)]
pub use ebbtide_vision as vision;

/// What an op of your own is made of. The built-in ops use the same parts.
///
/// A [`Kernel`](op::Kernel) computes, a [`Call`](op::Call) runs it on tensors, and a [`TapeEntry`](op::TapeEntry) holds
/// the derivative, which [`grad_check`](op::grad_check) tests. The example `custom_op` has them all, with a CUDA kernel.
pub mod op {
    pub use ebbtide_autograd::{Call, Saved, Slots, TapeEntry, grad_check};
    pub use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel};
}

/// Data-parallel training: one process a GPU, each with the whole model and a share of every batch.
///
/// ```
/// use ebbtide::{parallel::World, prelude::*};
///
/// // Without torchrun, mpirun or srun, this is a world of one.
/// let world = World::join()?;
/// // With its own seed, each rank has its own dropout masks. The broadcast makes the weights equal.
/// let mut init = Init::new(world.device(), world.rank() as u64);
/// let (mut net, mut optimizer) = (Linear::new(1, 1, &mut init), Sgd::new(0.1));
/// world.broadcast(&net)?;
/// let loader = DataLoader::new(64, 16, |index| Ok(index as f32 / 64.0)).shard(world.rank(), world.size());
/// for batch in loader.epoch(0)? {
///     let batch = batch?;
///     let x = Tensor::from_slice(&batch, [batch.len(), 1], world.device());
///     let gradients = world.backward(&net, net.forward(x.clone()).mse(x * 2.0))?;
///     optimizer.step(&mut net, gradients)?;
/// }
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub mod parallel {
    pub use ebbtide_parallel::{World, WorldOptions};
}

/// What a training loop needs, for `use ebbtide::prelude::*`.
pub mod prelude {
    pub use crate::nn::{AdamW, Epilogue, Init, LossScale, Module, Optimizer, ParamGroup, Schedule, Sgd};
    pub use crate::nn::{AdaptiveAvgPool1d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool3d};
    pub use crate::nn::{AdaptiveAvgPool2d, AdaptiveMaxPool2d};
    pub use crate::nn::{AvgPool1d, AvgPool3d, MaxPool1d, MaxPool3d, Upsample1d, Upsample3d};
    pub use crate::nn::{AvgPool2d, BatchNorm2d, Conv2d, ConvTranspose2d, Dropout, Linear, MaxPool2d, Upsample};
    pub use crate::nn::{BatchNorm1d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d};
    pub use crate::nn::{Conv1d, Conv3d, ConvTranspose1d, ConvTranspose3d};
    pub use crate::nn::{CustomOptimizer, Ema};
    pub use crate::nn::{Embedding, GroupNorm, LayerNorm, RmsNorm};
    pub use crate::nn::{Gru, Lstm, RecurrentOptions};
    pub use crate::{AttentionOptions, ConvOptions, Order, PoolOptions, checkpoint, no_grad};
    pub use crate::{BceOptions, CrossEntropyOptions, CtcOptions, KlDivOptions, Reduction};
    pub use crate::{Bytes, DType, DataLoader, Device, DeviceKind, Generator, Gradients, OpenDevice, Param, Tensor};
    pub use crate::{GridPadding, GridSampleOptions};
}
