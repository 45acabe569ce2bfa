//! What the host alone decides: shapes, memory and refusals.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide_autograd::Tensor;
use ebbtide_device::{
    DType::{BF16, F32, I32},
    Device,
};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::boxes::{self, Draw, MAX_KEPT, Objects};

use crate::scene::{self, ANCHOR_SIZES, grids};

/// Runs every op on blank inputs, and returns the most bytes that they took beyond those inputs.
fn run_all(device: &Device, images: usize, slots: usize) -> usize {
    let (padded, zeros) = ([800, 800], |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device));
    let heads =
        grids(padded).map(|[height, width]| Tensor::zeros_channels_last([images, 16, height, width], BF16, device));
    let (image_sizes, counts) = (zeros(&[images, 2], F32), zeros(&[images], I32));
    let objects = Objects { boxes: zeros(&[images, slots, 4], F32), labels: zeros(&[images, slots], I32), counts };
    let (probabilities, deltas) = (zeros(&[images, 2000, 3], F32), zeros(&[images, 2000, 12], BF16));
    let anchors = boxes::anchors(&grids(padded), &ANCHOR_SIZES, padded, device);
    assert_eq!(anchors.shape(), [159_882, 4]);

    device.reset_peak();
    let before = device.memory_stats().allocated;
    let proposals = boxes::propose(&heads, &anchors, &image_sizes, 2000, 0.7);
    assert_eq!(
        boxes::sample_anchors(&anchors, &objects, 256, 128, Draw::new(0), None).targets.shape(),
        [images, 256, 4]
    );
    assert_eq!(boxes::sample_rois(&proposals, &objects, 512, 128, Draw::new(0), false).boxes.shape(), [images, 512, 4]);
    let detections = boxes::detect(&proposals, &probabilities, &deltas, &image_sizes, 0.05, 0.5, 100);
    assert_eq!(detections.boxes.shape(), [images, 100, 4]);
    device.sync().unwrap();
    device.memory_stats().peak_allocated.0 - before.0
}

fn a_crowded_batch_runs_dry_without_a_matrix_of_ious(_: &Device) {
    // One match for each anchor of each image is 22 MiB.
    assert!(run_all(&Device::dry(), 36, 1000) < 26 << 20);
}

fn an_empty_batch_takes_no_memory(device: &Device) {
    assert_eq!(run_all(device, 0, 1), 0);
}

fn mistakes_name_the_op_and_the_shapes(device: &Device) {
    fn refusal<T>(op: impl FnOnce() -> T) -> String {
        *catch_unwind(AssertUnwindSafe(op)).err().expect("a panic").downcast().unwrap()
    }
    let (anchors, sizes) = (Tensor::zeros([6, 4], F32, device), Tensor::zeros([1, 2], F32, device));
    let (head, objects) = (Tensor::zeros([1, 16, 2, 2], F32, device), scene::objects(&[Vec::new()], device));
    assert_eq!(
        refusal(|| boxes::propose(&[head], &anchors, &sizes, 5, 0.7)),
        "propose: the anchors must be f32 [12, 4], not f32 [6, 4]"
    );
    assert_eq!(
        refusal(|| boxes::sample_anchors(&anchors, &objects, 2, 1, Draw::new(0), Some(&sizes))),
        "sample_anchors: the given anchors must be i32 [1, 2], not f32 [1, 2]"
    );
    assert_eq!(
        refusal(|| boxes::sample_anchors(&anchors, &objects, MAX_KEPT + 1, 1, Draw::new(0), None)),
        "sample_anchors: samples must be at most 4096, not 4097"
    );
}

pub fn all() -> Vec<Case> {
    cases![
        a_crowded_batch_runs_dry_without_a_matrix_of_ious,
        an_empty_batch_takes_no_memory,
        mistakes_name_the_op_and_the_shapes
    ]
}
