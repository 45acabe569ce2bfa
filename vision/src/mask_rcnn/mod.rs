//! Mask R-CNN (He et al. 2017), computing what torchvision's `maskrcnn_resnet50_fpn` or its `_v2` computes.

mod backbone;
mod box_head;
mod detect;
mod file;
mod framing;
mod losses;
mod mask_head;
mod micro_batch;
mod onnx;
mod options;
mod overflow;
mod pyramid;
mod rpn;
mod samples;
mod sampling;
mod tiles;

use std::path::Path;

pub use backbone::Backbone;
use backbone::Body;
use box_head::BoxHead;
use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, Result, scope};
use ebbtide_nn::{Init, Module};
use ebbtide_vision_data::Tiling;
pub use file::OpenedMaskRcnn;
use framing::Framing;
pub use losses::Losses;
use mask_head::MaskHead;
pub use options::{MaskRcnnOptions, Variant};
use overflow::OverflowWatch;
use pyramid::Pyramid;
use rpn::Rpn;
pub use samples::GivenSamples;
pub use sampling::{SampledBatch, Share};

use crate::{Fpn, Image, casts::Casts};

/// Finds objects, with a box and a mask for each. Train it with [`losses`](Self::losses), and use it with
/// [`detect`](Self::detect). Its parameters have torchvision's names and shapes.
#[derive(Module)]
pub struct MaskRcnn {
    #[module(name = "backbone.body")]
    body: Body,
    #[module(name = "backbone.fpn")]
    fpn: Fpn,
    #[module(name = "rpn.head")]
    rpn: Rpn,
    #[module(flatten)]
    box_head: BoxHead,
    #[module(flatten)]
    mask_head: MaskHead,
    #[module(skip)]
    options: MaskRcnnOptions,
    #[module(skip)]
    device: Device,
}

impl MaskRcnn {
    /// With random weights.
    pub fn new(options: MaskRcnnOptions, init: &mut Init) -> Self {
        let MaskRcnnOptions { variant, backbone, channels, classes_with_background: classes, .. } = options;
        Self {
            body: Body::new(backbone, options.frozen_parts, options.checkpointed, init),
            fpn: Fpn::with(&backbone.channels(), channels, variant.shift(), init),
            rpn: Rpn::new(channels, variant, init),
            box_head: BoxHead::new(channels, classes, variant, init),
            mask_head: MaskHead::new(channels, classes, variant.shift(), init),
            options,
            device: init.device().clone(),
        }
    }

    /// Loads an ImageNet classifier into the backbone, from a weight file or by its name on the Hugging Face Hub,
    /// such as [`IMAGENET_RESNET50`](crate::IMAGENET_RESNET50). Its last layers are ignored. For MobileNetV3 it takes
    /// a state dict of torchvision's `mobilenet_v3_large`.
    pub fn load_backbone(&mut self, name_or_path: impl AsRef<Path>) -> Result<()> {
        self.body.load_classifier(&ebbtide_vision_data::hub::fetch(name_or_path)?)
    }

    /// What it was built with, such as to build its twin on a dry device.
    pub fn options(&self) -> MaskRcnnOptions {
        self.options
    }

    /// That of [`MaskRcnnOptions::tiling`].
    pub fn tiling(&self) -> Option<Tiling> {
        self.options.tiling
    }

    /// Switches the checkpoints of [`MaskRcnnOptions::checkpointed`].
    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        self.options.checkpointed = checkpointed;
        self.body.set_checkpointed(checkpointed);
    }

    /// Changes the cap of [`MaskRcnnOptions::most_detections`].
    #[track_caller]
    pub fn set_most_detections(&mut self, most_detections: usize) {
        self.options = self.options.most_detections(most_detections);
    }

    fn pyramid(&self, images: &[Image], framing: &Framing, casts: Option<&Casts>) -> Pyramid {
        let maps = scope("backbone", || self.body.features(framing.stack(images, self.options.dtype), casts));
        scope("fpn", || {
            let mut levels = self.options.region(|| self.fpn.forward(maps));
            levels.push(levels[3].clone().step_by(2, 2).step_by(3, 2).channels_last());
            Pyramid(levels)
        })
    }
}

fn upload<T: ebbtide_device::Element>(values: &[T], device: &Device) -> Tensor {
    Tensor::from_slice(values, [values.len()], device)
}
