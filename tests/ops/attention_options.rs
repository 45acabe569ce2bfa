//! Attention's masks, bias and dropout, against the same written with stored scores.

use ebbtide::{
    AttentionOptions, Bytes, DType, Device, Generator, KvCache, OpenDevice, Tensor, checkpoint, no_grad, plan,
};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

use crate::{failure::named, input::FLOATS};

pub fn cases() -> Vec<Case> {
    cases![
        a_bias_against_a_cache_gives_pytorchs_values,
        windows_and_the_lower_right,
        masks_and_segments,
        a_bias_of_every_shape,
        a_bias_that_is_a_view_or_wider_than_the_rest,
        dropout_is_the_same_in_backward_and_on_every_device,
        dropout_is_fair_and_has_no_pattern,
        values_of_another_width,
        all_options_at_once,
        all_options_on_empty_axes,
        a_row_of_huge_biases_is_uniform,
        a_bias_takes_no_more_than_its_gradient,
        a_cache_gives_the_whole_texts_values_and_gradients,
        a_cache_grows_in_place,
    ]
}

fn random(shape: &[usize], seed: u64, device: &Device) -> Tensor {
    Tensor::from_slice(&random_values(shape.iter().product(), seed), shape, device)
}

#[derive(Clone, Copy, Debug, Default)]
struct Scene {
    /// `[B, H, Q, K]`. Two heads share their keys.
    scores: [usize; 4],
    /// Of the keys and of the values.
    sizes: [usize; 2],
    lower_right: bool,
    window: Option<[usize; 2]>,
    key_lengths: bool,
    segments: bool,
    mask: Option<[usize; 4]>,
    bias: Option<[usize; 4]>,
    dropout: f32,
}

/// On a card the first has no tensor cores, and the last has a tile and a part for each row.
fn scenes(scores: [usize; 4]) -> [Scene; 3] {
    [[6; 2], [64; 2], [72; 2]].map(|sizes| Scene { scores, sizes, ..Scene::default() })
}

impl Scene {
    fn length(&self, sample: usize) -> usize {
        self.scores[3].saturating_sub(if self.key_lengths { 37 * sample } else { 0 })
    }

    fn segment(sample: usize, position: usize) -> usize {
        (position + sample) / 45 % 2
    }

    /// It lies transposed.
    fn mask(&self, device: &Device) -> Option<Tensor> {
        self.mask.map(|[b, h, q, k]| random(&[b, h, k, q], 9, device).gt(-0.3).contiguous().transpose(2, 3))
    }

    fn fused(&self, inputs: &[Tensor]) -> Tensor {
        let ([batch, _, _, keys], device) = (self.scores, inputs[0].device());
        let mut options = AttentionOptions::new().dropout(self.dropout, &mut Generator::new(5));
        options = if self.lower_right { options.causal_lower_right() } else { options };
        options = self.window.into_iter().fold(options, |options, [before, after]| options.window(before, after));
        options = self.mask(device).into_iter().fold(options, AttentionOptions::mask);
        options = inputs.get(3).cloned().into_iter().fold(options, AttentionOptions::bias);
        if self.key_lengths {
            let lengths = Vec::from_iter((0..batch).map(|sample| self.length(sample) as i32));
            options = options.key_lengths(Tensor::from_slice(&lengths, [batch], device));
        }
        if self.segments {
            let numbers = Vec::from_iter((0..batch * keys).map(|i| Self::segment(i / keys, i % keys) as i32));
            options = options.segments(Tensor::from_slice(&numbers, [batch, keys], device));
        }
        inputs[0].clone().attention(inputs[1].clone(), inputs[2].clone(), options)
    }

    fn sees(&self, sample: usize, query: usize, key: usize) -> bool {
        let ([.., queries, keys], [before, after]) = (self.scores, self.window.unwrap_or([9999; 2]));
        let own = query as isize + if self.lower_right { keys as isize - queries as isize } else { 0 };
        (own - before as isize..=own + if self.lower_right { 0 } else { after as isize }).contains(&(key as isize))
            && key < self.length(sample)
            && (!self.segments || Self::segment(sample, query) == Self::segment(sample, key))
    }

    /// Each weight's factor, as the CPU draws it: equal scores over values that pick out their key.
    fn dropout_factors(&self) -> Vec<f32> {
        let ([batch, heads, queries, keys], cpu) = (self.scores, &Device::cpu().unwrap());
        let [q, k] = [queries, keys].map(|length| Tensor::zeros([batch, heads, length, 1], DType::F32, cpu));
        let positions = Tensor::arange(0..keys as i32, DType::I32, cpu);
        let v = positions.clone().unsqueeze(1).eq(positions).cast(DType::F32).broadcast_to([batch, heads, keys, keys]);
        let options = AttentionOptions::new().dropout(self.dropout, &mut Generator::new(5));
        (q.attention(k, v, options) * keys as f32).to_vec().unwrap()
    }

    fn composed(&self, inputs: &[Tensor]) -> Tensor {
        let ([batch, heads, queries, keys], device) = (self.scores, inputs[0].device());
        let [k, v] = [0, 1].map(|side| {
            let shared =
                inputs[1 + side].clone().unsqueeze(2).broadcast_to([batch, heads / 2, 2, keys, self.sizes[side]]);
            shared.reshape([batch, heads, keys, self.sizes[side]])
        });
        let seen = (0..batch * queries * keys).map(|i| self.sees(i / keys / queries, i / keys % queries, i % keys));
        let seen = Tensor::from_slice(&Vec::from_iter(seen.map(f32::from)), [batch, 1, queries, keys], device);
        let seen = self.mask(device).into_iter().fold(seen, |seen, mask| seen * mask.cast(DType::F32));
        let scores = inputs[0].clone().matmul(k.transpose(2, 3)) / (self.sizes[0].max(1) as f32).sqrt();
        let scores = inputs.get(3).cloned().into_iter().fold(scores, |scores, bias| scores + bias);
        let weights = (scores + (seen.clone() - 1.0) * 1e9).softmax(3) * seen;
        (weights * Tensor::from_slice(&self.dropout_factors(), self.scores, device)).matmul(v)
    }

    fn check(self, device: &Device) {
        let ([batch, heads, queries, keys], [size, value_size]) = (self.scores, self.sizes);
        let shapes =
            [[batch, heads, queries, size], [batch, heads / 2, keys, size], [batch, heads / 2, keys, value_size]];
        let run = |dtype: DType, op: &dyn Fn(&[Tensor]) -> Tensor| {
            let input = |(shape, seed): (&[usize; 4], u64)| random(shape, seed, device).cast(dtype).tracked();
            let inputs = Vec::from_iter(shapes.iter().chain(&self.bias).zip(0..).map(input));
            let y = op(&inputs);
            let gradients = y.clone().backward_from(random(&y.shape(), 4, device)).unwrap();
            Vec::from_iter(inputs.iter().map(|input| gradients.of(input).unwrap().clone()).chain([y]))
        };
        let expected = run(DType::F32, &|inputs| self.composed(inputs));
        for dtype in FLOATS {
            let found = run(dtype, &|inputs| checkpoint(|| self.fused(inputs)));
            for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
                let check = || assert_close(found, &expected.to_vec().unwrap(), tolerance(dtype));
                named(format!("result {index} in {dtype} of {self:?}"), check);
            }
        }
    }
}

fn a_bias_against_a_cache_gives_pytorchs_values(device: &Device) {
    let wave = |shape: &[usize], rate: f32| {
        let places = Tensor::arange(0..shape.iter().product::<usize>() as i32, DType::F32, device);
        (places * rate).sin().reshape(shape).tracked()
    };
    let inputs = [wave(&[1, 2, 2, 2], 1.0), wave(&[1, 1, 3, 2], 2.0), wave(&[1, 1, 3, 1], 3.0), wave(&[2, 3], 4.0)];
    let [q, k, v, bias] = inputs.clone();
    let y = q.attention(k, v, AttentionOptions::new().causal_lower_right().bias(bias));
    let gradients = y.clone().sum_all().backward().unwrap();
    // From `scaled_dot_product_attention`: the result, and the four gradients.
    let expected: [&[f32]; 5] = [
        &[0.026508, -0.213178, 0.086315, -0.103677],
        &[-0.011521, -0.018096, -0.052567, 0.030645, -0.017939, -0.028176, -0.091077, 0.040043],
        &[0.028135, 0.025602, -0.010916, 0.019710, -0.017219, -0.045313],
        &[1.590576, 1.115716, 1.293708],
        &[-0.055050, 0.055050, 0.000000, 0.053080, 0.086262, -0.139342],
    ];
    let found = [&y].into_iter().chain(inputs.iter().map(|input| gradients.of(input).unwrap()));
    found.zip(expected).for_each(|(found, expected)| assert_close(found, expected, 1e-4));
}

fn windows_and_the_lower_right(device: &Device) {
    for scene in scenes([1, 2, 200, 200]) {
        Scene { window: Some([70, 5]), ..scene }.check(device);
        Scene { lower_right: true, scores: [1, 2, 70, 203], ..scene }.check(device);
        Scene { lower_right: true, window: Some([3, 0]), scores: [1, 2, 150, 66], ..scene }.check(device);
    }
}

fn masks_and_segments(device: &Device) {
    for scene in scenes([2, 2, 130, 130]) {
        Scene { segments: true, ..scene }.check(device);
        // The last hides whole rows.
        for mask in [[2, 2, 130, 130], [2, 1, 1, 130], [1, 2, 130, 1]] {
            Scene { mask: Some(mask), ..scene }.check(device);
        }
    }
}

fn a_bias_of_every_shape(device: &Device) {
    for scene in scenes([2, 2, 70, 131]) {
        for bias in [[2, 2, 70, 131], [1, 2, 70, 131], [2, 1, 70, 131], [1, 2, 1, 131]] {
            Scene { bias: Some(bias), ..scene }.check(device);
        }
        // Rows of whole chunks take another way on a card.
        for bias in [[2, 2, 70, 136], [1, 2, 70, 136], [2, 1, 1, 136]] {
            Scene { scores: [2, 2, 70, 136], bias: Some(bias), ..scene }.check(device);
        }
        Scene { scores: [2, 2, 1, 136], bias: Some([1, 2, 1, 136]), ..scene }.check(device);
        // More samples than its gradient has parts.
        Scene { scores: [300, 2, 3, 3], bias: Some([1, 2, 3, 3]), ..scene }.check(device);
    }
}

/// Each against a dense copy in the queries' dtype.
fn a_bias_that_is_a_view_or_wider_than_the_rest(device: &Device) {
    let [q, k, v] = [0, 1, 2].map(|seed| random(&[2, 2, 72, 64], seed, device).cast(DType::BF16).tracked());
    let whole = random(&[2, 2, 96, 96], 3, device).cast(DType::BF16).tracked();
    let square = |first: usize| whole.clone().narrow(2, first, 72).narrow(3, first, 72);
    let views: [&dyn Fn() -> Tensor; 6] = [
        &|| square(8),
        &|| square(1),
        &|| square(0).transpose(2, 3),
        &|| square(0).narrow(2, 5, 1).broadcast_to([2, 2, 72, 72]),
        &|| square(0).narrow(3, 5, 1).broadcast_to([2, 2, 72, 72]),
        &|| square(0).cast(DType::F32),
    ];
    for (index, view) in views.into_iter().enumerate() {
        let [found, expected] = [view(), view().cast(DType::BF16).contiguous()].map(|bias| {
            let y = q.clone().attention(k.clone(), v.clone(), AttentionOptions::new().bias(bias));
            let gradients = y.clone().backward_from(random(&y.shape(), 4, device)).unwrap();
            let [dq, dk, dv, dbias] = [&q, &k, &v, &whole].map(|input| gradients.of(input).unwrap().clone());
            [y, dq, dk, dv, dbias]
        });
        for (found, expected) in found.iter().zip(&expected) {
            named(format!("view {index}"), || assert_close(found, &expected.to_vec().unwrap(), tolerance(DType::BF16)));
        }
    }
}

fn dropout_is_the_same_in_backward_and_on_every_device(device: &Device) {
    for scene in scenes([2, 4, 70, 131]) {
        Scene { dropout: 0.3, ..scene }.check(device);
    }
    Scene { dropout: 1.0, ..scenes([1, 2, 3, 3])[0] }.check(device);
}

fn dropout_is_fair_and_has_no_pattern(_: &Device) {
    let factors = Scene { dropout: 0.25, ..scenes([2, 2, 256, 256])[0] }.dropout_factors();
    assert!(factors.iter().all(|&factor| factor == 0.0 || (factor - 4.0 / 3.0).abs() < 1e-5));
    // The share of pairs so far apart that are both dropped. Five deviations are 0.0042 and 0.0024.
    let share = |gap: usize| {
        let pairs = factors.iter().zip(factors.iter().cycle().skip(gap));
        pairs.filter(|(a, b)| **a + **b == 0.0).count() as f32 / factors.len() as f32
    };
    assert!((share(0) - 0.25).abs() < 0.0042);
    for gap in [1, 2, 8, 64, 255, 256, 257, 256 * 256] {
        assert!((share(gap) - 0.0625).abs() < 0.003, "{gap}: {}", share(gap));
    }
}

fn values_of_another_width(device: &Device) {
    for sizes in [[72, 8], [8, 72], [64, 32], [128, 64], [136, 70]] {
        Scene { sizes, ..scenes([1, 2, 66, 70])[0] }.check(device);
    }
}

fn with_all_options(scene: Scene) -> Scene {
    let [batch, heads, queries, keys] = scene.scores;
    let (mask, bias) = (Some([batch, 1, queries, keys]), Some([1, heads, queries, keys]));
    Scene { window: Some([80, 30]), key_lengths: true, segments: queries == keys, mask, bias, dropout: 0.1, ..scene }
}

fn all_options_at_once(device: &Device) {
    let wide = Scene { scores: [2, 2, 136, 136], sizes: [128; 2], ..Scene::default() };
    let scenes = [&scenes([3, 4, 140, 140])[..], &scenes([2, 2, 200, 200]), &[wide]].concat();
    scenes.into_iter().for_each(|scene| with_all_options(scene).check(device));
}

fn all_options_on_empty_axes(device: &Device) {
    for (scores, sizes) in [
        ([0, 2, 3, 3], [2, 2]),
        ([1, 2, 0, 3], [2, 2]),
        ([1, 2, 3, 0], [2, 2]),
        ([1, 2, 3, 3], [2, 0]),
        ([1, 2, 3, 3], [0, 2]),
    ] {
        with_all_options(Scene { scores, sizes, ..Scene::default() }).check(device);
    }
}

/// Masks are often written as the lowest float, which swallows the scores and the log of their count.
fn a_row_of_huge_biases_is_uniform(device: &Device) {
    let [q, k, v] = [0, 1, 2].map(|seed| random(&[1, 1, 4, 64], seed, device).cast(DType::BF16).tracked());
    let bias = Tensor::from_slice(&[f32::MIN, f32::MIN, f32::NEG_INFINITY, -1e30], [4, 1], device);
    let gradients = q.attention(k, v.clone(), AttentionOptions::new().bias(bias)).sum_all().backward().unwrap();
    assert_close(gradients.of(&v).unwrap(), &[0.75; 256], 0.0);
}

fn a_bias_takes_no_more_than_its_gradient(_: &Device) {
    let peak = plan::peak(|device| {
        let x = Tensor::zeros([2, 12, 8192, 64], DType::BF16, device).tracked();
        let bias = Tensor::zeros([8192, 8192], DType::BF16, device).contiguous().tracked();
        let options = AttentionOptions::new().bias(bias).dropout(0.1, &mut Generator::new(0));
        x.clone().attention(x.clone(), x, options).mean_all().backward().map(drop)
    });
    // The bias and its gradient take 128 MiB each, and each other tensor 24. The scores would take 3,072.
    assert!(peak.unwrap() < Bytes(500 << 20));
}

fn a_cache_gives_the_whole_texts_values_and_gradients(device: &Device) {
    let inputs = [0, 1, 2].map(|seed| random(&[2, 2, 90, 8], seed, device).tracked());
    let [whole, in_parts] = [&[90][..], &[5, 1, 0, 70, 14]].map(|lengths| {
        let mut cache = KvCache::new();
        let next = |&length: &usize| {
            let [q, k, v] = inputs.clone().map(|x| x.narrow(2, cache.len(), length));
            let (k, v) = cache.append(k, v);
            q.attention(k, v, AttentionOptions::new().causal_lower_right())
        };
        let y = Tensor::cat(Vec::from_iter(lengths.iter().map(next)), 2);
        let gradients = y.clone().backward_from(random(&y.shape(), 3, device)).unwrap();
        Vec::from_iter(inputs.iter().map(|input| gradients.of(input).unwrap().clone()).chain([y]))
    });
    for (whole, in_parts) in whole.iter().zip(&in_parts) {
        assert_close(in_parts, &whole.to_vec().unwrap(), tolerance(DType::F32));
    }
}

fn a_cache_grows_in_place(device: &Device) {
    let (mut cache, token) = (KvCache::with_capacity(4096), random(&[1, 4, 1, 64], 0, device));
    let mut step = || {
        let (k, v) = cache.append(token.clone(), token.clone());
        token.clone().attention(k, v, AttentionOptions::new()).check().unwrap();
    };
    step();
    device.reset_peak();
    let before = device.memory_stats().allocated;
    no_grad(|| (0..100).for_each(|_| step()));
    // Each of its two buffers takes 4 MiB.
    assert!(device.memory_stats().peak_allocated < Bytes(before.0 + (1 << 20)));
}
