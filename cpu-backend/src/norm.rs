//! The parts of batch norm.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{ChannelMoments, FoldNorm, NormInputGrad, NormParamGrads},
};

use crate::{
    check::{MapShape, exactly, exactly_mut, per_channel, row_major},
    number::{Number, relu},
    parallel::edit_rows,
    sum::sum_rows,
};

fn store(output: &mut HostOutput, channels: usize, value: impl Fn(usize) -> f32) {
    assert_eq!(row_major(output), [channels]);
    output.slice().iter_mut().enumerate().for_each(|(channel, output)| *output = value(channel));
}

pub fn moments<T: Number>(_: &ChannelMoments, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x], [mean, variance]) = (exactly(inputs), exactly_mut(outputs));
    let (shape, x) = (MapShape::of(x), x.slice::<T>());
    let (pixels, channels) = (shape.pixels(), shape.channels);
    // Distances from the first pixel are of the size of the spread, so the subtraction at the end cancels little.
    let first = |c: usize| x.get(c).map(|value| f64::from(value.widen())).filter(|value| value.is_finite());
    let origin: Vec<_> = (0..channels).map(|c| first(c).unwrap_or(0.0)).collect();
    let totals = sum_rows(pixels, 2 * channels, |pixel, totals| {
        let (sums, squares) = totals.split_at_mut(channels);
        for (((sum, square), x), origin) in sums.iter_mut().zip(squares).zip(&x[pixel * channels..]).zip(&origin) {
            let distance = f64::from(x.widen()) - origin;
            *sum += distance;
            *square += distance * distance;
        }
    });
    let average = |index: usize| totals[index] / pixels.max(1) as f64;
    store(mean, channels, |c| (origin[c] + average(c)) as f32);
    store(variance, channels, |c| relu((average(channels + c) - average(c) * average(c)) as f32));
}

pub fn fold(kernel: &FoldNorm, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [scale, shift] = exactly_mut(outputs);
    let channels = scale.count();
    let [weight, bias, mean, variance] = exactly(inputs).each_ref().map(|input| per_channel(input, channels));
    let factor = |c: usize| weight[c] / (variance[c] + kernel.eps).sqrt();
    store(scale, channels, factor);
    store(shift, channels, |c| bias[c] - mean[c] * factor(c));
}

pub fn param_grads<T: Number>(kernel: &NormParamGrads, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([dy, x, mean, variance], [dweight, dbias]) = (exactly(inputs), exactly_mut(outputs));
    let shape = MapShape::of(x);
    assert_eq!(MapShape::of(dy), shape);
    let (channels, dy, x) = (shape.channels, dy.slice::<T>(), x.slice::<T>());
    let [mean, variance] = [mean, variance].map(|input| per_channel(input, channels));

    let totals = sum_rows(shape.pixels(), 2 * channels, |pixel, totals| {
        let (products, sums) = totals.split_at_mut(channels);
        let values = dy[pixel * channels..].iter().zip(&x[pixel * channels..]).zip(mean);
        for ((product, sum), ((dy, x), mean)) in products.iter_mut().zip(sums).zip(values) {
            *product += f64::from(dy.widen() * (x.widen() - mean));
            *sum += f64::from(dy.widen());
        }
    });
    store(dweight, channels, |c| (totals[c] / f64::from(variance[c] + kernel.eps).sqrt()) as f32);
    store(dbias, channels, |c| totals[channels + c] as f32);
}

pub fn input_grad<T: Number>(kernel: &NormInputGrad, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x, vectors @ ..], [dy]) = (exactly::<_, 6>(inputs), exactly_mut(outputs));
    let shape = MapShape::of(x);
    assert_eq!(MapShape::of(dy), shape);
    let (channels, count, x) = (shape.channels, shape.pixels() as f32, x.slice::<T>());
    let [weight, mean, variance, dweight, dbias] = vectors.each_ref().map(|input| per_channel(input, channels));

    let deviation = |c: usize| (variance[c] + kernel.eps).sqrt();
    let scale: Vec<_> = (0..channels).map(|c| weight[c] / deviation(c)).collect();
    let slope: Vec<_> = (0..channels).map(|c| dweight[c] / deviation(c) / count).collect();
    let level: Vec<_> = dbias.iter().map(|dbias| dbias / count).collect();
    edit_rows(dy.slice::<T>(), channels, 2 * channels, |pixel, dy| {
        let terms = mean.iter().zip(&scale).zip(&slope).zip(&level);
        for ((dy, x), (((mean, scale), slope), level)) in dy.iter_mut().zip(&x[pixel * channels..]).zip(terms) {
            *dy = scale * (*dy - (level + (x.widen() - mean) * slope));
        }
    });
}
