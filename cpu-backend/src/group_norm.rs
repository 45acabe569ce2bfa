//! Group norm's factors, in `f64`.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{GroupNormFactors, GroupNormGradFactors},
};

use crate::{
    check::{MapShape, exactly, exactly_mut, per_channel, row_major},
    number::Number,
    sum::sum_rows,
};

/// Each channel's `Σ a * b` and `Σ a` over the pixels of an image, where `factors(index, channel)` gives the two.
fn sum_products(shape: MapShape, image: usize, factors: impl Fn(usize, usize) -> [f64; 2] + Sync) -> Vec<[f64; 2]> {
    let (channels, pixels) = (shape.channels, shape.pixels_per_image());
    let totals = sum_rows(pixels, 2 * channels, |pixel, totals| {
        for (channel, [product, sum]) in totals.as_chunks_mut().0.iter_mut().enumerate() {
            let [a, b] = factors((image * pixels + pixel) * channels + channel, channel);
            *product += a * b;
            *sum += a;
        }
    });
    totals.as_chunks().0.to_vec()
}

/// Outputs `[N, C]`.
fn per_image<'a, const N: usize>(outputs: &'a mut [HostOutput], shape: MapShape) -> [&'a mut [f32]; N] {
    exactly_mut::<_, N>(outputs).each_mut().map(|output| {
        assert_eq!(row_major(output), [shape.images, shape.channels]);
        output.slice()
    })
}

pub fn factors<T: Number>(kernel: &GroupNormFactors, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x, weight], (statistics, outputs)) = (exactly(&inputs[..2]), outputs.split_at_mut(1));
    let shape @ MapShape { images, channels, .. } = MapShape::of(x);
    let ([_, groups, _], [scale, shift]) = (row_major(&statistics[0]), per_image(outputs, shape));
    let (weight, bias) = (per_channel(weight, channels), inputs.get(2).map(|bias| per_channel(bias, channels)));
    let (x, statistics) = (x.slice::<T>(), statistics[0].slice::<f32>().as_chunks_mut().0);
    let (members, pixels) = (channels / groups, shape.pixels_per_image() as f64);

    for image in 0..images {
        // Distances from the first pixel are of the size of the spread, so a large mean does not use up the digits.
        let origins = Vec::from_iter(shape.pixel(x, image, [0; 3]).iter().map(|value| f64::from(value.widen())));
        let sums = sum_products(shape, image, |index, channel| [f64::from(x[index].widen()) - origins[channel]; 2]);
        let of_channel = |c: usize| origins[c] + sums[c][1] / pixels;
        let within = |c: usize| (sums[c][0] / pixels - (sums[c][1] / pixels).powi(2)).clamp(0.0, f64::INFINITY);
        for group in 0..groups {
            let own = group * members..(group + 1) * members;
            let mean = own.clone().map(of_channel).sum::<f64>() / members as f64;
            let variance =
                own.clone().map(|c| within(c) + (of_channel(c) - mean).powi(2)).sum::<f64>() / members as f64;
            let gain = (variance + f64::from(kernel.eps)).sqrt().recip();
            statistics[image * groups + group] = [mean as f32, gain as f32];
            for c in own {
                let factor = (gain * f64::from(weight[c])) as f32;
                scale[image * channels + c] = factor;
                shift[image * channels + c] = bias.map_or(0.0, |bias| bias[c]) - mean as f32 * factor;
            }
        }
    }
}

pub fn grad_factors<T: Number>(_: &GroupNormGradFactors, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [dy, x, statistics, weight] = exactly(inputs);
    let shape @ MapShape { images, channels, .. } = MapShape::of(x);
    assert_eq!(MapShape::of(dy), shape);
    let ([_, groups, _], [scale, slope, level, dweight, dbias]) = (row_major(statistics), per_image(outputs, shape));
    let (dy, x, weight) = (dy.slice::<T>(), x.slice::<T>(), per_channel(weight, channels));
    let (statistics, members) = (statistics.slice::<f32>().as_chunks::<2>().0, channels / groups);

    for image in 0..images {
        let statistics = &statistics[image * groups..][..groups];
        let means = Vec::from_iter((0..channels).map(|c| statistics[c / members][0]));
        let sums = sum_products(shape, image, |i, c| [dy[i].widen(), x[i].widen() - means[c]].map(f64::from));
        for (group, statistics) in statistics.iter().enumerate() {
            let ([mean, gain], own) = (statistics.map(f64::from), group * members..(group + 1) * members);
            let pull = |part: usize| {
                let total: f64 = own.clone().map(|c| sums[c][part] * gain * f64::from(weight[c])).sum();
                -total / (members * shape.pixels_per_image()) as f64
            };
            let of_x = pull(0) * gain * gain;
            let of_one = pull(1) - of_x * mean;
            for c in own {
                let at = image * channels + c;
                (scale[at], slope[at], level[at]) = (gain as f32 * weight[c], of_x as f32, of_one as f32);
                (dweight[at], dbias[at]) = ((sums[c][0] * gain) as f32, sums[c][1] as f32);
            }
        }
    }
}
