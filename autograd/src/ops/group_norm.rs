//! Group norm. One kernel sums over the pixels, and the rest is arithmetic on `f32 [images, groups, members]`.

use ebbtide_device::{
    DType,
    kernels::{GroupNormSums, MapOp},
};

use super::{as_caller, map};
use crate::{Call, TapeEntry, Tensor};

/// The shape of a map's channels, image by image and group by group.
#[derive(Clone, Copy)]
struct Grouping([usize; 3]);

impl Grouping {
    /// A vector `[C]` as `f32 [groups, members]`, off the tape.
    #[track_caller]
    fn by_group(self, vector: Tensor) -> Tensor {
        vector.detach().cast(DType::F32).reshape(&self.0[1..])
    }

    /// One value for each channel of each image, in a shape that broadcasts against the map.
    #[track_caller]
    fn spread(self, values: Tensor) -> Tensor {
        let [images, groups, members] = self.0;
        values.broadcast_to(self.0).contiguous().reshape([images, groups * members, 1, 1])
    }

    /// `Σ a * (x - centre)` and `Σ a` over the pixels. An absent `a` is `x - centre`.
    #[track_caller]
    fn sums(self, x: &Tensor, centres: Tensor, a: Option<&Tensor>) -> [Tensor; 2] {
        let centres = self.spread(centres).flatten(1);
        let call = Call::new(x.device(), GroupNormSums).inputs([x, &centres]).inputs(a);
        let sums = call.output(centres.shape(), DType::F32).output(centres.shape(), DType::F32).run_array();
        sums.map(|sums| sums.reshape(self.0))
    }

    /// Each group's mean and variance.
    #[track_caller]
    fn moments(self, x: &Tensor, pixels: f32) -> [Tensor; 2] {
        // Distances from the first pixel are of the size of the spread, so a large mean does not use up the digits.
        let origins = x.clone().narrow(2, 0, 1).narrow(3, 0, 1).cast(DType::F32).reshape(self.0);
        let [squares, offsets] = as_caller(|| self.sums(x, origins.clone(), None).map(|sums| sums / pixels));
        let within_channels = (squares - offsets.clone() * offsets.clone()).relu();
        let of_channels = offsets + origins;
        let mean = of_channels.clone().mean_keep_axes([2]);
        let gaps = of_channels - mean.clone();
        [mean, (within_channels + gaps.clone() * gaps).mean_keep_axes([2])]
    }
}

impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias` for `[N, C, H, W]`, with a weight and any bias `[C]`. Each
    /// image has a mean and a variance for each of `groups` runs of channels. The result lies channels-last.
    /// Saves the input, the weight, and two numbers a group.
    #[track_caller]
    pub fn group_norm(self, groups: usize, weight: Tensor, bias: Option<Tensor>, eps: f32) -> Self {
        let ([images, channels, height, width], dtype) = (self.expect_map("group_norm"), self.dtype());
        assert!(groups > 0 && channels % groups == 0, "group_norm: the channels of {self:?} make no {groups} groups");
        let fits = bias.iter().chain([&weight]).all(|vector| vector.shape() == [channels]);
        assert!(fits, "group_norm needs a weight and any bias [C], got {self:?}, {weight:?} and {bias:?}");
        assert!(eps >= 0.0, "group_norm needs an eps of at least 0, got {eps}");
        if self.count() == 0 {
            // This gives each vector a gradient of zeros.
            return bias
                .into_iter()
                .chain([weight])
                .fold(self, |y, vector| y + vector.cast(dtype).reshape([channels, 1, 1]));
        }
        let (grouping, pixels) = (Grouping([images, groups, channels / groups]), (height * width) as f32);

        let entry = TapeEntry::new([Some(&self), Some(&weight), bias.as_ref()]);
        let x = self.detach().rounded().channels_last();
        let weight = grouping.by_group(weight);
        let [mean, variance] = grouping.moments(&x, pixels);
        let gain = 1.0 / (variance + eps).sqrt();
        let saved = entry.wants_any().then(|| [&x, &weight, &mean, &gain].map(Tensor::save));
        let scale = gain * weight;
        let shift = match bias {
            Some(bias) => grouping.by_group(bias) - mean * scale.clone(),
            None => -mean * scale.clone(),
        };
        let y = map(MapOp::MulAdd, [x, grouping.spread(scale), grouping.spread(shift)], dtype);
        let Some(saved) = saved else { return y };

        entry.record(y, move |dy, slots| {
            let ([x, weight, mean, gain], dy) = (saved.map(|saved| saved.take()), dy.channels_last());
            let [products, sums] = grouping.sums(&x, mean.clone(), Some(&dy));
            let products = products * gain.clone();
            slots.add(1, products.clone().flatten(1));
            slots.add(2, sums.clone().flatten(1));
            if slots.wants(0) {
                let scale = gain.clone() * weight;
                let pull = |sums: Tensor| (sums * scale.clone()).mean_keep_axes([2]) / -pixels;
                let slope = pull(products) * gain;
                let level = pull(sums) - slope.clone() * mean;
                let through_moments = map(MapOp::MulAdd, [x, grouping.spread(slope), grouping.spread(level)], dtype);
                slots.add(0, map(MapOp::MulAdd, [dy, grouping.spread(scale), through_moments], dtype));
            }
        })
    }
}
