//! Drawing classes from logits.

use ebbtide_device::{Axis, DType};

use crate::{Generator, Tensor};

/// Half the step between uniform draws, which stands in for their 0.
const LEAST_DRAW: f32 = 1.0 / (1 << 25) as f32;

impl Tensor {
    /// Draws an `i32` index along `axis` with the probabilities of these logits' softmax. The result no longer has the
    /// axis. It does not wait for the device.
    ///
    /// A logit of -∞ is never drawn. Logits that are all -∞, or hold +∞ or a NaN, are an
    /// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange). For a temperature, divide the logits by it. To draw
    /// among the best `k`, draw from the values of [`top_k`](Self::top_k) and `gather` from its indices.
    #[doc(alias = "multinomial", alias = "Categorical")]
    #[track_caller]
    pub fn sample_logits(self, axis: impl Axis, generator: &mut Generator) -> Self {
        self.expect_float("sample_logits");
        let axis = self.axis("sample_logits", axis);
        assert!(self.shape()[axis] > 0, "sample_logits: {self:?} has no values along axis {axis}");
        let logits = self.detach();
        let are_finite = |largest: Self| largest.abs().lt(f32::INFINITY).min_all().cast(DType::I32);
        let fault = |are_finite| (are_finite == 0).then(|| "some logits hold a NaN or +inf, or are all -inf".into());
        let largest = logits.clone().max_keep_axes([axis]).cast(DType::F32).checked("sample_logits", are_finite, fault);
        // The largest logit after Gumbel noise is a draw from their softmax. Large logits would round the noise away.
        let draws = Self::uniform(logits.shape(), 0.0, 1.0, generator, logits.device()).maximum(LEAST_DRAW);
        (logits.cast(DType::F32) - largest - (-draws.log()).log()).argmax(axis)
    }
}
