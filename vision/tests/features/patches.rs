use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases, check_gradients};
use ebbtide_vision::ops::features::anchor_patches;
use rand::RngExt;

use crate::{
    reference,
    support::{assert_panics, check_linear, random, rng},
};

const SIZES: [[usize; 2]; 5] = [[11, 14], [6, 7], [3, 4], [2, 1], [1, 1]];
const ANCHORS: i32 = 3 * (11 * 14 + 6 * 7 + 3 * 4 + 2 + 1);

#[track_caller]
fn check(device: &Device, [images, channels]: [usize; 2], frozen: &[usize], indices: &[i32]) {
    let (shapes, samples) = (SIZES.map(|[height, width]| [images, channels, height, width]), indices.len() / images);
    for side in [3, 5] {
        check_linear(device, &shapes, frozen, &reference::anchor_patches(&shapes, indices, side), |levels| {
            let patches = anchor_patches(levels, &Tensor::from_slice(indices, [images, samples], device), side);
            assert_eq!(patches.shape(), [indices.len(), side * side * channels]);
            patches
        });
    }
}

fn sample(count: usize) -> Vec<i32> {
    let mut rng = rng(0);
    (0..count).map(|_| rng.random_range(-60..ANCHORS).max(-1)).collect()
}

fn match_the_reference(device: &Device) {
    for channels in [1, 8, 37, 256, 264] {
        check(device, [3, channels], &[], &sample(3 * 45));
    }
}

fn add_up_where_they_overlap(device: &Device) {
    let every_anchor: Vec<_> = (0..ANCHORS).rev().chain([5, 5, 5]).collect();
    check(device, [1, 8], &[], &every_anchor);
}

fn have_the_gradient_of_central_differences(device: &Device) {
    let levels = SIZES.map(|[height, width]| random([2, 8, height, width], DType::F32, &mut rng(0), device));
    let indices = Tensor::from_slice(&sample(200), [2, 100], device);
    check_gradients(&levels[..3], |levels| anchor_patches(levels, &indices, 3));
}

fn skip_frozen_levels(device: &Device) {
    check(device, [2, 8], &[0, 3], &sample(2 * 100));
}

fn are_zero_without_an_anchor(device: &Device) {
    check(device, [2, 8], &[], &[-1, -2, ANCHORS, i32::MAX, i32::MIN, 0]);
    check(device, [2, 8], &[], &[]);
}

fn name_mistakes(device: &Device) {
    let (levels, indices) =
        ([Tensor::zeros([2, 8, 4, 4], DType::F32, device)], Tensor::zeros([3, 5], DType::I32, device));
    assert_panics("i32[3, 5]", || anchor_patches(&levels, &indices, 3));
    assert_panics("a side of 3 or 5", || anchor_patches(&levels, &indices, 4));
    assert_panics("anchor_patches takes 1 to 8 float maps", || anchor_patches(&[], &indices, 3));
}

pub fn cases() -> Vec<Case> {
    cases![
        match_the_reference,
        add_up_where_they_overlap,
        have_the_gradient_of_central_differences,
        skip_frozen_levels,
        are_zero_without_an_anchor,
        name_mistakes
    ]
}
