//! ResNet, FPN and Mask R-CNN.

#[doc(hidden)]
pub mod ops;
