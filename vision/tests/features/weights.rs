use ebbtide_autograd::{Gradients, Tensor};
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::weights::{EPS, Weight, Weights};

use crate::support::{FLOATS, assert_close, random, rng, values};

fn many_weights_are_cast_and_their_gradients_add_up(device: &Device) {
    let mut rng = rng(0);
    let mut draw = |shape: &[usize]| random(shape, DType::F32, &mut rng, device);
    let mut masters = vec![
        draw(&[5, 16, 3, 3]).channels_last(),
        draw(&[5, 3, 7, 7]),
        draw(&[3, 24]),
        draw(&[24, 12]).transpose(0, 1),
    ];
    masters.extend([draw(&[4, 16, 2, 3]), draw(&[7, 3, 3, 3]).channels_last()]);
    // More than one launch holds.
    masters.extend((1..40).map(|filters| draw(&[filters])));
    let masters: Vec<_> = masters.into_iter().map(Tensor::tracked).collect();
    let norm @ [gain, bias, mean, variance] = &[draw(&[5]), draw(&[5]), draw(&[5]), draw(&[5]).abs() + 0.5];

    let list = || {
        let normed = masters[..2].iter().map(|master| Weight::normed(master.clone(), norm.clone()));
        normed.chain([Weight::stacked(masters[2..4].into(), 16)]).chain(masters[4..].iter().cloned().map(Weight::from))
    };
    let scale = gain.clone() / (variance.clone() + EPS).sqrt();
    let in_steps = || {
        let fold = |master: &Tensor| {
            [master.clone() * scale.clone().reshape([5, 1, 1, 1]), bias.clone() - mean.clone() * scale.clone()]
        };
        let stacked = Tensor::cat(masters[2..4].to_vec(), 0).pad([(0, 1), (0, 0)], 0.0);
        masters[..2].iter().flat_map(fold).chain([stacked]).chain(masters[4..].iter().cloned()).collect::<Vec<_>>()
    };
    let upstream: Vec<_> = in_steps().iter().map(|weight| draw(&weight.shape())).collect();
    let loss = |weights: Vec<Tensor>| {
        let terms =
            weights.into_iter().zip(&upstream).map(|(weight, by)| (weight.cast(DType::F32) * by.clone()).sum_all());
        terms.reduce(|a, b| a + b).unwrap()
    };
    let expected = (loss(in_steps()) * 2.0).backward().unwrap();

    for dtype in FLOATS {
        let weights = Weights::new(list(), dtype);
        let casts = weights.cast();
        let made = weights.attach(casts.clone());
        assert_eq!(made.len(), upstream.len());
        for (found, wanted) in made.iter().zip(in_steps()) {
            assert_eq!(
                (found.shape(), found.dtype(), found.is_tracked()),
                (wanted.shape(), dtype, wanted.is_tracked())
            );
            assert_close(found, &values(&wanted));
        }
        let found: Gradients = (loss(made) + loss(weights.attach(casts))).backward().unwrap();
        for master in &masters {
            assert_close(found.of(master).unwrap(), &values(expected.of(master).unwrap()));
        }
    }
}

fn a_weight_that_is_ready_is_not_copied(device: &Device) {
    let ready = [
        random([8, 8, 3, 3], DType::F16, &mut rng(0), device).channels_last(),
        random([8], DType::F16, &mut rng(1), device),
    ];
    let before = device.memory_stats().allocated;
    let made = Weights::new(ready.clone(), DType::F16).prepare();
    assert_eq!(device.memory_stats().allocated, before);
    assert_eq!(Vec::from_iter(made.iter().map(values)), ready.each_ref().map(values));
}

pub fn cases() -> Vec<Case> {
    cases![many_weights_are_cast_and_their_gradients_add_up, a_weight_that_is_ready_is_not_copied]
}
