use ebbtide_autograd::ConvOptions;
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::features::{can_space_to_depth, space_to_depth};

use crate::support::{assert_close, random, rng, values};

fn blocks_give_the_strided_convolution(device: &Device) {
    let mut rng = rng(0);
    for dtype in [DType::BF16, DType::F16] {
        for shape in [[1, 3, 2, 2], [3, 3, 6, 10], [2, 3, 64, 38]] {
            let (images, weight) =
                (random(shape, dtype, &mut rng, device), random([8, 3, 7, 7], DType::F32, &mut rng, device));
            let options = ConvOptions::new().stride(2).padding(3);
            let expected = images.clone().cast(DType::F32).conv2d(weight.clone(), None, options);
            let [blocks, taps] = space_to_depth(images, weight);
            let found = blocks.conv2d(taps, None, ConvOptions::new());
            assert_eq!(found.shape(), expected.shape());
            assert_close(&found, &values(&expected));
        }
    }
}

fn a_view_of_later_images_gives_their_blocks(device: &Device) {
    let mut rng = rng(1);
    let images = random([3, 3, 2, 6], DType::BF16, &mut rng, device).channels_last();
    let weight = random([8, 3, 7, 7], DType::F32, &mut rng, device);
    let [all, _] = space_to_depth(images.clone(), weight.clone());
    let [later, _] = space_to_depth(images.narrow(0, 1, 2), weight);
    assert_eq!(values(&later), values(&all.narrow(0, 1, 2)));
}

fn only_even_16_bit_images_off_the_tape_have_blocks(device: &Device) {
    let images = |shape: [usize; 4], dtype| random(shape, dtype, &mut rng(0), device);
    assert!(can_space_to_depth(&images([1, 3, 4, 4], DType::BF16)));
    let others = [[1, 3, 5, 4], [1, 3, 4, 5], [1, 4, 4, 4], [0, 3, 4, 4]].map(|shape| images(shape, DType::BF16));
    assert!(!others.iter().any(can_space_to_depth));
    assert!(
        ![images([1, 3, 4, 4], DType::F32), images([1, 3, 4, 4], DType::BF16).tracked()].iter().any(can_space_to_depth)
    );
}

pub fn cases() -> Vec<Case> {
    cases![
        blocks_give_the_strided_convolution,
        a_view_of_later_images_gives_their_blocks,
        only_even_16_bit_images_off_the_tape_have_blocks
    ]
}
