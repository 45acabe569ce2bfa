//! torchvision's initial values, where they differ from a layer's defaults.

use ebbtide_autograd::Param;
use ebbtide_nn::{Conv2d, Init};

#[derive(Clone, Copy)]
pub(crate) enum WeightInit {
    /// Normal, with σ = √(2 / fan_out).
    FanOut,
    /// Uniform in ±√(3 / fan_in).
    FanIn,
    /// Normal, with this σ.
    Normal(f32),
}

impl WeightInit {
    /// A weight `[out, in, R, S]`.
    pub fn weight(self, shape: [usize; 4], init: &mut Init) -> Param {
        let [outputs, inputs, height, width] = shape;
        let values = match self {
            Self::FanOut => init.normal(shape, (2.0 / (outputs * height * width) as f32).sqrt()),
            Self::FanIn => init.uniform(shape, (3.0 / (inputs * height * width) as f32).sqrt()),
            Self::Normal(std) => init.normal(shape, std),
        };
        Param::new(values.channels_last())
    }

    /// A convolution that keeps the size of its input, with a zero bias.
    pub fn conv(self, inputs: usize, outputs: usize, size: usize, init: &mut Init) -> Conv2d {
        let mut conv = Conv2d::new(inputs, outputs, size, init).padding(size / 2);
        conv.weight = self.weight([outputs, inputs, size, size], init);
        conv.bias = Some(Param::new(init.constant([outputs], 0.0)));
        conv
    }
}
