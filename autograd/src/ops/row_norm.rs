//! Layer norm and RMS norm.

use ebbtide_device::{
    DType, Layout,
    kernels::{RowNorm, RowNormBackward, RowNormParamGrads},
};

use super::{as_caller, second_order};
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis of `[…, C]`, for a weight and a bias
    /// `[C]`. It computes in `f32`. Saves the input, the weight, and two numbers a row.
    #[track_caller]
    pub fn layer_norm(self, weight: Tensor, bias: Option<Tensor>, eps: f32) -> Self {
        self.row_norm("layer_norm", RowNorm { centred: true, eps }, weight, bias)
    }

    /// `x / sqrt(mean(x²) + eps) * weight` along the last axis of `[…, C]`, for a weight `[C]`. It computes in `f32`.
    /// Saves the input, the weight, and two numbers a row.
    #[track_caller]
    pub fn rms_norm(self, weight: Tensor, eps: f32) -> Self {
        self.row_norm("rms_norm", RowNorm { centred: false, eps }, weight, None)
    }

    #[track_caller]
    fn row_norm(self, op: &str, kernel: RowNorm, weight: Tensor, bias: Option<Tensor>) -> Self {
        self.expect_float(op);
        assert!(kernel.eps >= 0.0, "{op} needs an eps of at least 0, got {}", kernel.eps);
        let (shape, dtype) = (self.shape(), self.dtype());
        let matrix @ [rows, width] = match shape[..] {
            [ref rows @ .., width] if bias.iter().chain([&weight]).all(|vector| vector.shape() == [width]) => {
                [rows.iter().product(), width]
            }
            _ => panic!("{op} needs […, C], a weight [C] and any bias [C], got {self:?}, {weight:?} and {bias:?}"),
        };
        let entry = TapeEntry::new([Some(&self), Some(&weight), bias.as_ref()]);
        let as_vector = |vector: Tensor| vector.detach().cast(DType::F32).contiguous();
        let x = self.detach().contiguous().reshape(matrix);
        let (weight, bias) = as_caller(|| (as_vector(weight), bias.map(as_vector)));
        let call = Call::new(x.device(), kernel).inputs([&x, &weight]).inputs(&bias);
        let [y, statistics] = call.output(matrix, dtype).output([rows, 2], DType::F32).run_array();
        let y = y.reshape(shape);
        let Some(saved) = entry.wants_any().then(|| [&x, &statistics, &weight].map(Tensor::save)) else { return y };

        let entry = entry.with_second_order(second_order::row_norm(saved.clone(), kernel));
        entry.record(y, move |dy, slots| {
            let ([x, statistics, weight], dy) = (saved.map(|saved| saved.take()), dy.contiguous().reshape(matrix));
            let parameters = if slots.wants(2) { 2 } else { usize::from(slots.wants(1)) };
            let call = if slots.wants(0) {
                let partial = slots.take(0).map(|partial| partial.reshape(matrix));
                let kernel = RowNormBackward { centred: kernel.centred, accumulate: partial.is_some(), parameters };
                let call = Call::new(x.device(), kernel).inputs([&dy, &x, &statistics, &weight]);
                call.update_or_output(partial, Layout::contiguous(matrix.into()), dtype)
            } else {
                Call::new(x.device(), RowNormParamGrads).inputs([&dy, &x, &statistics])
            };
            let gradients = (0..parameters).fold(call, |call, _| call.output([width], DType::F32)).run_vec();
            for (input, gradient) in (usize::from(!slots.wants(0))..).zip(gradients) {
                slots.add(input, if input == 0 { gradient.reshape(shape) } else { gradient });
            }
        })
    }
}
