use ebbtide_autograd::{ConvOptions, PoolOptions, Tensor};
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::features::{stem, suits_stem};

use crate::support::{assert_close, random, rng, values};

fn in_steps([images, weight, bias]: [Tensor; 3]) -> Vec<f32> {
    let convolved = images.cast(DType::F32).conv2d(weight, Some(bias), ConvOptions::new().stride(2).padding(3));
    values(&convolved.relu().max_pool2d(PoolOptions::new(3).stride(2).padding(1)))
}

fn the_stem_is_a_convolution_a_relu_and_a_pooling(device: &Device) {
    let mut rng = rng(0);
    for dtype in [DType::BF16, DType::F16].into_iter().filter(|_| device.has_bf16()) {
        for shape in [[1, 3, 1, 2], [3, 3, 7, 10], [2, 3, 102, 62], [1, 3, 32, 56]] {
            let [images, weight] = [shape, [64, 3, 7, 7]].map(|shape| random(shape, dtype, &mut rng, device));
            let bias = random([64], dtype, &mut rng, device);
            let found = stem(images.clone(), weight.clone(), bias.clone());
            assert_eq!(found.dims(), [shape[0], 64, shape[2].div_ceil(4), shape[3].div_ceil(4)]);
            assert_close(&found, &in_steps([images, weight, bias]));
        }
    }
}

fn only_16_bit_images_of_an_even_width_and_off_the_tape_suit_it(device: &Device) {
    let images = |shape: [usize; 4], dtype| random(shape, dtype, &mut rng(0), device);
    assert_eq!(suits_stem(&images([1, 3, 4, 4], DType::F16)), device.has_bf16());
    let others = [[1, 3, 4, 5], [1, 4, 4, 4], [0, 3, 4, 4]].map(|shape| images(shape, DType::F16));
    assert!(!others.iter().any(suits_stem));
    assert!(![images([1, 3, 4, 4], DType::F32), images([1, 3, 4, 4], DType::F16).tracked()].iter().any(suits_stem));
}

pub fn cases() -> Vec<Case> {
    cases![the_stem_is_a_convolution_a_relu_and_a_pooling, only_16_bit_images_of_an_even_width_and_off_the_tape_suit_it]
}
