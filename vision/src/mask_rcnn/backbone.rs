//! The networks that can feed the pyramid.

use std::path::Path;

use ebbtide_autograd::Tensor;
use ebbtide_device::{Error, Result};
use ebbtide_nn::{Init, Module, Weights};

use crate::{
    Depth, MobileNetV3, ResNet,
    casts::Casts,
    mobilenet::{self, Trunk},
    ops::weights::EPS,
};

/// Which network a [`MaskRcnn`](super::MaskRcnn) sees images through. A [`Depth`] converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backbone {
    /// A [`ResNet`].
    ResNet(Depth),
    /// [`MobileNetV3`], as torchvision's `mobilenet_backbone` builds it with `returned_layers=[1, 2, 3, 5]`.
    MobileNetV3,
}

impl From<Depth> for Backbone {
    fn from(depth: Depth) -> Self {
        Self::ResNet(depth)
    }
}

impl Backbone {
    pub(super) fn channels(self) -> [usize; 4] {
        match self {
            Self::ResNet(depth) => depth.channels(),
            Self::MobileNetV3 => MobileNetV3::CHANNELS,
        }
    }

    /// In a model file's metadata.
    pub(super) fn name(self) -> String {
        match self {
            Self::ResNet(depth) => format!("{depth:?}").to_lowercase(),
            Self::MobileNetV3 => "mobilenet-v3".into(),
        }
    }
}

#[derive(Module)]
pub(super) enum Body {
    ResNet(Box<ResNet>),
    MobileNet(Trunk),
}

impl Body {
    pub fn new(backbone: Backbone, frozen_parts: usize, checkpointed: bool, init: &mut Init) -> Self {
        let mut body = match backbone {
            Backbone::ResNet(depth) => Self::ResNet(Box::new(ResNet::with_frozen_norms(depth, init))),
            Backbone::MobileNetV3 => Self::MobileNet(Trunk::with_frozen_norms(EPS, init)),
        };
        match &mut body {
            Self::ResNet(resnet) => resnet.freeze_first(frozen_parts),
            Self::MobileNet(trunk) => trunk.freeze_first(frozen_parts),
        }
        body.set_checkpointed(checkpointed);
        body
    }

    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        match self {
            Self::ResNet(resnet) => resnet.set_checkpointed(checkpointed),
            Self::MobileNet(trunk) => trunk.checkpointed = checkpointed,
        }
    }

    pub fn features(&self, images: Tensor, casts: Option<&Casts>) -> [Tensor; 4] {
        match self {
            Self::ResNet(resnet) => resnet.features_with(images, casts),
            Self::MobileNet(trunk) => trunk.maps(images),
        }
    }

    pub fn load_classifier(&self, path: &Path) -> Result<()> {
        let weights = Weights::open(path)?;
        let Self::MobileNet(trunk) = self else { return weights.load_part_into(self) };
        if weights.shape("features.0.0.weight").is_none() {
            let cause = "it is no state dict of torchvision's mobilenet_v3_large: it lacks `features.0.0.weight`";
            return Err(Error::file(path, cause));
        }
        weights.rename(|name| name.strip_prefix("features.").unwrap_or(name).into()).load_part_into(trunk)?;
        // The classifier's norms add more to the variance. Moving the difference into it keeps their function.
        let mut variances = trunk.parameters().into_iter().filter(|(name, _)| name.ends_with("running_var"));
        variances.try_for_each(|(_, variance)| variance.set(variance.tensor() + (mobilenet::EPS - EPS)))
    }
}
