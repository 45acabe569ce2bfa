//! ResNet, MobileNetV3, FPN and Mask R-CNN, under torchvision's parameter names, with the data sets and scores that go
//! with them.

mod batch;
mod casts;
mod conv_unit;
mod fpn;
mod init;
mod mask_rcnn;
mod mobilenet;
#[doc(hidden)]
pub mod ops;
mod resnet;

pub use batch::{Batch, Image};
#[doc(inline)]
pub use ebbtide_vision_data as data;
pub use fpn::Fpn;
pub use mask_rcnn::{Backbone, Losses, MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn, Variant};
#[doc(hidden)]
pub use mask_rcnn::{GivenSamples, SampledBatch, Share};
pub use mobilenet::MobileNetV3;
pub use resnet::{Depth, ResNet};

/// The ImageNet ResNet-50 that Mask R-CNN starts from by default, as a name for [`data::hub::fetch`].
pub const IMAGENET_RESNET50: &str = "timm/resnet50.a1_in1k";
