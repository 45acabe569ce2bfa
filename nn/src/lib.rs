//! Modules, layers, optimisers and weight files.
//!
//! Layers have PyTorch's shapes, parameter names and initial distributions, so weight files pass both ways. Weights are
//! `f32` unless [`Init::dtype`] says otherwise, and each op casts them to its input's dtype. Losses are methods of
//! `Tensor`, and clipping one of `Gradients`.

// The derive names this crate by its absolute path.
extern crate self as ebbtide_nn;

mod adapter;
mod containers;
mod dropout_rng;
mod ema;
mod init;
mod layers;
pub mod lora;
mod module;
mod optimizer;
mod weights;

pub use ebbtide_derive::Module;
pub use ema::Ema;
pub use init::Init;
pub use layers::{AdaptiveAvgPool1d, AdaptiveAvgPool3d, AdaptiveAvgPoolNd};
pub use layers::{AdaptiveAvgPool2d, AdaptiveMaxPool2d};
pub use layers::{AdaptiveMaxPool1d, AdaptiveMaxPool3d, AdaptiveMaxPoolNd};
pub use layers::{
    AvgPool1d, AvgPool3d, AvgPoolNd, MaxPool1d, MaxPool3d, MaxPoolNd, Upsample1d, Upsample3d, UpsampleNd,
};
pub use layers::{AvgPool2d, BatchNorm2d, Conv2d, ConvTranspose2d, Dropout, Epilogue, Linear, MaxPool2d, Upsample};
pub use layers::{
    BatchNorm1d, BatchNorm3d, BatchNormNd, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, InstanceNormNd,
};
pub use layers::{Conv1d, Conv3d, ConvNd, ConvTranspose1d, ConvTranspose3d, ConvTransposeNd};
pub use layers::{Embedding, GroupNorm, LayerNorm, RmsNorm, keep_seeds_by_rank};
pub use layers::{Gru, Lstm, RecurrentOptions};
pub use module::{Module, Selection, Visitor};
pub use optimizer::{AdamW, CustomOptimizer, LossScale, Optimizer, ParamGroup, Schedule, Sgd, StepInfo};
pub use weights::{Weights, read_json, save_shards, save_tensors, save_weights};
