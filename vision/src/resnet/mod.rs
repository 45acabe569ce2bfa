mod pairs;

use ebbtide_autograd::{Param, PoolOptions, Tensor, checkpoint, is_grad_enabled};
use ebbtide_device::{DeviceKind, scope};
use ebbtide_nn::{BatchNorm2d, Conv2d, Init, Linear, Module};
use pairs::{Pair, Pairs};

use crate::{
    casts::Casts,
    init::WeightInit,
    ops::{
        features::{bottleneck_stage, stem, suits_bottleneck_stage, suits_stem},
        weights::EPS,
    },
};

/// Which ResNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// Two 3×3 convolutions a block, in 8 blocks.
    ResNet18,
    /// The same, in 16 blocks.
    ResNet34,
    /// 16 bottleneck blocks, which stride on their 3×3 convolution.
    ResNet50,
}

impl Depth {
    fn blocks(self) -> [usize; 4] {
        if self == Self::ResNet18 { [2; 4] } else { [3, 4, 6, 3] }
    }

    fn expansion(self) -> usize {
        if self == Self::ResNet50 { 4 } else { 1 }
    }

    /// The channels that each of the four stages puts out.
    pub fn channels(self) -> [usize; 4] {
        [64, 128, 256, 512].map(|width| width * self.expansion())
    }
}

/// A residual network. Where its norms are frozen or in eval mode, each convolution with its norm, skip and ReLU is
/// one kernel call.
#[derive(Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    fc: Option<Linear>,
    #[module(skip)]
    depth: Depth,
    #[module(skip)]
    checkpointed: bool,
    #[module(skip)]
    frozen_norms: bool,
}

#[derive(Module)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    #[module(flatten)]
    expand: Option<Expand>,
    downsample: Option<Downsample>,
    #[module(skip)]
    stride: usize,
}

/// A bottleneck's last convolution.
#[derive(Module)]
struct Expand {
    conv3: Conv2d,
    bn3: BatchNorm2d,
}

#[derive(Module)]
struct Downsample(Conv2d, BatchNorm2d);

/// Makes the pairs of a convolution and its norm.
struct Layers<'a> {
    init: &'a mut Init,
    frozen_norms: bool,
}

impl Layers<'_> {
    fn pair(&mut self, inputs: usize, outputs: usize, size: usize, stride: usize) -> (Conv2d, BatchNorm2d) {
        let conv = WeightInit::FanOut.conv(inputs, outputs, size, self.init).stride(stride).without_bias();
        let norm = BatchNorm2d::new(outputs, self.init).eps(EPS);
        (conv, if self.frozen_norms { norm.frozen() } else { norm })
    }

    /// The pair that ends a block.
    fn last_pair(&mut self, inputs: usize, outputs: usize, size: usize) -> (Conv2d, BatchNorm2d) {
        let (conv, mut norm) = self.pair(inputs, outputs, size, 1);
        if self.frozen_norms {
            // Frozen norms do not normalise, so random weights would double the variance in every block.
            norm.weight = Param::state(self.init.constant([outputs], 0.2));
        }
        (conv, norm)
    }

    fn block(&mut self, inputs: usize, width: usize, outputs: usize, stride: usize) -> Block {
        let ((conv1, bn1), (conv2, bn2), expand) = if width == outputs {
            (self.pair(inputs, width, 3, stride), self.last_pair(width, width, 3), None)
        } else {
            (
                self.pair(inputs, width, 1, 1),
                self.pair(width, width, 3, stride),
                Some(self.last_pair(width, outputs, 1)),
            )
        };
        let downsample = (stride > 1 || inputs != outputs).then(|| self.pair(inputs, outputs, 1, stride));
        let expand = expand.map(|(conv3, bn3)| Expand { conv3, bn3 });
        Block {
            conv1,
            bn1,
            conv2,
            bn2,
            expand,
            downsample: downsample.map(|(conv, norm)| Downsample(conv, norm)),
            stride,
        }
    }
}

impl Block {
    /// In the order in which they run.
    fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        let (second, last) = match &self.expand {
            Some(Expand { conv3, bn3 }) => (Some((&self.conv2, &self.bn2)), (conv3, bn3)),
            None => (None, (&self.conv2, &self.bn2)),
        };
        let downsample = self.downsample.as_ref().map(|Downsample(conv, norm)| (conv, norm));
        [Some((&self.conv1, &self.bn1)), second, downsample, Some(last)].into_iter().flatten()
    }

    fn forward(&self, x: Tensor, pairs: &mut Pairs<'_>) -> Tensor {
        // Backward runs newest first, so the skip's gradient is in its slot by the time that conv1 adds to it.
        let mut y = pairs.forward(if self.expand.is_some() { 1 } else { self.stride }, x.clone(), None, true);
        if self.expand.is_some() {
            y = pairs.forward(self.stride, y, None, true);
        }
        let skip = if self.downsample.is_some() { pairs.forward(self.stride, x, None, false) } else { x };
        pairs.forward(1, y, Some(skip), true)
    }
}

impl ResNet {
    /// With random weights, batch norms that train, and no classifier.
    pub fn new(depth: Depth, init: &mut Init) -> Self {
        Self::build(depth, Layers { init, frozen_norms: false })
    }

    /// With batch norms that never change, as detectors use it.
    pub fn with_frozen_norms(depth: Depth, init: &mut Init) -> Self {
        Self::build(depth, Layers { init, frozen_norms: true })
    }

    fn build(depth: Depth, mut layers: Layers<'_>) -> Self {
        let (conv1, bn1) = layers.pair(3, 64, 7, 2);
        let mut inputs = 64;
        let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|stage| {
            let outputs = depth.channels()[stage];
            let block = |index| {
                let stride = if index == 0 && stage > 0 { 2 } else { 1 };
                layers.block(std::mem::replace(&mut inputs, outputs), outputs / depth.expansion(), outputs, stride)
            };
            (0..depth.blocks()[stage]).map(block).collect()
        });
        Self {
            conv1,
            bn1,
            layer1,
            layer2,
            layer3,
            layer4,
            fc: None,
            depth,
            checkpointed: false,
            frozen_norms: layers.frozen_norms,
        }
    }

    /// Adds the linear layer `fc`, so that [`forward`](Self::forward) gives logits.
    pub fn with_classifier(self, classes: usize, init: &mut Init) -> Self {
        Self { fc: Some(Linear::new(self.depth.channels()[3], classes, init)), ..self }
    }

    /// Whether each stage runs in a [`checkpoint`].
    pub fn set_checkpointed(&mut self, checkpointed: bool) {
        self.checkpointed = checkpointed;
    }

    /// Freezes the first `parts` of the five: the stem and the four stages.
    pub fn freeze_first(&mut self, parts: usize) {
        let Self { conv1, bn1, layer1, layer2, layer3, layer4, .. } = self;
        let modules: [&mut dyn Module; 6] = [conv1, bn1, layer1, layer2, layer3, layer4];
        // The stem is two modules.
        for module in modules.into_iter().take(parts.saturating_add(parts.min(1))) {
            module.freeze();
        }
    }

    /// Normalised images `[N, 3, H, W]` → the four stages' maps, at strides 4, 8, 16 and 32.
    #[track_caller]
    pub fn features(&self, images: Tensor) -> [Tensor; 4] {
        self.features_with(images, None)
    }

    /// Frozen norms are folded only if `casts` lacks the result.
    #[track_caller]
    pub(crate) fn features_with(&self, images: Tensor, casts: Option<&Casts>) -> [Tensor; 4] {
        let mut x = Some(self.stem(images));
        self.stages().map(|stage| {
            x = x.take().map(|x| self.stage(stage, x, casts));
            x.clone().expect("each stage puts its output back")
        })
    }

    /// Normalised images `[N, 3, H, W]` → logits `[N, classes]`, or without a classifier the last map's mean `[N, C]`.
    #[track_caller]
    pub fn forward(&self, images: Tensor) -> Tensor {
        let pooled =
            self.stages().into_iter().fold(self.stem(images), |x, stage| self.stage(stage, x, None)).mean([2, 3]);
        match &self.fc {
            Some(fc) => fc.forward(pooled),
            None => pooled,
        }
    }

    #[track_caller]
    fn stem(&self, images: Tensor) -> Tensor {
        scope("stem", || {
            let pair = (&self.conv1, &self.bn1);
            let is_frozen = self.frozen_norms && !(self.conv1.weight.is_trainable() && is_grad_enabled());
            // A CPU is faster with its products of matrices.
            if is_frozen && images.device().kind() != DeviceKind::Cpu && suits_stem(&images) {
                let [weight, shift] = pairs::fold(&[pair], images.dtype(), None).try_into().expect("one pair has two");
                return stem(images, weight, shift);
            }
            let x = Pairs::new([pair], self.frozen_norms, None).forward(2, images, None, true);
            x.max_pool2d(PoolOptions::new(3).stride(2).padding(1))
        })
    }

    fn stages(&self) -> [(&'static str, &[Block]); 4] {
        [("layer1", &self.layer1), ("layer2", &self.layer2), ("layer3", &self.layer3), ("layer4", &self.layer4)]
    }

    fn stage(&self, (name, blocks): (&str, &[Block]), x: Tensor, casts: Option<&Casts>) -> Tensor {
        let listed = || blocks.iter().flat_map(Block::pairs);
        let trains = || is_grad_enabled() && listed().any(|(conv, _)| conv.weight.is_trainable());
        let is_fused = self.frozen_norms
            && blocks[0].expand.is_some()
            && x.device().has_wgmma()
            && suits_bottleneck_stage(&x)
            && !trains();
        let run = || {
            scope(name, || {
                if is_fused {
                    let weights = pairs::fold(&Vec::from_iter(listed()), x.dtype(), casts);
                    return bottleneck_stage(x, &weights);
                }
                let mut pairs = Pairs::new(listed(), self.frozen_norms, casts);
                blocks.iter().fold(x, |x, block| block.forward(x, &mut pairs))
            })
        };
        if self.checkpointed { checkpoint(run) } else { run() }
    }
}
