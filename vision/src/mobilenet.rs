//! MobileNetV3-Large (Howard et al. 2019).

mod layers;

use ebbtide_autograd::{Param, Tensor, checkpoint};
use ebbtide_device::scope;
use ebbtide_nn::{Dropout, Init, Linear, Module};
pub(crate) use layers::Activation;
use layers::{
    Activation::{Hardswish, Relu},
    Builder, Layer,
};

/// What the norms add to the variance, as they did when torchvision's ImageNet weights were trained.
pub(crate) const EPS: f32 = 1e-3;
const STEM_CHANNELS: usize = 16;
const HIDDEN: usize = 1280;

/// The stride and the activation of the plain convolutions around the blocks.
const STEM: (usize, Activation) = (2, Hardswish);
const LAST: (usize, Activation) = (1, Hardswish);
/// For each block: its window, the channels within it and after it, whether it has a gate, its activation, its stride.
const BLOCKS: [(usize, usize, usize, bool, Activation, usize); 15] = [
    (3, 16, 16, false, Relu, 1),
    (3, 64, 24, false, Relu, 2),
    (3, 72, 24, false, Relu, 1),
    (5, 72, 40, true, Relu, 2),
    (5, 120, 40, true, Relu, 1),
    (5, 120, 40, true, Relu, 1),
    (3, 240, 80, false, Hardswish, 2),
    (3, 200, 80, false, Hardswish, 1),
    (3, 184, 80, false, Hardswish, 1),
    (3, 184, 80, false, Hardswish, 1),
    (3, 480, 112, true, Hardswish, 1),
    (3, 672, 112, true, Hardswish, 1),
    (5, 672, 160, true, Hardswish, 2),
    (5, 960, 160, true, Hardswish, 1),
    (5, 960, 160, true, Hardswish, 1),
];

/// The layers of each stride, from 2 to 32. Layer 0 and layer 16 are plain convolutions around the blocks.
const PARTS: [(&str, std::ops::Range<usize>); 5] =
    [("stem", 0..2), ("stage1", 2..4), ("stage2", 4..7), ("stage3", 7..13), ("stage4", 13..17)];
/// The layers that torchvision's `mobilenet_backbone` gives a pyramid with `returned_layers=[1, 2, 3, 5]`.
pub(crate) const RETURNED: [usize; 4] = [2, 4, 7, 16];

/// Each layer's stride and activation, which its parameters do not show.
pub(crate) fn strides_and_activations() -> impl Iterator<Item = (usize, Activation)> {
    [STEM].into_iter().chain(BLOCKS.map(|(.., activation, stride)| (stride, activation))).chain([LAST])
}

/// MobileNetV3-Large, with the parameter names of torchvision's `mobilenet_v3_large`.
#[derive(Module)]
pub struct MobileNetV3 {
    features: Trunk,
    classifier: Option<Classifier>,
}

/// All but the classifier. A detector holds just this, which leaves `features.` out of its names.
#[derive(Module)]
pub(crate) struct Trunk {
    #[module(flatten)]
    layers: Vec<Layer>,
    #[module(skip)]
    pub checkpointed: bool,
}

#[derive(Module)]
struct Classifier {
    #[module(name = "0")]
    hidden: Linear,
    dropout: Dropout,
    #[module(name = "3")]
    logits: Linear,
}

impl MobileNetV3 {
    /// The channels of the maps that [`features`](Self::features) gives.
    pub const CHANNELS: [usize; 4] = [24, 40, 80, 960];

    /// With random weights, batch norms that train, and no classifier.
    pub fn new(init: &mut Init) -> Self {
        Self { features: Trunk::build(Builder { init, eps: EPS, frozen_norms: false }), classifier: None }
    }

    /// With batch norms that never change, as detectors use it.
    pub fn with_frozen_norms(init: &mut Init) -> Self {
        Self { features: Trunk::with_frozen_norms(EPS, init), classifier: None }
    }

    /// Adds `classifier`, two linear layers with dropout between them, so that [`forward`](Self::forward) gives logits.
    pub fn with_classifier(self, classes: usize, init: &mut Init) -> Self {
        let [hidden, logits] = [[HIDDEN, Self::CHANNELS[3]], [classes, HIDDEN]].map(|shape @ [outputs, inputs]| {
            let mut linear = Linear::new(inputs, outputs, init);
            linear.weight = Param::new(init.normal(shape, 0.01));
            linear.bias = Some(Param::new(init.constant([outputs], 0.0)));
            linear
        });
        Self { classifier: Some(Classifier { hidden, dropout: Dropout::new(0.2, init), logits }), ..self }
    }

    /// Whether each block runs in a [`checkpoint`]. Blocks are wide within and narrow between, so little is kept.
    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        self.features.checkpointed = checkpointed;
    }

    /// Freezes the first `parts` of the five: the layers at strides 2, 4, 8, 16 and 32.
    pub fn freeze_first(&mut self, parts: usize) {
        self.features.freeze_first(parts);
    }

    /// Normalised images `[N, 3, H, W]` → the maps of layers 2, 4, 7 and 16, at strides 4, 8, 16 and 32.
    #[track_caller]
    pub fn features(&self, images: Tensor) -> [Tensor; 4] {
        self.features.maps(images)
    }

    /// Normalised images `[N, 3, H, W]` → logits `[N, classes]`, or without a classifier the last map's mean `[N, 960]`.
    #[track_caller]
    pub fn forward(&self, images: Tensor) -> Tensor {
        let pooled = self.features.run(images, |_, _| ()).mean([2, 3]);
        match &self.classifier {
            Some(Classifier { hidden, dropout, logits }) => {
                logits.forward(dropout.forward(hidden.forward(pooled).hardswish()))
            }
            None => pooled,
        }
    }
}

impl Trunk {
    pub fn with_frozen_norms(eps: f32, init: &mut Init) -> Self {
        Self::build(Builder { init, eps, frozen_norms: true })
    }

    fn build(mut builder: Builder<'_>) -> Self {
        let (mut layers, mut inputs) = (vec![builder.plain([3, STEM_CHANNELS], 3, STEM)], STEM_CHANNELS);
        for (size, within, outputs, gated, activation, stride) in BLOCKS {
            layers.push(builder.block([inputs, within, outputs], size, stride, gated, activation));
            inputs = outputs;
        }
        layers.push(builder.plain([inputs, MobileNetV3::CHANNELS[3]], 1, LAST));
        Self { layers, checkpointed: false }
    }

    pub fn freeze_first(&mut self, parts: usize) {
        PARTS.into_iter().take(parts).for_each(|(_, layers)| self.layers[layers].freeze());
    }

    #[track_caller]
    pub fn maps(&self, images: Tensor) -> [Tensor; 4] {
        let mut maps = Vec::new();
        let _last = self.run(images, |layer, map| maps.extend(RETURNED.contains(&layer).then(|| map.clone())));
        maps.try_into().expect("four layers are returned")
    }

    /// Shows each layer's output to `see`.
    fn run(&self, images: Tensor, mut see: impl FnMut(usize, &Tensor)) -> Tensor {
        let mut step = |x, index: usize| {
            let run = || self.layers[index].forward(x);
            let y = if self.checkpointed { checkpoint(run) } else { run() };
            see(index, &y);
            y
        };
        PARTS.into_iter().fold(images, |x, (name, layers)| scope(name, || layers.fold(x, &mut step)))
    }
}
