//! The worst case of `examples/serve.rs`: all six threads are at their peaks at the same moment.

use ebbtide::{
    prelude::*,
    vision::{Backbone, Depth, Image, MaskRcnn, MaskRcnnOptions},
};

use crate::standard_step::{GIB, MIB};

/// The CUDA context and the code that the libraries load.
const OUTSIDE_ALLOCATOR: usize = 450 * MIB;
const MARGIN: usize = 128 * MIB;

#[test]
fn six_models_that_peak_together_fit_2_gib() {
    let device = Device::dry();
    let mut init = Init::new(&device, 0);
    let server = |backbone| {
        let model = MaskRcnn::new(MaskRcnnOptions::new(90).backbone(backbone).dtype(DType::BF16), &mut init);
        model.freeze_as(DType::BF16).unwrap();
        (model, [Image::new("image", Tensor::zeros([3, 800, 800], DType::F32, &device))])
    };
    let servers: Vec<_> = [Backbone::MobileNetV3, Depth::ResNet50.into()].repeat(3).into_iter().map(server).collect();
    let at_rest = device.memory_stats().allocated.0;

    let peak = |(model, images): &(MaskRcnn, [Image; 1])| {
        device.reset_peak();
        model.detect(images).unwrap();
        assert_eq!(device.memory_stats().allocated.0, at_rest);
        device.memory_stats().peak_allocated.0 - at_rest
    };
    let peaks: Vec<_> = servers.iter().map(peak).collect();
    let _all_at_once: Vec<_> = peaks.iter().map(|&bytes| Tensor::zeros([bytes], DType::U8, &device)).collect();
    // With 4% to spare for gaps.
    let whole = device.memory_stats().peak_reserved.0 * 104 / 100 + OUTSIDE_ALLOCATOR;
    println!("{} at rest, peaks of {:?}, {} in all", Bytes(at_rest), [peaks[0], peaks[1]].map(Bytes), Bytes(whole));
    assert!(whole + MARGIN <= 2 * GIB, "{}", Bytes(whole));
}

/// In `f32`, for one image of this size and so many detections.
fn peak_of_detecting(size: usize, most: usize) -> usize {
    let device = Device::dry();
    let model = MaskRcnn::new(MaskRcnnOptions::new(1).size(size).most_detections(most), &mut Init::new(&device, 0));
    device.reset_peak();
    model.detect(&[Image::new("image", Tensor::zeros([3, size, size], DType::U8, &device))]).unwrap();
    device.memory_stats().peak_allocated.0
}

#[test]
fn the_dry_device_assumes_the_most_detections() {
    // Each further detection has at least its 28 × 28 × 256 features.
    assert!(peak_of_detecting(64, 512) - peak_of_detecting(64, 256) >= 256 * 28 * 28 * 256 * 4);
}

#[test]
fn the_pyramid_goes_before_the_mask_head_runs() {
    // At 800 px, it has 52 MiB.
    assert!(peak_of_detecting(800, 512) - peak_of_detecting(64, 512) < 4 * MIB);
}
