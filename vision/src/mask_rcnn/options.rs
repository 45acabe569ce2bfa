use ebbtide_device::DType;
use ebbtide_vision_data::{COCO_DETECTIONS, Contrast, Resize, Tiling};

use crate::{Backbone, Depth, conv_unit::Shift};

/// Which of torchvision's two designs the pyramid and the heads follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Variant {
    /// `maskrcnn_resnet50_fpn`
    #[default]
    V1,
    /// `maskrcnn_resnet50_fpn_v2` (Li et al. 2021). Its RPN has two convolutions, and its box head four before one
    /// linear layer. Those of the pyramid, the box head and the mask head have batch norms, frozen like the backbone's.
    V2,
}

impl Variant {
    pub(super) fn shift(self) -> Shift {
        match self {
            Self::V1 => Shift::Bias,
            Self::V2 => Shift::FrozenNorm,
        }
    }
}

/// How a [`MaskRcnn`](super::MaskRcnn) is built and run. The defaults are those of torchvision's
/// `maskrcnn_resnet50_fpn` with a pretrained backbone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct MaskRcnnOptions {
    pub(super) classes_with_background: usize,
    pub(super) variant: Variant,
    pub(super) backbone: Backbone,
    pub(super) channels: usize,
    pub(super) frozen_parts: usize,
    pub(super) resize: Resize,
    pub(super) tiling: Option<Tiling>,
    pub(super) contrast: Contrast,
    pub(super) dtype: DType,
    pub(super) checkpointed: bool,
    pub(super) rois_per_image: usize,
    pub(super) dry_mask_rois: Option<usize>,
    pub(super) most_detections: usize,
    pub(super) min_score: f32,
}

impl MaskRcnnOptions {
    /// For this many classes of objects, not counting the background.
    #[track_caller]
    pub fn new(classes: usize) -> Self {
        assert!(classes > 0, "Mask R-CNN needs at least one class");
        Self {
            classes_with_background: classes + 1,
            variant: Variant::V1,
            backbone: Depth::ResNet50.into(),
            channels: 256,
            frozen_parts: 2,
            resize: Resize::new(800),
            tiling: None,
            contrast: Contrast::default(),
            dtype: DType::F32,
            checkpointed: false,
            rois_per_image: 512,
            dry_mask_rois: None,
            most_detections: COCO_DETECTIONS,
            min_score: 0.05,
        }
    }

    /// The design of the pyramid and the heads; [`Variant::V1`] by default.
    pub fn variant(self, variant: Variant) -> Self {
        Self { variant, ..self }
    }

    /// The backbone; ResNet-50 by default.
    pub fn backbone(self, backbone: impl Into<Backbone>) -> Self {
        Self { backbone: backbone.into(), ..self }
    }

    /// The channels of the pyramid and the heads' convolutions, a multiple of 8; 256 by default. The box head's linear
    /// layers are four times as wide.
    #[track_caller]
    pub fn channels(self, channels: usize) -> Self {
        assert!(channels > 0 && channels.is_multiple_of(8), "the channels are a multiple of 8, got {channels}");
        Self { channels, ..self }
    }

    /// How many of the backbone's five parts stay frozen, counted from the stem; 2 by default.
    pub fn frozen_parts(self, frozen_parts: usize) -> Self {
        Self { frozen_parts, ..self }
    }

    /// Resizes each image's shorter side to this, unless its longer side would pass 5/3 of it; 800 by default. A
    /// [`tiling`](Self::tiling) takes its place.
    #[track_caller]
    pub fn size(self, size: usize) -> Self {
        assert!(size > 0, "Mask R-CNN needs a size of at least 1");
        Self { resize: Resize::new(size), ..self }
    }

    /// Whether it sees photos in tiles, and in which. It then trains on crops of a tile's size. By default it sees each
    /// photo whole.
    #[track_caller]
    pub fn tiling(self, tiling: Option<Tiling>) -> Self {
        if let Some(Err(cause)) = tiling.map(|tiling| tiling.check()) {
            panic!("{cause}");
        }
        Self { tiling, ..self }
    }

    /// The [contrast](ebbtide_vision_data::Dataset::contrast) of the photos that it trains on, for its file to keep.
    pub fn contrast(self, contrast: Contrast) -> Self {
        Self { contrast, ..self }
    }

    /// The dtype of the activations; `f32` by default. Weights, boxes and losses are always `f32`.
    #[track_caller]
    pub fn dtype(self, dtype: DType) -> Self {
        assert!(dtype.is_float(), "Mask R-CNN runs in a float dtype, not {dtype}");
        Self { dtype, ..self }
    }

    /// Whether the backbone's stages or blocks, the pyramid and the heads' chunks run in checkpoints. Off by default.
    pub fn checkpointed(self, checkpointed: bool) -> Self {
        Self { checkpointed, ..self }
    }

    /// The RoIs that each image trains on, from 4 to 4,096, of which a quarter may be objects; 512 by default.
    #[track_caller]
    pub fn rois_per_image(self, rois_per_image: usize) -> Self {
        assert!((4..=4096).contains(&rois_per_image), "the RoIs an image are 4 to 4096, got {rois_per_image}");
        Self { rois_per_image, ..self }
    }

    /// The most objects that `detect` gives for an image, from 1 to 4,096; 100 by default. A model's file keeps a cap
    /// over 100. Past 500, the RPN proposes twice as many boxes as this, and not 1,000.
    #[track_caller]
    pub fn most_detections(self, most_detections: usize) -> Self {
        assert!((1..=4096).contains(&most_detections), "the detections an image are 1 to 4096, got {most_detections}");
        Self { most_detections, ..self }
    }

    /// `detect` gives only the objects that score above this, which is from 0 to 1; 0.05 by default.
    #[track_caller]
    pub fn min_score(self, min_score: f32) -> Self {
        assert!((0.0..=1.0).contains(&min_score), "the least score is from 0 to 1, got {min_score}");
        Self { min_score, ..self }
    }

    /// The mask RoIs of a batch on the dry device, which cannot count them. By default it assumes the most possible.
    pub fn dry_mask_rois(self, count: usize) -> Self {
        Self { dry_mask_rois: Some(count), ..self }
    }

    pub(super) fn max_mask_rois_per_image(&self) -> usize {
        self.rois_per_image / 4
    }

    pub(super) fn region<R>(&self, work: impl FnOnce() -> R) -> R {
        if self.checkpointed { ebbtide_autograd::checkpoint(work) } else { work() }
    }
}
