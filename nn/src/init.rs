use ebbtide_autograd::{Call, Generator, Tensor};
use ebbtide_device::{
    DType, Device, Shape,
    kernels::{Distribution, Random},
};

/// Where new layers put their parameters, and how they draw them. The same seed gives the same model.
#[derive(Clone, Debug)]
pub struct Init {
    device: Device,
    generator: Generator,
    dtype: DType,
}

impl Init {
    /// Makes `f32` parameters on `device`.
    pub fn new(device: &Device, seed: u64) -> Self {
        Self { device: device.clone(), generator: Generator::new(seed), dtype: DType::F32 }
    }

    /// Makes all that has two or more axes in this float dtype, with no `f32` copy on the way. Biases and norms stay
    /// `f32`. The values are those of [`freeze_as`](crate::Module::freeze_as) on an `f32` model of the same seed.
    ///
    /// ```
    /// # use ebbtide_device::{DType, Device};
    /// # use ebbtide_nn::*;
    /// let layer = Linear::new(8, 32, &mut Init::new(&Device::dry(), 0).dtype(DType::BF16));
    /// assert_eq!(layer.weight.tensor().dtype(), DType::BF16);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn dtype(self, dtype: DType) -> Self {
        assert!(dtype.is_float(), "Init needs a float dtype, got {dtype}");
        Self { dtype, ..self }
    }

    /// Where the parameters live.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The source of its draws.
    pub fn generator(&mut self) -> &mut Generator {
        &mut self.generator
    }

    /// Values drawn evenly from `-bound` to `bound`.
    #[track_caller]
    pub fn uniform(&mut self, shape: impl Into<Shape>, bound: f32) -> Tensor {
        self.draw(shape.into(), Distribution::Uniform { low: -bound, high: bound })
    }

    /// Values drawn from a normal distribution around 0.
    #[track_caller]
    pub fn normal(&mut self, shape: impl Into<Shape>, std: f32) -> Tensor {
        self.draw(shape.into(), Distribution::Normal { mean: 0.0, std })
    }

    /// One value everywhere.
    #[track_caller]
    pub fn constant(&self, shape: impl Into<Shape>, value: f32) -> Tensor {
        let shape = shape.into();
        Tensor::full(shape, value.into(), self.dtype_of(shape), &self.device)
    }

    /// PyTorch's default for a weight and its bias: uniform within `1 / sqrt(fan_in)`, where the fan-in is the size of
    /// all the weight's axes but the first.
    #[track_caller]
    pub(crate) fn weight_and_bias(&mut self, shape: &[usize], outputs: usize) -> [Tensor; 2] {
        let fan_in: usize = shape[1..].iter().product();
        let bound = if fan_in == 0 { 0.0 } else { (fan_in as f32).sqrt().recip() };
        [self.uniform(shape, bound), self.uniform([outputs], bound)]
    }

    #[track_caller]
    fn draw(&mut self, shape: Shape, distribution: Distribution) -> Tensor {
        let kernel = Random { seed: self.generator.next_u64(), distribution };
        Call::new(&self.device, kernel).output(shape, self.dtype_of(shape)).run()
    }

    fn dtype_of(&self, shape: Shape) -> DType {
        if shape.len() >= 2 { self.dtype } else { DType::F32 }
    }
}
