use ebbtide_device::{
    Axis, DType, Kernel,
    kernels::{LogSoftmax, MapOp, Reads, Softmax},
};

use super::{SavedRelu, map, second_order};
use crate::{Call, Generator, TapeEntry, Tensor};

impl Tensor {
    /// `max(x, 0)`. A NaN stays NaN. The gradient is 0 there, and at 0.
    ///
    /// Saves its output. If that takes 1 MiB or more and nothing else keeps it, one bit an element takes its place.
    #[track_caller]
    pub fn relu(self) -> Self {
        assert!(self.dtype().is_float(), "Relu needs a float tensor, got {self:?}");
        let (mut entry, dtype) = (TapeEntry::new([&self]), self.dtype());
        entry.is_elementwise = true;
        let y = map(MapOp::Relu, [self], dtype);
        if !entry.wants_any() {
            return y;
        }
        let saved = SavedRelu::new(&y);
        entry.record_differentiable(y, move |dy, slots| slots.add(0, saved.pass_back(dy)))
    }

    /// `x` where it is positive, and `slope * x` elsewhere. PyTorch's default slope is 0.01. Saves its input.
    #[track_caller]
    pub fn leaky_relu(self, slope: f32) -> Self {
        self.unary(MapOp::LeakyRelu { slope })
    }

    /// `x` where it is positive, and `alpha * (eˣ - 1)` elsewhere. PyTorch's default alpha is 1. Saves its input.
    #[track_caller]
    pub fn elu(self, alpha: f32) -> Self {
        self.unary(MapOp::Elu { alpha })
    }

    /// `ln(1 + eˣ)`, and `x` itself past 20. Saves its input.
    #[track_caller]
    pub fn softplus(self) -> Self {
        self.unary(MapOp::Softplus)
    }

    /// `1 / (1 + e⁻ˣ)`. Saves its output.
    #[track_caller]
    pub fn sigmoid(self) -> Self {
        self.unary(MapOp::Sigmoid)
    }

    /// The hyperbolic tangent. Saves its output.
    #[track_caller]
    pub fn tanh(self) -> Self {
        self.unary(MapOp::Tanh)
    }

    /// `x · Φ(x)`, where `Φ` is the standard normal distribution function. Saves its input.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self.unary(MapOp::Gelu)
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh`, which GPT-2 uses. Saves its input.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        self.unary(MapOp::GeluTanh)
    }

    /// `x · sigmoid(x)`. Saves its input.
    #[doc(alias = "swish")]
    #[track_caller]
    pub fn silu(self) -> Self {
        self.unary(MapOp::Silu)
    }

    /// `x · hardsigmoid(x)`. Saves its input.
    #[track_caller]
    pub fn hardswish(self) -> Self {
        self.unary(MapOp::Hardswish)
    }

    /// `clamp(x + 3, 0, 6) / 6`. Saves its input.
    #[track_caller]
    pub fn hardsigmoid(self) -> Self {
        self.unary(MapOp::Hardsigmoid)
    }

    /// The sine, of radians. Saves its input.
    #[track_caller]
    pub fn sin(self) -> Self {
        self.unary(MapOp::Sin)
    }

    /// The cosine, of radians. Saves its input.
    #[track_caller]
    pub fn cos(self) -> Self {
        self.unary(MapOp::Cos)
    }

    /// `x` to this power. Saves its input.
    #[track_caller]
    pub fn powf(self, exponent: f32) -> Self {
        self.unary(MapOp::Pow { exponent })
    }

    /// `|x|`, of any dtype. Its slope at 0 is 0. Saves its input.
    #[track_caller]
    pub fn abs(self) -> Self {
        match self.dtype() {
            dtype if dtype.is_float() => self.unary(MapOp::Abs),
            dtype => map(MapOp::Abs, [self], dtype),
        }
    }

    /// `eˣ`. Saves its output.
    #[track_caller]
    pub fn exp(self) -> Self {
        self.unary(MapOp::Exp)
    }

    /// The natural logarithm. Saves its input.
    #[track_caller]
    pub fn log(self) -> Self {
        self.unary(MapOp::Log)
    }

    /// The square root. Saves its output.
    #[track_caller]
    pub fn sqrt(self) -> Self {
        self.unary(MapOp::Sqrt)
    }

    /// `1 / sqrt(x)`. Saves its output.
    #[track_caller]
    pub fn rsqrt(self) -> Self {
        self.unary(MapOp::Rsqrt)
    }

    /// Limits floats to `min..=max`. The whole gradient passes at either bound, and none at a NaN, which stays NaN.
    /// Saves its input. For integers, use [`maximum`](Self::maximum) and [`minimum`](Self::minimum).
    #[track_caller]
    pub fn clamp(self, min: f32, max: f32) -> Self {
        assert!(min <= max, "clamp needs min <= max, got {min} and {max}");
        self.unary(MapOp::Clamp { min, max })
    }

    /// The softmax along `axis`. Saves its output.
    #[track_caller]
    pub fn softmax(self, axis: impl Axis) -> Self {
        let axis = self.axis("softmax", axis);
        let entry = TapeEntry::new([&self]);
        let dtype = self.dtype();
        let y = self.along_rows(Softmax, axis, dtype);
        let Some(saved) = entry.save_for(0, &y) else { return y };
        let mut summed = y.shape();
        summed[axis] = 1;
        entry.record(y, move |dy, slots| {
            let y = saved.take();
            let weighted = dy.mul_as(y.clone(), DType::F32);
            let total = weighted.clone().sum_to(summed, DType::F32);
            slots.add(0, map(MapOp::MulAdd, [y, -total, weighted], dtype));
        })
    }

    /// The logarithm of the softmax along `axis`, which stays finite where that rounds to 0. Saves its output.
    ///
    /// Like a [`sum`](Self::sum), a 16-bit result keeps its values in `f32`.
    #[track_caller]
    pub fn log_softmax(self, axis: impl Axis) -> Self {
        let axis = self.axis("log_softmax", axis);
        let (entry, dtype, stored) = (TapeEntry::new([&self]), self.dtype(), self.view.dtype);
        let y = self.along_rows(LogSoftmax, axis, DType::F32);
        let Some(saved) = entry.save_for(0, &y) else { return y.standing_for(dtype) };
        let mut summed = y.shape();
        summed[axis] = 1;
        entry.record(y.standing_for(dtype), move |dy, slots| {
            let total = dy.clone().sum_to(summed, DType::F32);
            slots.add(0, map(MapOp::LogSoftmaxBackward, [dy.unrounded(), saved.take(), total], stored));
        })
    }

    /// Zeroes each element with this probability, and scales the rest to keep the mean. Backward draws the mask again.
    #[track_caller]
    pub fn dropout(self, probability: f32, generator: &mut Generator) -> Self {
        self.expect_float("dropout");
        assert!((0.0..=1.0).contains(&probability), "dropout needs a probability from 0 to 1, got {probability}");
        if probability == 0.0 {
            return self.unchanged();
        }
        let (entry, dtype, kept) = (TapeEntry::new([&self]), self.dtype(), 1.0 - probability);
        let draw = MapOp::Bernoulli { seed: generator.next_u64(), probability: kept };
        let mask = Self::generated(draw, self.layout().packed(), DType::U8, self.device());
        let scale = if kept > 0.0 { kept.recip() } else { 0.0 };
        let saved = entry.save_for(0, &mask);
        let y = map(MapOp::Mul { scale }, [self, mask], dtype);
        let Some(mask) = saved else { return y };
        entry.record_differentiable(y, move |dy, slots| slots.add(0, dy.scaled_mul(mask.take(), scale, dtype)))
    }

    /// Runs a kernel from `[R, C]` to `[R, C]` of `dtype` with `axis` as its rows, off the tape.
    #[track_caller]
    fn along_rows(self, kernel: impl Kernel, axis: usize, dtype: DType) -> Self {
        self.expect_float(kernel.name());
        let (size, last) = (self.shape()[axis], self.shape().len() - 1);
        let x = if dtype == DType::F32 { self.unrounded() } else { self.detach() };
        let x = x.transpose(axis, last).contiguous();
        let (shape, rows) = (x.shape(), [x.shape()[..last].iter().product(), size]);
        let y = Call::new(x.device(), kernel).input(&x.clone().reshape(rows)).output(rows, dtype).run();
        y.reshape(shape).transpose(axis, last)
    }

    /// An op of the table that has a backward op.
    #[track_caller]
    fn unary(self, forward: MapOp) -> Self {
        let (backward, reads) = forward.backward().expect("the table gives its derivative");
        assert!(self.dtype().is_float(), "{forward:?} needs a float tensor, got {self:?}");
        let (mut entry, dtype) = (TapeEntry::new([&self]), self.dtype());
        entry.is_elementwise = true;
        let input = if reads == Reads::Input { entry.save_for(0, &self) } else { None };
        let y = map(forward, [self], dtype);
        let Some(saved) = input.or_else(|| entry.save_for(0, &y)) else { return y };
        let entry = entry.with_second_order(second_order::activation(backward, reads, saved.clone()));
        entry.record(y, move |dy, slots| slots.add(0, map(backward, [dy, saved.take()], dtype)))
    }
}
