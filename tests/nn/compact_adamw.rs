//! AdamW on `bf16` weights and 8-bit moments.

use std::{fs, ops::Range};

use ebbtide::{Category, bf16, nn::Weights, op::Call, prelude::*};
use ebbtide_device::kernels::{AdamWStep, CompactAdamWStep, UpdateWeights, WeightStep, random_bits};
use ebbtide_testing::{Case, cases, relative_distance};

use crate::{
    optimizer_bits::awkward_values,
    support::{assert_panics, random, read, snapshot},
};

pub fn cases() -> Vec<Case> {
    cases![
        the_kernel_gives_the_bits_of_its_definition,
        steps_below_the_last_bit_add_up,
        it_follows_the_exact_steps,
        a_small_neighbour_never_steps_too_far,
        it_learns_as_the_exact_one_does,
        it_resumes_bit_for_bit,
        a_file_for_other_state_is_refused,
        its_state_is_two_bytes_an_element,
        a_weight_that_is_nan_stays_so,
    ]
}

fn step_along(optimizer: &mut AdamW, weight: &mut Param, gradient: Tensor) {
    let mut gradients = Gradients::default();
    gradients.insert(weight, gradient.cast(weight.tensor().dtype()));
    optimizer.step(weight, gradients).unwrap();
}

fn mean(values: &[f32]) -> f32 {
    (values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64) as f32
}

/// One step of a block's `[weight, m, v]`, to the values that the arrays should then stand for.
fn reference(kernel: CompactAdamWStep, block: usize, gradient: &[f32], rows: &mut [[f32; 3]], weight_drops: u32) {
    let (k, random) = (kernel.step, random_bits(kernel.seed, block as u64));
    for (j, (row, g)) in rows.iter_mut().zip(gradient).enumerate() {
        let ([w, m, v], g) = (*row, g.clamp(-AdamWStep::MAX_GRADIENT, AdamWStep::MAX_GRADIENT));
        let (m, v) = (m + k.rates[0] * (g - m), v + k.rates[1] * (g * g - v));
        let step = k.lr * (m / k.corrections[0]) / ((v / k.corrections[1]).sqrt() + k.eps);
        let exact = [(w * (1.0 - k.lr * k.weight_decay) - step, weight_drops), (m, 20), (v, 19)];
        for (array, (value, drops)) in exact.into_iter().enumerate() {
            let noise = (random.rotate_left(21 * array as u32) >> 32) + j as u64 * 0x9e37_79b9;
            let noise = (noise % (1 << 32)) >> (32 - drops);
            row[array] = f32::from_bits((value.to_bits() + noise as u32) >> drops << drops);
        }
    }
    let [m_top, v_top] = [1, 2].map(|array| rows.iter().map(|row| row[array].abs().to_bits()).max().unwrap());
    for [_, m, v] in rows {
        *m = if m.abs().to_bits() < m_top.saturating_sub(126 << 20) { 0.0 } else { *m };
        *v = v.max(f32::from_bits(v_top.saturating_sub(255 << 19)));
    }
}

/// Files hold these bytes, and the host may update them in the card's place.
fn the_kernel_gives_the_bits_of_its_definition(device: &Device) {
    let dtypes = [[DType::BF16; 2], [DType::F32, DType::BF16], [DType::F32; 2]];
    for ([gradient_dtype, dtype], count) in dtypes.into_iter().flat_map(|it| [1, 72, 1237, 70_003].map(|n| (it, n))) {
        let mut weight = random([count], 0, device).cast(dtype);
        let mut expected = Vec::from_iter(read(&weight).into_iter().map(|weight| [weight, 0.0, 0.0]));
        let [mut m, mut v] = [(); 2].map(|()| Tensor::zeros([count], DType::U8, device));
        let mut largest = Tensor::zeros([count.div_ceil(64), 2], DType::BF16, device);
        for t in 1..=5 {
            // Some blocks mix all magnitudes, and each of the others has one.
            let (mixed, plain) = (awkward_values(count, t), awkward_values(11 * count, t));
            let pick = |i: usize| if i / 64 % 12 == 11 { mixed[i] } else { plain[11 * i + i / 64 % 12] };
            let gradient = Vec::from_iter((0..count).map(|i| bf16::from_f32(pick(i)).to_f32()));
            let corrections = [0.9_f32, 0.999].map(|beta| 1.0 - beta.powi(t as i32));
            let step = AdamWStep { lr: 3e-3, rates: [0.1, 0.001], corrections, eps: 1e-8, weight_decay: 0.1 };
            let kernel = CompactAdamWStep { step, seed: t };
            for (block, (gradient, rows)) in gradient.chunks(64).zip(expected.chunks_mut(64)).enumerate() {
                reference(kernel, block, gradient, rows, if dtype == DType::BF16 { 16 } else { 0 });
            }

            let gradient = Tensor::from_slice(&gradient, [count], device).cast(gradient_dtype);
            let call = Call::new(device, UpdateWeights(vec![WeightStep::CompactAdamW(kernel)]))
                .inputs([&gradient, &Tensor::zeros([], DType::I32, device)]);
            [weight, m, v, largest] = [weight, m, v, largest].into_iter().fold(call, Call::update).run_array();
            let ([m, v], weight, largest) =
                ([&m, &v].map(|it| it.to_vec::<u8>().unwrap()), read(&weight), read(&largest));
            for (i, expected) in expected.iter().enumerate() {
                let below = |array: usize, bits: u32| f32::from_bits(largest[i / 64 * 2 + array].to_bits() - bits);
                let size = if m[i] % 128 == 127 { 0.0 } else { below(0, u32::from(m[i] % 128) << 20) };
                let actual = [weight[i], if m[i] < 128 { size } else { -size }, below(1, u32::from(v[i]) << 19)];
                assert!(actual == *expected, "{dtype} [{i}] of {count} at step {t}: {actual:?}, {expected:?}");
            }
        }
    }
}

/// Rounded to nearest, these weights would never leave 1.
fn steps_below_the_last_bit_add_up(device: &Device) {
    let ones = || Tensor::ones([8192], DType::BF16, device);
    let (mut weight, mut optimizer) = (Param::new(ones()), AdamW::new(1e-4).weight_decay(0.0).compact());
    (0..500).for_each(|_| step_along(&mut optimizer, &mut weight, ones()));
    let moved = 1.0 - mean(&read(&weight.tensor()));
    assert!((moved / 0.05 - 1.0).abs() < 0.03, "{moved}");
}

/// The gradients shrink tenfold half way. A mean square that was rounded to nearest would not follow them down.
fn it_follows_the_exact_steps(device: &Device) {
    const COUNT: usize = 4096;
    let scales = (random([COUNT], 0, device) * 2.0).exp();
    let [exact, compact] = [AdamW::new(1e-3), AdamW::new(1e-3).compact()].map(|mut optimizer| {
        let mut weight = Param::new(Tensor::zeros([COUNT], DType::F32, device));
        for step in 1..=1500 {
            let gradient = (random([COUNT], step, device) + 0.2) * scales.clone();
            step_along(&mut optimizer, &mut weight, gradient * if step > 500 { 0.1 } else { 1.0 });
        }
        read(&weight.tensor())
    });
    let (distance, bias) = (relative_distance(&compact, &exact), mean(&compact) / mean(&exact) - 1.0);
    assert!(distance < 0.1 && bias.abs() < 0.02, "{distance}, {bias}");
}

fn a_small_neighbour_never_steps_too_far(device: &Device) {
    let gradient = Vec::from_iter((0..64).map(|i| if i == 63 { 0.0 } else { 0.5_f32.powi(i) }));
    let mut weight = Param::new(Tensor::zeros([64], DType::F32, device));
    let mut optimizer = AdamW::new(0.01).weight_decay(0.0).eps(0.0).compact();
    (0..100).for_each(|_| step_along(&mut optimizer, &mut weight, Tensor::from_slice(&gradient, [64], device)));
    let moved = read(&-weight.tensor());
    assert!(moved[..8].iter().all(|it| (0.75..1.25).contains(it)), "{moved:?}");
    assert!(moved.iter().all(|it| (0.0..1.25).contains(it)) && moved[63] == 0.0, "{moved:?}");
}

/// A weight that lies channels-last, a tied one, and vectors that stay `f32`.
#[derive(Module)]
struct Net {
    table: Embedding,
    conv: Conv2d,
    norm: LayerNorm,
    head: Linear,
}

impl Net {
    fn new(dtype: DType, seed: u64, device: &Device) -> Self {
        let init = &mut Init::new(device, seed);
        let table = Embedding::new(50, 16, init);
        let net = Self {
            head: table.tied_output(),
            table,
            conv: Conv2d::new(16, 16, 2, init),
            norm: LayerNorm::new(16, init),
        };
        net.freeze_as(dtype).unwrap();
        net.unfreeze();
        net
    }

    /// Of telling the first of four tokens, which is a random one a quarter of the time.
    fn loss(&self, rows: usize, seed: u64) -> Tensor {
        let (device, generator) = (self.norm.weight.tensor().device().clone(), &mut Generator::new(seed));
        let ids = Vec::from_iter((0..4 * rows).map(|_| (generator.next_u64() % 50) as i32));
        let label =
            |ids: &[i32]| if generator.next_u64() % 4 == 0 { (generator.next_u64() % 50) as i32 } else { ids[0] };
        let labels = Tensor::from_slice(&Vec::from_iter(ids.chunks(4).map(label)), [rows], &device);
        let dtype = if device.has_bf16() { DType::BF16 } else { DType::F32 };
        let x = self.table.forward(Tensor::from_slice(&ids, [rows, 2, 2], &device), dtype);
        let x = self.conv.forward(x.permute([0, 3, 1, 2])).reshape([rows, 16]);
        self.head.forward(self.norm.forward(x)).cross_entropy(labels)
    }

    fn train(&mut self, optimizer: &mut AdamW, steps: Range<u64>, is_during_backward: bool) {
        for step in steps {
            let loss = self.loss(64, step);
            match is_during_backward {
                true => drop(optimizer.step_during_backward(self, loss).unwrap()),
                false => optimizer.step(self, loss.backward().unwrap()).unwrap(),
            }
        }
    }
}

fn it_learns_as_the_exact_one_does(device: &Device) {
    let held_out = |net: &Net| no_grad(|| net.loss(4096, u64::MAX)).item::<f32>().unwrap();
    let optimizers = [(AdamW::new(3e-3), DType::F32), (AdamW::new(3e-3).compact(), DType::BF16)];
    let [exact, compact] = optimizers.map(|(mut optimizer, dtype)| {
        let mut net = Net::new(dtype, 0, device);
        let start = held_out(&net);
        net.train(&mut optimizer, 0..600, false);
        assert!(held_out(&net) < start / 3.0 && net.conv.weight.tensor().dtype() == dtype);
        held_out(&net)
    });
    assert!((compact / exact - 1.0).abs() < 0.01, "{compact} and {exact}");
}

fn it_resumes_bit_for_bit(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    // No op of this loss adds in an order that a GPU could vary.
    let train = |optimizer: &mut AdamW, net: &mut Net, steps: Range<u64>, is_during_backward| {
        for step in steps {
            let term = |(_, weight): (String, Param)| {
                let weight = weight.tensor();
                let target = random(weight.shape(), step, device).cast(weight.dtype());
                (weight * target).sin().cast(DType::F32).sum_all()
            };
            let loss = net.parameters().into_iter().map(term).reduce(|a, b| a + b).unwrap();
            match is_during_backward {
                true => drop(optimizer.step_during_backward(net, loss).unwrap()),
                false => optimizer.step(net, loss.backward().unwrap()).unwrap(),
            }
        }
        optimizer.save(net, &path, &[]).unwrap();
        fs::read(&path).unwrap()
    };
    let new = |seed| (AdamW::new(0.01).compact(), Net::new(DType::BF16, seed, device));
    let (mut optimizer, mut net) = new(0);
    let straight = train(&mut optimizer, &mut net, 0..6, false);
    for (stop, is_during_backward) in [(0, false), (1, true), (4, false)] {
        let ((mut first, mut stopped), (mut second, mut resumed)) = (new(0), new(1));
        resumed.train(&mut second, 0..2, true);
        train(&mut first, &mut stopped, 0..stop, is_during_backward);
        second.load(&resumed, &Weights::open(&path).unwrap()).unwrap();
        assert!(train(&mut second, &mut resumed, stop..6, is_during_backward) == straight, "from step {stop}");
    }
}

fn a_file_for_other_state_is_refused(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let values = |seed| random([4, 4, 4, 4], seed, device);
    let refused = |mut saver: AdamW, mut loader: AdamW, target: Tensor, cause: &str| {
        let (mut saved, target) = (Param::new(values(0)), Param::new(target));
        step_along(&mut saver, &mut saved, values(1));
        saver.save(&saved, &path, &[]).unwrap();
        let message = loader.load(&target, &Weights::open(&path).unwrap()).unwrap_err().to_string();
        assert!(message.contains(cause) && snapshot(&target) == [read(&values(2))], "{message}");
    };
    let (exact, compact) = (|| AdamW::new(0.1), || AdamW::new(0.1).compact());
    refused(exact(), compact(), values(2), "the state of AdamW, not of compact AdamW");
    refused(compact(), exact(), values(2), "the state of compact AdamW, not of AdamW");
    refused(compact(), compact(), values(2).channels_last(), "the axes [0,1,2,3] in memory, not [0,2,3,1]");

    for (mut optimizer, dtype) in [(exact(), DType::BF16), (compact(), DType::F16)] {
        let mut weight = Param::new(values(0).cast(dtype));
        assert_panics("Only `AdamW::compact` takes bf16", || step_along(&mut optimizer, &mut weight, values(1)));
    }
}

fn its_state_is_two_bytes_an_element(device: &Device) {
    const COUNT: usize = 1 << 16;
    let ones = || Tensor::ones([COUNT], DType::BF16, device);
    let (mut weight, mut optimizer) = (Param::new(ones()), AdamW::new(0.1).compact());
    step_along(&mut optimizer, &mut weight, ones());
    let (report, before) = (device.memory_report(), device.memory_stats().allocations);
    let bytes = [Category::Weights, Category::OptimizerState].map(|category| report.categories[&category].0);
    // The smallest block holds the verdict on the gradients.
    assert_eq!(bytes, [2 * COUNT, 2 * COUNT + COUNT / 16 + 256]);
    step_along(&mut optimizer, &mut weight, ones());
    assert_eq!(device.memory_stats().allocations - before, 1, "only the gradient");
}

fn a_weight_that_is_nan_stays_so(device: &Device) {
    let mut weight = Param::new(Tensor::from_slice(&[bf16::from_bits(0x7fff); 67], [67], device));
    step_along(&mut AdamW::new(0.1).compact(), &mut weight, Tensor::ones([67], DType::BF16, device));
    assert!(read(&weight.tensor()).iter().all(|value| value.is_nan()));
}
