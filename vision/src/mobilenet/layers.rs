//! What a MobileNetV3 is made of, nested as torchvision nests it, since that decides the names.

use ebbtide_autograd::Tensor;
use ebbtide_nn::{BatchNorm2d, Conv2d, Epilogue, Init, Module};

use crate::init::WeightInit;

#[derive(Clone, Copy)]
pub(crate) enum Activation {
    Identity,
    Relu,
    Hardswish,
}

#[derive(Module)]
pub(super) enum Layer {
    Plain(Unit),
    /// An inverted residual: it widens, filters each channel alone, perhaps gates, and narrows again.
    Block {
        block: Vec<Step>,
        #[module(skip)]
        has_skip: bool,
    },
}

#[derive(Module)]
pub(super) enum Step {
    Unit(Unit),
    /// Squeeze and excitation: scales each channel by what the means of all of them say.
    Gate {
        fc1: Conv2d,
        fc2: Conv2d,
    },
}

#[derive(Module)]
pub(super) struct Unit(Conv2d, BatchNorm2d, #[module(skip)] Activation);

impl Layer {
    pub fn forward(&self, x: Tensor) -> Tensor {
        match self {
            Self::Plain(unit) => unit.forward(x, None),
            Self::Block { block, has_skip } => {
                let (last, steps) = block.split_last().expect("a block has steps");
                let skip = has_skip.then(|| x.clone());
                last.forward(steps.iter().fold(x, |x, step| step.forward(x, None)), skip)
            }
        }
    }
}

impl Step {
    fn forward(&self, x: Tensor, skip: Option<Tensor>) -> Tensor {
        match self {
            Self::Unit(unit) => unit.forward(x, skip),
            Self::Gate { fc1, fc2 } => {
                let squeezed = fc1.forward_with(x.clone().mean_keep_axes([2, 3]), Epilogue::new().relu());
                x * fc2.forward(squeezed).hardsigmoid()
            }
        }
    }
}

impl Unit {
    fn forward(&self, x: Tensor, skip: Option<Tensor>) -> Tensor {
        let Self(conv, norm, activation) = self;
        let epilogue = skip.into_iter().fold(Epilogue::new().norm(norm), Epilogue::add);
        match activation {
            Activation::Identity => conv.forward_with(x, epilogue),
            Activation::Relu => conv.forward_with(x, epilogue.relu()),
            Activation::Hardswish => conv.forward_with(x, epilogue).hardswish(),
        }
    }
}

pub(super) struct Builder<'a> {
    pub init: &'a mut Init,
    pub eps: f32,
    pub frozen_norms: bool,
}

impl Builder<'_> {
    pub fn plain(&mut self, channels: [usize; 2], size: usize, (stride, after): (usize, Activation)) -> Layer {
        Layer::Plain(self.unit(channels, size, stride, 1, after))
    }

    pub fn block(&mut self, channels: [usize; 3], size: usize, stride: usize, gated: bool, after: Activation) -> Layer {
        let ([inputs, within, outputs], mut block) = (channels, Vec::new());
        block.extend((within != inputs).then(|| Step::Unit(self.unit([inputs, within], 1, 1, 1, after))));
        block.push(Step::Unit(self.unit([within; 2], size, stride, within, after)));
        if gated {
            let squeezed = (within / 4).next_multiple_of(8);
            let fc1 = WeightInit::FanOut.conv(within, squeezed, 1, self.init);
            block.push(Step::Gate { fc1, fc2: WeightInit::FanOut.conv(squeezed, within, 1, self.init) });
        }
        block.push(Step::Unit(self.unit([within, outputs], 1, 1, 1, Activation::Identity)));
        Layer::Block { block, has_skip: stride == 1 && inputs == outputs }
    }

    fn unit(&mut self, channels: [usize; 2], size: usize, stride: usize, groups: usize, after: Activation) -> Unit {
        let [inputs, outputs] = channels;
        let (shape, fan_in) = ([outputs, inputs / groups, size, size], (inputs / groups * size * size) as f32);
        // Frozen norms do not normalise, and by the fan-out a random depthwise layer would all but erase its input.
        let start = match after {
            _ if !self.frozen_norms => WeightInit::FanOut,
            Activation::Identity => WeightInit::Normal((1.0 / fan_in).sqrt()),
            Activation::Relu | Activation::Hardswish => WeightInit::Normal((2.0 / fan_in).sqrt()),
        };
        let mut conv = Conv2d::grouped(inputs, outputs, size, groups, self.init).stride(stride).padding(size / 2);
        conv.weight = start.weight(shape, self.init);
        let norm = BatchNorm2d::new(outputs, self.init).eps(self.eps).momentum(0.01);
        Unit(conv.without_bias(), if self.frozen_norms { norm.frozen() } else { norm }, after)
    }
}
