use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{DType, Device, Shape};

/// Where new layers put their parameters, and how they draw them. The same seed gives the same model.
#[derive(Clone, Debug)]
pub struct Init {
    device: Device,
    generator: Generator,
}

impl Init {
    /// Makes parameters on `device`.
    pub fn new(device: &Device, seed: u64) -> Self {
        Self { device: device.clone(), generator: Generator::new(seed) }
    }

    /// Where the parameters live.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The source of its draws.
    pub fn generator(&mut self) -> &mut Generator {
        &mut self.generator
    }

    /// `f32` values drawn evenly from `-bound` to `bound`.
    #[track_caller]
    pub fn uniform(&mut self, shape: impl Into<Shape>, bound: f32) -> Tensor {
        Tensor::uniform(shape, -bound, bound, &mut self.generator, &self.device)
    }

    /// `f32` values drawn from a normal distribution around 0.
    #[track_caller]
    pub fn normal(&mut self, shape: impl Into<Shape>, std: f32) -> Tensor {
        Tensor::normal(shape, 0.0, std, &mut self.generator, &self.device)
    }

    /// One `f32` value everywhere.
    #[track_caller]
    pub fn constant(&self, shape: impl Into<Shape>, value: f32) -> Tensor {
        Tensor::full(shape, value.into(), DType::F32, &self.device)
    }

    /// PyTorch's default for a weight and its bias: uniform within `1 / sqrt(fan_in)`, where the fan-in is the size of
    /// all the weight's axes but the first.
    #[track_caller]
    pub(crate) fn weight_and_bias(&mut self, shape: &[usize], outputs: usize) -> [Tensor; 2] {
        let fan_in: usize = shape[1..].iter().product();
        let bound = if fan_in == 0 { 0.0 } else { (fan_in as f32).sqrt().recip() };
        [self.uniform(shape, bound), self.uniform([outputs], bound)]
    }
}
