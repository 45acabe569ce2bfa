use ebbtide_autograd::{Tensor, checkpoint};
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases, check_gradients};
use ebbtide_vision::ops::features::roi_align;

use crate::{
    reference::{self, Shapes},
    support::{
        FLOATS, assert_close, assert_panics, boxes, check_linear, diverged_boxes, indices, random, random_box, rng,
        values,
    },
};

const SCALES: [f32; 4] = [0.25, 0.125, 0.0625, 0.03125];

fn pyramid(images: usize, channels: usize, [height, width]: [usize; 2]) -> [[usize; 4]; 4] {
    [4, 8, 16, 32].map(|stride| [images, channels, height.div_ceil(stride), width.div_ceil(stride)])
}

/// `counts[i]` random boxes in image `i`, then `pads` pads.
fn rois(image_size: [usize; 2], counts: &[usize], pads: usize) -> (Vec<[f32; 4]>, Vec<i32>) {
    let mut images: Vec<_> = (0..).zip(counts).flat_map(|(image, &count)| vec![image; count]).collect();
    images.resize(images.len() + pads, -1);
    let mut rng = rng(0);
    (images.iter().map(|_| random_box(image_size, &mut rng)).collect(), images)
}

#[track_caller]
fn check(device: &Device, shapes: &Shapes, frozen: &[usize], (edges, images): (Vec<[f32; 4]>, Vec<i32>), size: usize) {
    let scales = &SCALES[..shapes.len()];
    check_linear(device, shapes, frozen, &reference::roi_align(shapes, scales, &edges, &images, size), |levels| {
        roi_align(levels, scales, &boxes(&edges, device), &indices(&images, device), size)
    });
}

fn matches_the_reference_on_every_level(device: &Device) {
    for (channels, size) in [(8, 7), (3, 14), (1, 32), (16, 1)] {
        check(device, &pyramid(2, channels, [530, 610]), &[], rois([530, 610], &[23, 40], 3), size);
    }
}

fn covers_any_count_of_channels(device: &Device) {
    for channels in [37, 256, 264] {
        check(device, &pyramid(2, channels, [70, 90]), &[], rois([70, 90], &[3, 4], 1), 7);
    }
}

fn finds_the_rois_of_each_image(device: &Device) {
    let mut counts = vec![0, 0, 32, 1, 0, 1100, 64, 33];
    counts.extend((0..22).map(|image| image % 3));
    for pads in [0, 45] {
        check(device, &pyramid(counts.len() + 2, 8, [40, 70])[..1], &[], rois([40, 70], &counts, pads), 2);
    }
    check(device, &pyramid(30, 8, [40, 70])[..1], &[], (vec![[3.0, 4.0, 50.0, 30.0]; 2], vec![1, 29]), 2);
}

fn handles_edges_and_thresholds(device: &Device) {
    let mut edges = vec![[0.0; 4], [9.0, 9.0, 9.2, 9.1], [50.0, 50.0, 40.0, 45.0], [0.0, 0.0, 480.0, 480.0]];
    edges.extend([
        [-5.0, -5.0, 3.0, 3.0],
        [477.0, 477.0, 481.0, 481.0],
        [500.0, 0.0, 560.0, 9.0],
        [-9.0, 0.0, -6.0, 9.0],
    ]);
    edges
        .extend([111.99, 112.0, 223.99, 224.0, 447.99, 448.0, 2000.0].map(|side| [8.0, 16.0, 8.0 + side, 16.0 + side]));
    let mut images = vec![0; edges.len()];
    edges.push([1.0, 1.0, 30.0, 30.0]);
    images.push(1);
    check(device, &pyramid(1, 8, [480, 480]), &[], (edges, images), 2);
    check(device, &pyramid(1, 8, [3, 3]), &[], rois([3, 3], &[5], 0), 7);
}

fn has_the_gradient_of_central_differences(device: &Device) {
    let levels = pyramid(2, 8, [250, 260]).map(|shape| random(shape, DType::F32, &mut rng(0), device));
    let (edges, images) = rois([250, 260], &[8, 8], 1);
    let (edges, images) = (boxes(&edges, device), indices(&images, device));
    check_gradients(&levels[..2], |levels| roi_align(levels, &SCALES[..2], &edges, &images, 7));
}

fn skips_frozen_levels(device: &Device) {
    check(device, &pyramid(1, 8, [500, 520]), &[0, 2], rois([500, 520], &[40], 0), 3);
}

fn takes_no_rois(device: &Device) {
    for pads in [0, 5] {
        check(device, &pyramid(2, 8, [40, 40]), &[], rois([40, 40], &[], pads), 7);
    }
}

fn survives_diverged_boxes(device: &Device) {
    let edges = diverged_boxes();
    for dtype in FLOATS {
        let levels = pyramid(1, 8, [40, 40]).map(|shape| random(shape, dtype, &mut rng(0), device).tracked());
        let pooled = roi_align(&levels, &SCALES, &boxes(&edges, device), &indices(&vec![0; edges.len()], device), 2);
        assert!(values(&pooled).iter().all(|value| value.abs() <= 1.0));
        let gradients = pooled.sum_all().backward().unwrap();
        assert!(levels.iter().flat_map(|level| values(gradients.of(level).unwrap())).all(f32::is_finite));
    }
}

fn sums_checkpointed_chunks(device: &Device) {
    let (shapes, (edges, images)) = (pyramid(3, 8, [260, 300]), rois([260, 300], &[9, 7, 12], 2));
    let levels = shapes.map(|shape| random(shape, DType::F32, &mut rng(0), device).tracked());
    let chunk_loss = |start| {
        checkpoint(|| {
            let (edges, images) =
                (boxes(&edges, device).narrow(0, start, 10), indices(&images, device).narrow(0, start, 10));
            let pooled = roi_align(&levels, &SCALES, &edges, &images, 3);
            (pooled.clone() * pooled).sum_all() * 0.5
        })
    };
    let gradients = (chunk_loss(0) + chunk_loss(10) + chunk_loss(20)).backward().unwrap();
    let expected = reference::roi_align(&shapes, &SCALES, &edges, &images, 3);
    let pooled = expected.apply(&levels.each_ref().map(values));
    for (level, map) in levels.iter().enumerate() {
        assert_close(gradients.of(map).unwrap(), &expected.gradient(&shapes, level, &pooled));
    }
}

fn keeps_no_map_and_makes_one_gradient(_: &Device) {
    let (device, count) = (&Device::dry(), 64);
    let levels =
        pyramid(36, 256, [800, 800]).map(|shape| Tensor::zeros_channels_last(shape, DType::BF16, device).tracked());
    let pyramid_bytes = device.memory_stats().allocated.0;
    let (edges, images) = (Tensor::zeros([count, 4], DType::F32, device), Tensor::zeros([count], DType::I32, device));
    let loss = (0..4).map(|_| roi_align(&levels, &SCALES, &edges, &images, 7).sum_all()).reduce(|a, b| a + b).unwrap();
    drop(levels);
    assert!(device.memory_stats().allocated.0 < 4096);
    device.reset_peak();
    assert_eq!(loss.backward().unwrap().len(), 4);
    let chunk_bytes = count * 256 * 7 * 7 * 2;
    assert!((pyramid_bytes..pyramid_bytes + chunk_bytes + 4096).contains(&device.memory_stats().peak_allocated.0));
}

fn names_mistakes(device: &Device) {
    let map = |shape: [usize; 4]| Tensor::zeros(shape, DType::F32, device);
    let (levels, edges, images) = ([map([1, 8, 4, 4])], boxes(&[[0.0; 4]], device), indices(&[0], device));
    let unlike = [map([1, 8, 4, 4]), map([1, 9, 2, 2])];
    assert_panics("[1, 9, 2, 2]", || roi_align(&unlike, &SCALES[..2], &edges, &images, 7));
    assert_panics("[1, 8, 0, 4]", || roi_align(&[map([1, 8, 0, 4])], &[0.25], &edges, &images, 7));
    assert_panics("a positive scale for each", || roi_align(&levels, &SCALES, &edges, &images, 7));
    assert_panics("i32[2]", || roi_align(&levels, &[0.25], &edges, &indices(&[0, 0], device), 7));
    assert_panics("from 1 to 32, got 33", || roi_align(&levels, &[0.25], &edges, &images, 33));
}

pub fn cases() -> Vec<Case> {
    cases![
        matches_the_reference_on_every_level,
        covers_any_count_of_channels,
        finds_the_rois_of_each_image,
        handles_edges_and_thresholds,
        has_the_gradient_of_central_differences,
        skips_frozen_levels,
        takes_no_rois,
        survives_diverged_boxes,
        sums_checkpointed_chunks,
        keeps_no_map_and_makes_one_gradient,
        names_mistakes
    ]
}
