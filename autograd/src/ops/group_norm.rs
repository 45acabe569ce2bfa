//! Group and instance norm. Each way, one kernel sums over the pixels and gives each image's channels their factors.
//! Applying those is left to elementwise ops.

use ebbtide_device::{
    DType, Shape,
    kernels::{GroupNormFactors, GroupNormGradFactors, MapOp},
};

use super::{
    as_caller, map, second_order,
    sides::{as_images, channel_shape},
};
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// [`group_norm`](Self::group_norm) with a group for each channel, for `[N, C, …]` with more than one position.
    #[track_caller]
    pub fn instance_norm(self, weight: Option<Tensor>, bias: Option<Tensor>, eps: f32) -> Self {
        let [_, channels] = self.expect_channel_axis("instance_norm");
        let positions: usize = self.shape()[2..].iter().product();
        assert!(positions != 1, "instance_norm needs more than one position in each channel, got {self:?}");
        let fits = weight.iter().chain(&bias).all(|vector| vector.shape() == [channels]);
        assert!(fits, "instance_norm needs any weight and bias [C], got {self:?}, {weight:?} and {bias:?}");
        let weight = as_caller(|| weight.unwrap_or_else(|| Self::ones([channels], DType::F32, self.device())));
        self.group_norm(channels.max(1), weight, bias, eps)
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias` for `[N, C, …]`, with a weight and any bias `[C]`. Each
    /// sample has a mean and a variance for each of `groups` runs of channels. The result lies channels-last.
    /// Saves the input, the weight, and two numbers a group.
    #[track_caller]
    pub fn group_norm(self, groups: usize, weight: Tensor, bias: Option<Tensor>, eps: f32) -> Self {
        let ([images, channels], shape, dtype) = (self.expect_channel_axis("group_norm"), self.shape(), self.dtype());
        let per_channel = channel_shape(channels, shape.len());
        assert!(groups > 0 && channels % groups == 0, "group_norm: the channels of {self:?} make no {groups} groups");
        let fits = bias.iter().chain([&weight]).all(|vector| vector.shape() == [channels]);
        assert!(fits, "group_norm needs a weight and any bias [C], got {self:?}, {weight:?} and {bias:?}");
        assert!(eps >= 0.0, "group_norm needs an eps of at least 0, got {eps}");
        if self.count() == 0 {
            // This gives each vector a gradient of zeros.
            return bias
                .into_iter()
                .chain([weight])
                .fold(self, |y, vector| y + vector.cast(dtype).reshape(per_channel));
        }
        let per_image =
            move |call: Call, count| (0..count).fold(call, |call, _| call.output([images, channels], DType::F32));
        let spread =
            move |factors: Tensor| factors.reshape(Shape::from_iter([images].iter().chain(&*per_channel).copied()));
        let folded = move |map: &Tensor| map.clone().detach().reshape(as_images(shape));

        let entry = TapeEntry::new([Some(&self), Some(&weight), bias.as_ref()]);
        let x = self.detach().rounded().channels_innermost();
        let as_vector = |vector: Tensor| vector.detach().cast(DType::F32).contiguous();
        let (weight, bias) = as_caller(|| (as_vector(weight), bias.map(as_vector)));
        let call = Call::new(x.device(), GroupNormFactors { eps }).inputs([&folded(&x), &weight]).inputs(&bias);
        let call = call.output([images, groups, 2], DType::F32);
        let [statistics, scale, shift] = per_image(call, 2).run_array();
        let saved = entry.wants_any().then(|| [&x, &statistics, &weight].map(Tensor::save));
        let y = map(MapOp::MulAdd, [x, spread(scale), spread(shift)], dtype);
        let Some(saved) = saved else { return y };

        let entry = entry.with_second_order(second_order::group_norm(saved.clone(), groups, eps));
        entry.record(y, move |dy, slots| {
            let ([x, statistics, weight], dy) = (saved.map(|saved| saved.take()), dy.channels_innermost());
            let call =
                Call::new(x.device(), GroupNormGradFactors).inputs([&folded(&dy), &folded(&x), &statistics, &weight]);
            let [scale, slope, level, dweight, dbias] = per_image(call, 5).run_array();
            slots.add(1, dweight);
            slots.add(2, dbias);
            if slots.wants(0) {
                let through_moments = map(MapOp::MulAdd, [x, spread(slope), spread(level)], dtype);
                slots.add(0, map(MapOp::MulAdd, [dy, spread(scale), through_moments], dtype));
            }
        })
    }
}
