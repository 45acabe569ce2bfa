//! The parts of batch norm.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{
        ChannelMoments, FoldNorm, NormInputGrad, NormParamGrads, Normalize, ReluAndNormParamGrads, RunningMoments,
    },
};

use crate::{
    check::{MapShape, exactly, exactly_mut, per_channel, row_major},
    number::{Number, add_to, relu},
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

pub fn running_moments(kernel: &RunningMoments, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [new_mean, new_variance] = exactly_mut(outputs);
    let channels = new_mean.count();
    let [old_mean, old_variance, mean, variance] = exactly(inputs).each_ref().map(|input| per_channel(input, channels));
    let is_finite = (0..channels).all(|c| mean[c].is_finite() && (variance[c] * kernel.correction).is_finite());
    let moved = |old: f32, latest: f32| if is_finite { old + (latest - old) * kernel.momentum } else { old };
    store(new_mean, channels, |c| moved(old_mean[c], mean[c]));
    store(new_variance, channels, |c| moved(old_variance[c], variance[c] * kernel.correction));
}

pub fn fold(kernel: &FoldNorm, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [scale, shift] = exactly_mut(outputs);
    let channels = scale.count();
    let [weight, bias, mean, variance] = exactly(inputs).each_ref().map(|input| per_channel(input, channels));
    let factor = |c: usize| weight[c] / (variance[c] + kernel.eps).sqrt();
    store(scale, channels, factor);
    store(shift, channels, |c| bias[c] - mean[c] * factor(c));
}

/// One channel's `x̂ * weight + bias`. Forward and backward share it, so they agree on what a ReLU let through.
#[derive(Clone, Copy)]
struct Affine {
    mean: f32,
    inverse_std: f32,
    gain: f32,
    bias: f32,
}

impl Affine {
    fn of_channels(vectors: &[HostInput], channels: usize, eps: f32) -> Vec<Self> {
        let [weight, bias, mean, variance] = exactly(vectors).each_ref().map(|input| per_channel(input, channels));
        let of_channel = |c: usize| {
            let inverse_std = (variance[c] + eps).sqrt().recip();
            Self { mean: mean[c], inverse_std, gain: weight[c] * inverse_std, bias: bias[c] }
        };
        (0..channels).map(of_channel).collect()
    }

    fn at(self, x: f32) -> f32 {
        (x - self.mean) * self.gain + self.bias
    }

    fn gradient(self, dy: f32, x: f32, relu: bool) -> f32 {
        if !relu || self.at(x) > 0.0 { dy } else { 0.0 }
    }
}

fn values_of<'a, T: Number>(map: &HostInput<'a>, shape: MapShape) -> &'a [T] {
    assert_eq!(MapShape::of(map), shape);
    map.slice()
}

pub fn normalize<T: Number>(kernel: &Normalize, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [y] = exactly_mut(outputs);
    let shape = MapShape::of(y);
    let (x, residual) = (values_of::<T>(&inputs[0], shape), inputs.get(5).map(|map| values_of::<T>(map, shape)));
    let (channels, affine) = (shape.channels, Affine::of_channels(&inputs[1..5], shape.channels, kernel.eps));
    edit_rows(y.slice::<T>(), channels, 2 * channels, |pixel, y| {
        for ((y, x), affine) in y.iter_mut().zip(&x[pixel * channels..]).zip(&affine) {
            *y = affine.at(x.widen());
        }
        residual.inspect(|residual| add_to(y, &residual[pixel * channels..]));
        if kernel.relu {
            y.iter_mut().for_each(|y| *y = relu(*y));
        }
    });
}

pub fn param_grads<T: Number>(kernel: &NormParamGrads, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    sum_gradients(kernel, values_of::<T>(&inputs[0], MapShape::of(&inputs[1])), &inputs[1..], outputs);
}

pub fn relu_and_param_grads<T: Number>(
    kernel: &ReluAndNormParamGrads,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    let ((maps, rest), (passed, outputs)) = (inputs.split_at(inputs.len() - 5), outputs.split_at_mut(1));
    let shape = MapShape::of(&rest[0]);
    assert_eq!(MapShape::of(&passed[0]), shape);
    let ([dy, y], passed) = (unless_in_place::<T>(maps, kernel.in_place, shape), passed[0].slice::<T>());
    edit_rows(passed, shape.channels, shape.channels, |pixel, passed| {
        for (c, passed) in passed.iter_mut().enumerate() {
            let [dy, y] = [dy, y].map(|map| map.map_or(*passed, |map| map[pixel * shape.channels + c].widen()));
            *passed = if y > 0.0 { dy } else { 0.0 };
        }
    });
    sum_gradients(&NormParamGrads { eps: kernel.eps, relu: false }, passed, rest, outputs);
}

/// Two maps, of which the one that the output holds is not among `maps`.
fn unless_in_place<'a, T: Number>(
    maps: &[HostInput<'a>],
    in_place: Option<usize>,
    shape: MapShape,
) -> [Option<&'a [T]>; 2] {
    let mut maps = maps.iter().map(|map| values_of(map, shape));
    [0, 1].map(|map| (in_place != Some(map)).then(|| maps.next().expect("a map is missing")))
}

/// `inputs` are those of the kernel after `dy`.
fn sum_gradients<T: Number>(kernel: &NormParamGrads, dy: &[T], inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x, vectors @ ..], [dweight, dbias]) = (exactly::<_, 5>(inputs), exactly_mut(outputs));
    let shape = MapShape::of(x);
    let (channels, x) = (shape.channels, x.slice::<T>());
    let affine = Affine::of_channels(vectors, channels, kernel.eps);

    let totals = sum_rows(shape.pixels(), 2 * channels, |pixel, totals| {
        let (products, sums) = totals.split_at_mut(channels);
        let values = dy[pixel * channels..].iter().zip(&x[pixel * channels..]).zip(&affine);
        for ((product, sum), ((dy, x), affine)) in products.iter_mut().zip(sums).zip(values) {
            let dy = affine.gradient(dy.widen(), x.widen(), kernel.relu);
            *product += f64::from(dy * (x.widen() - affine.mean));
            *sum += f64::from(dy);
        }
    });
    store(dweight, channels, |c| totals[c] as f32 * affine[c].inverse_std);
    store(dbias, channels, |c| totals[channels + c] as f32);
}

pub fn input_grad<T: Number>(kernel: &NormInputGrad, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ((maps, vectors), [dx]) = (inputs.split_at(inputs.len() - 6), exactly_mut(outputs));
    let shape = MapShape::of(dx);
    let [dy, x] = unless_in_place::<T>(maps, kernel.in_place, shape);
    let (channels, count) = (shape.channels, shape.pixels() as f32);
    let affine = Affine::of_channels(&vectors[..4], channels, kernel.eps);
    let [dweight, dbias] = [4, 5].map(|at| per_channel(&vectors[at], channels));

    edit_rows(dx.slice::<T>(), channels, 2 * channels, |pixel, dx| {
        for (c, (dx, affine)) in dx.iter_mut().zip(&affine).enumerate() {
            let [dy, x] = [dy, x].map(|map| map.map_or(*dx, |map| map[pixel * channels + c].widen()));
            let shared = (dbias[c] + (x - affine.mean) * affine.inverse_std * dweight[c]) / count;
            *dx = affine.gain * (affine.gradient(dy, x, kernel.relu) - shared);
        }
    });
}
