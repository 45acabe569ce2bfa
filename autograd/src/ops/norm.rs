//! The arithmetic of batch norm, for the layer to use. Its vectors are `f32 [C]`.

use ebbtide_device::{
    DType, Layout,
    kernels::{
        ChannelMoments, FoldNorm, MapOp, NormInputGrad, NormParamGrads, Normalize, ReluAndNormParamGrads,
        RunningMoments,
    },
};

use super::{
    as_caller, map, second_order,
    sides::{as_images, channel_shape},
};
use crate::{Call, TapeEntry, Tensor};

/// The scale and the shift that normalising by fixed statistics comes to.
#[track_caller]
pub fn fold_norm(weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: f32) -> [Tensor; 2] {
    if TapeEntry::new([&weight, &bias, &mean, &variance]).wants_any() {
        let scale = weight / (variance + eps).sqrt();
        return [scale.clone(), bias - mean * scale];
    }
    let vectors = as_caller(|| [weight, bias, mean, variance].map(Tensor::contiguous));
    let shape = vectors[0].shape();
    let call = Call::new(vectors[0].device(), FoldNorm { eps }).inputs(&vectors);
    call.output(shape, DType::F32).output(shape, DType::F32).run_array()
}

/// The running mean and variance after a batch whose own come from `count` values a channel, off the tape. A batch
/// with one that is not finite leaves them as they are.
#[track_caller]
pub fn running_moments(running: [Tensor; 2], batch: [Tensor; 2], count: usize, momentum: f32) -> [Tensor; 2] {
    let kernel = RunningMoments { momentum, correction: (count as f64 / (count - 1) as f64) as f32 };
    let shape = running[0].shape();
    let call = Call::new(running[0].device(), kernel).inputs(&running).inputs(&batch);
    call.output(shape, DType::F32).output(shape, DType::F32).run_array()
}

impl Tensor {
    /// `self * scale + shift` for each channel. Saves the input only if the scale's gradient is wanted.
    #[doc(hidden)]
    #[track_caller]
    pub fn scale_channels(self, scale: Tensor, shift: Tensor) -> Self {
        let (channels, dtype) = (self.expect_channels([&scale, &shift]), self.dtype());
        let spread = channel_shape(channels, self.shape().len());
        let [scale, shift] = [scale.reshape(spread), shift.reshape(spread)];
        let entry = TapeEntry::new([&self, &scale, &shift]);
        let (for_x, for_scale) = (entry.save_for(0, &scale), entry.save_for(1, &self));
        entry.record_differentiable(map(MapOp::MulAdd, [self, scale, shift], dtype), move |dy, slots| {
            slots.add(2, dy.clone());
            if let Some(x) = for_scale {
                slots.add(1, slots.input(0, x).mul_as(dy.clone(), dtype));
            }
            if let Some(scale) = for_x {
                slots.add(0, dy.mul_as(slots.input(1, scale), dtype));
            }
        })
    }

    /// Normalises by the batch's own statistics, and then adds `residual` and applies a ReLU if asked, in one pass.
    /// Gives the output, and the mean and biased variance off the tape. Saves the input, and with both of those the output.
    #[doc(hidden)]
    #[track_caller]
    pub fn normalize_batch(self, [weight, bias]: [Self; 2], eps: f32, residual: Option<Self>, relu: bool) -> [Self; 3] {
        let (channels, shape, dtype) = (self.expect_channels([&weight, &bias]), self.shape(), self.dtype());
        if shape.len() != 4 {
            let fold = |map: Self| map.channels_innermost().reshape(as_images(shape));
            let (x, residual) = as_caller(|| (fold(self), residual.map(fold)));
            let [y, mean, variance] = x.normalize_batch([weight, bias], eps, residual, relu);
            return [y.reshape(shape), mean, variance];
        }
        let per_channel = move |call: Call| call.output([channels], DType::F32).output([channels], DType::F32);
        let (x, residual) = (self.channels_last(), as_caller(|| residual.map(Self::channels_last)));
        let entry = TapeEntry::new([Some(&x), Some(&weight), Some(&bias), residual.as_ref()]);
        let [mean, variance] = per_channel(Call::new(x.device(), ChannelMoments).input(&x)).run_array();
        let vectors = [weight.detach().contiguous(), bias.detach().contiguous(), mean.clone(), variance.clone()];
        let call = Call::new(x.device(), Normalize { eps, relu }).input(&x).inputs(&vectors).inputs(&residual);
        let y = call.output_channels_last(shape, dtype).run();
        if !entry.wants_any() {
            return [y, mean, variance];
        }

        let (x, vectors) = (x.save(), vectors.each_ref().map(Tensor::save));
        // Without a residual, the input tells what the ReLU let through.
        let activated = (relu && residual.is_some()).then(|| y.save());
        let relu = relu && residual.is_none();
        let layout = Layout::channels_last(shape);
        let rule = second_order::batch_norm(x.clone(), vectors.clone(), activated.clone(), relu, eps);
        let y = entry.with_second_order(rule).record(y, move |dy, slots| {
            let (dy, y) = (dy.channels_last(), activated.map(|y| y.take()));
            let (x, vectors) = (x.take(), vectors.map(|saved| saved.take()));
            let [dy, dweight, dbias] = if let Some(y) = y {
                let maps = [dy, y];
                let in_place = maps.iter().position(Self::can_overwrite);
                let call = Call::new(x.device(), ReluAndNormParamGrads { eps, in_place });
                let call = call.operands_and_output(maps, in_place, layout, dtype);
                per_channel(call.input(&x).inputs(&vectors)).run_array()
            } else {
                let call = Call::new(x.device(), NormParamGrads { eps, relu }).inputs([&dy, &x]).inputs(&vectors);
                let [dweight, dbias] = per_channel(call).run_array();
                [dy, dweight, dbias]
            };
            let (residual_gradient, maps) = (slots.wants(3).then(|| dy.clone()), [dy, x]);
            if slots.wants(0) {
                let in_place = maps.iter().position(Self::can_overwrite);
                let call = Call::new(maps[0].device(), NormInputGrad { eps, relu, in_place });
                let call = call.operands_and_output(maps, in_place, layout, dtype);
                slots.add(0, call.inputs(&vectors).inputs([&dweight, &dbias]).run());
            }
            slots.add(1, dweight);
            slots.add(2, dbias);
            if let Some(gradient) = residual_gradient {
                slots.add(3, gradient);
            }
        });
        [y, mean, variance]
    }

    #[track_caller]
    fn expect_channels(&self, vectors: [&Tensor; 2]) -> usize {
        let [_, channels] = self.expect_channel_axis("batch norm");
        for vector in vectors {
            let fits = vector.shape() == [channels] && vector.dtype() == DType::F32;
            assert!(fits, "batch norm: {vector:?} is not one f32 for each channel of {self:?}");
        }
        channels
    }
}
