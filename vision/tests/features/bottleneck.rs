use ebbtide_autograd::{ConvOptions, Tensor, checkpoint, no_grad};
use ebbtide_device::{DType, Device, DeviceKind, Need};
use ebbtide_nn::{Init, Module};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::{Depth, ResNet, ops::features::bottleneck_stage};
use rand_chacha::ChaCha8Rng;

use crate::support::{assert_panics, random, rng, values};

fn weights(blocks: usize, dtype: DType, rng: &mut ChaCha8Rng, device: &Device) -> Vec<Tensor> {
    let later = [[64, 256, 1], [64, 64, 3], [256, 64, 1]].repeat(blocks - 1);
    let layer = |[filters, channels, side]: [usize; 3]| {
        let scale = 2.0 / ((channels * side * side) as f32).sqrt();
        [random([filters, channels, side, side], dtype, rng, device) * scale, random([filters], dtype, rng, device)]
    };
    [[64, 64, 1], [64, 64, 3], [256, 64, 1], [256, 64, 1]].into_iter().chain(later).flat_map(layer).collect()
}

/// In `f32`, rounding where the kernels do.
fn in_steps(x: Tensor, weights: &[Tensor]) -> Tensor {
    let (dtype, mut layers) = (x.dtype(), weights.as_chunks().0.iter().cloned());
    let mut convolve = |x: Tensor| {
        let [filters, bias] = layers.next().unwrap();
        let options = ConvOptions::new().padding(filters.shape()[2] / 2);
        x.cast(DType::F32).conv2d(filters, Some(bias), options)
    };
    let activate = |x: Tensor| x.relu().cast(dtype);
    (0..weights.len() / 6).fold(x, |x, block| {
        let hidden = (0..2).fold(x.clone(), |x, _| activate(convolve(x)));
        let skip = if block == 0 { convolve(x) } else { x.cast(DType::F32) };
        activate(convolve(hidden) + skip)
    })
}

/// Over each pixel's channels, so that one wrong pixel at an edge shows.
fn worst_error(found: Tensor, expected: Tensor) -> f32 {
    let [found, expected] = [found, expected].map(|map| map.cast(DType::F32));
    let squares = |map: Tensor| (map.clone() * map).sum([1]);
    let errors = values(&(squares(found - expected.clone()) / squares(expected)));
    errors.into_iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap().sqrt()
}

fn runs_on(device: &Device) -> bool {
    device.kind() == DeviceKind::Cpu || device.has_wgmma()
}

fn a_stage_is_its_convolutions(device: &Device) {
    let mut rng = rng(0);
    // On a card, the last has several turns for each warpgroup.
    let large = if device.kind() == DeviceKind::Cpu { [1, 3, 23] } else { [3, 150, 171] };
    for (dtype, rounding) in
        [(DType::BF16, 1.0 / 256.0), (DType::F16, 1.0 / 2048.0)].into_iter().filter(|_| runs_on(device))
    {
        for (blocks, [images, height, width]) in [(2, [1, 1, 1]), (3, [3, 5, 1]), (4, [2, 7, 10]), (3, large)] {
            let x = random([images, 64, height, width], dtype, &mut rng, device);
            let weights = weights(blocks, dtype, &mut rng, device);
            let error = worst_error(bottleneck_stage(x.clone(), &weights), in_steps(x, &weights));
            assert!(error < 2.0 * rounding, "{error} for {dtype} and {:?}", [images, height, width]);
        }
    }
}

fn a_nan_reaches_its_neighbours_and_no_other_image(device: &Device) {
    if !runs_on(device) {
        return;
    }
    let mut pixels = vec![0.5; 2 * 64 * 25];
    pixels[24] = f32::NAN;
    let x = Tensor::from_slice(&pixels, [2, 64, 5, 5], device).cast(DType::BF16);
    let output = bottleneck_stage(x, &weights(2, DType::BF16, &mut rng(0), device));
    let nans = values(&output.narrow(1, 0, 1)).into_iter().enumerate().filter(|(_, value)| value.is_nan());
    assert_eq!(Vec::from_iter(nans.map(|(at, _)| at)), [12, 13, 14, 17, 18, 19, 22, 23, 24]);
}

fn a_replay_gives_the_same_bits(device: &Device) {
    if !runs_on(device) {
        return;
    }
    let x = random([2, 64, 6, 5], DType::BF16, &mut rng(0), device);
    let (weights, gain) =
        (weights(3, DType::BF16, &mut rng(1), device), Tensor::ones([2, 256, 6, 5], DType::BF16, device).tracked());
    let loss = || (bottleneck_stage(x.clone(), &weights) * gain.clone()).sum_all();
    let evicted = || {
        let loss = loss();
        assert!(device.reclaim(usize::MAX, Need::All) >= 2 * gain.count());
        loss
    };
    let expected = values(&bottleneck_stage(x.clone(), &weights));
    for loss in [evicted(), checkpoint(loss)] {
        assert_eq!(values(loss.backward().unwrap().of(&gain).unwrap()), expected);
    }
}

fn a_resnet_gives_one_first_stage_whether_it_trains_or_not(device: &Device) {
    let (resnet, mut rng) = (ResNet::with_frozen_norms(Depth::ResNet50, &mut Init::new(device, 0)), rng(0));
    for (_, shift) in resnet.parameters().iter().filter(|(name, _)| name.ends_with(".bias")) {
        shift.set(random(shift.tensor().shape(), DType::F32, &mut rng, device)).unwrap();
    }
    let images = random([2, 3, 36, 44], DType::F16, &mut rng, device);
    let first = || resnet.features(images.clone())[0].clone().detach();
    let (frozen, profile) = device.profile(|| Ok(no_grad(first))).unwrap();
    assert_eq!(profile.by_op.iter().any(|row| row.name == "a frozen bottleneck"), device.has_wgmma());
    assert!(worst_error(frozen, first()) < 4.0 / 2048.0);
}

fn weights_of_another_stage_are_refused(device: &Device) {
    let x = random([1, 64, 2, 2], DType::F16, &mut rng(0), device);
    let [one, two] = [1, 2].map(|blocks| weights(blocks, DType::F16, &mut rng(0), device));
    for weights in [&one[..], &two[2..], &two[..13]] {
        assert_panics("no bottleneck stage", || bottleneck_stage(x.clone(), weights));
    }
}

pub fn cases() -> Vec<Case> {
    cases![
        a_stage_is_its_convolutions,
        a_nan_reaches_its_neighbours_and_no_other_image,
        a_replay_gives_the_same_bits,
        a_resnet_gives_one_first_stage_whether_it_trains_or_not,
        weights_of_another_stage_are_refused,
    ]
}
