//! The arithmetic of batch norm, for the layer to use. Its vectors are `f32 [C]`.

use ebbtide_device::{
    DType,
    kernels::{ChannelMoments, FoldNorm, MapOp, NormInputGrad, NormParamGrads},
};

use super::map;
use crate::{Call, TapeEntry, Tensor};

/// The scale and the shift that normalising by fixed statistics comes to.
#[track_caller]
pub fn fold_norm(weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: f32) -> [Tensor; 2] {
    if TapeEntry::new([&weight, &bias, &mean, &variance]).wants_any() {
        let scale = weight / (variance + eps).sqrt();
        return [scale.clone(), bias - mean * scale];
    }
    let vectors = [weight, bias, mean, variance].map(Tensor::contiguous);
    let shape = vectors[0].shape();
    let call = Call::new(vectors[0].device(), FoldNorm { eps }).inputs(&vectors);
    call.output(shape, DType::F32).output(shape, DType::F32).run_array()
}

impl Tensor {
    /// `self * scale + shift` for each channel. Saves the input only if the scale's gradient is wanted.
    #[doc(hidden)]
    #[track_caller]
    pub fn scale_channels(self, scale: Tensor, shift: Tensor) -> Self {
        let (channels, dtype) = (self.expect_channels([&scale, &shift]), self.dtype());
        let [scale, shift] = [scale, shift].map(|vector| vector.reshape([channels, 1, 1]));
        let entry = TapeEntry::new([&self, &scale, &shift]);
        let (for_x, for_scale) = (entry.save_for(0, &scale), entry.save_for(1, &self));
        entry.record(map(MapOp::MulAdd, [self, scale, shift], dtype), move |dy, slots| {
            slots.add(2, dy.clone());
            if let Some(x) = for_scale {
                slots.add(1, x.take().mul_as(dy.clone(), dtype));
            }
            if let Some(scale) = for_x {
                slots.add(0, dy.mul_as(scale.take(), dtype));
            }
        })
    }

    /// Normalises by the batch's own statistics. Gives the output, and the mean and biased variance off the tape.
    /// Saves the input.
    #[doc(hidden)]
    #[track_caller]
    pub fn normalize_batch(self, weight: Tensor, bias: Tensor, eps: f32) -> [Self; 3] {
        let channels = self.expect_channels([&weight, &bias]);
        let vectors = move |call: Call| call.output([channels], DType::F32).output([channels], DType::F32).run_array();
        let entry = TapeEntry::new([&self, &weight, &bias]);
        let (x, weight) = (self.detach().channels_last(), weight.detach().contiguous());
        let [mean, variance] = vectors(Call::new(x.device(), ChannelMoments).input(&x));
        let saved = entry.wants_any().then(|| [&x, &weight, &mean, &variance].map(Tensor::save));
        let [scale, shift] = fold_norm(weight, bias.detach(), mean.clone(), variance.clone(), eps);
        let y = x.scale_channels(scale, shift);
        let Some(saved) = saved else { return [y, mean, variance] };

        let y = entry.record(y, move |dy, slots| {
            let ([x, weight, mean, variance], dy) = (saved.map(|saved| saved.take()), dy.channels_last());
            let [dweight, dbias] =
                vectors(Call::new(x.device(), NormParamGrads { eps }).inputs([&dy, &x, &mean, &variance]));
            if slots.wants(0) {
                let call = Call::new(x.device(), NormInputGrad { eps });
                slots.add(0, call.inputs([&x, &weight, &mean, &variance, &dweight, &dbias]).update(dy).run());
            }
            slots.add(1, dweight);
            slots.add(2, dbias);
        });
        [y, mean, variance]
    }

    /// `self + (other - self) * weight`, off the tape.
    #[doc(hidden)]
    #[track_caller]
    pub fn lerp(self, other: Tensor, weight: f32) -> Self {
        let dtype = self.dtype();
        map(MapOp::Lerp { weight }, [self, other], dtype)
    }

    #[track_caller]
    fn expect_channels(&self, vectors: [&Tensor; 2]) -> usize {
        let [_, channels, _, _] = self.expect_map("batch norm");
        for vector in vectors {
            let fits = vector.shape() == [channels] && vector.dtype() == DType::F32;
            assert!(fits, "batch norm: {vector:?} is not one f32 for each channel of {self:?}");
        }
        channels
    }
}
