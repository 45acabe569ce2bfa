//! The heads' losses against the built-in ones.

use ebbtide_autograd::Tensor;
use ebbtide_device::{
    DType::{BF16, F16, F32},
    Device,
};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};
use ebbtide_vision::ops::boxes::{anchor_losses, roi_losses};

const ROWS: usize = 1100;
const DIVISOR: f32 = 7.0;

fn integers(values: impl Iterator<Item = i32>, device: &Device) -> Tensor {
    let values: Vec<_> = values.collect();
    Tensor::from_slice(&values, [values.len()], device)
}

/// The smooth L1 loss of the positives, whose deltas start at `first(row)` among all the outputs.
fn box_loss(outputs: &Tensor, labels: &[i32], targets: &Tensor, first: impl Fn(i32) -> i32) -> Tensor {
    let (device, positives) = (outputs.device(), (0..ROWS as i32).filter(|&row| labels[row as usize] > 0));
    let deltas = integers(positives.clone().flat_map(|row| first(row)..first(row) + 4), device);
    let targets = targets.clone().select_rows(integers(positives, device)).flatten(0);
    outputs.clone().flatten(0).select_rows(deltas).smooth_l1_each(targets, 1.0 / 9.0).sum_all()
}

/// Each is a function of the outputs and the targets. Either loss, or both, may reach backward.
fn check(
    device: &Device,
    width: usize,
    fused: impl Fn(Tensor, &Tensor) -> [Tensor; 2],
    sums: impl Fn(Tensor, &Tensor) -> [Tensor; 2],
) {
    let targets = Tensor::from_slice(&random_values(4 * ROWS, 1), [ROWS, 4], device);
    for (dtype, weights) in [(F32, [2.0, 3.0]), (BF16, [1.0, 0.0]), (F16, [0.0, 1.0])] {
        let outputs = Tensor::from_slice(&random_values(ROWS * width, 0), [ROWS, width], device).cast(dtype).tracked();
        let found = fused(outputs.clone(), &targets);
        let expected = sums(outputs.clone().cast(F32), &targets).map(|sum| sum / DIVISOR);
        for (found, expected) in found.iter().zip(&expected) {
            assert_close(found, &expected.to_vec().unwrap(), 1e-5);
        }
        let [found, expected] = [found, expected].map(|losses| {
            let terms = losses.into_iter().zip(weights).filter(|(_, weight)| *weight > 0.0);
            terms.map(|(loss, weight)| loss * weight).reduce(|a, b| a + b).unwrap().backward().unwrap()
        });
        assert_close(found.of(&outputs).unwrap(), &expected.of(&outputs).unwrap().to_vec().unwrap(), tolerance(dtype));
    }
}

fn anchors_learn_their_own_ratio(device: &Device) {
    let labels: Vec<_> = (0..ROWS).map(|row| [1, 0, -1, 0, 1][row % 5]).collect();
    let index = |row: i32| if labels[row as usize] < 0 { -1 } else { 7 * row + 2 };
    let (all_labels, indices) =
        (integers(labels.iter().copied(), device), integers((0..ROWS as i32).map(index), device));
    let sums = |outputs: Tensor, targets: &Tensor| {
        let sampled = (0..ROWS as i32).filter(|&row| index(row) >= 0);
        let logits = outputs
            .clone()
            .flatten(0)
            .select_rows(integers(sampled.clone().map(|row| 16 * row + index(row) % 3), device));
        let truths = integers(sampled.map(|row| labels[row as usize]), device).cast(F32);
        [
            logits.bce_with_logits_each(truths).sum_all(),
            box_loss(&outputs, &labels, targets, |row| 16 * row + 3 + index(row) % 3 * 4),
        ]
    };
    check(device, 16, |outputs, targets| anchor_losses(outputs, &all_labels, targets, &indices, DIVISOR), sums);
}

fn rois_learn_the_box_of_their_own_class(device: &Device) {
    const CLASSES: usize = 37;
    const WIDTH: usize = 192;
    let labels: Vec<_> = (0..ROWS).map(|row| (row % (CLASSES + 1)) as i32 - 1).collect();
    let all_labels = integers(labels.iter().copied(), device);
    let sums = |outputs: Tensor, targets: &Tensor| {
        let class = outputs.clone().narrow(1, 4 * CLASSES, CLASSES).cross_entropy_each(all_labels.clone()).sum_all();
        [class, box_loss(&outputs, &labels, targets, |row| WIDTH as i32 * row + 4 * labels[row as usize])]
    };
    check(device, WIDTH, |outputs, targets| roi_losses(outputs, &all_labels, targets, CLASSES, DIVISOR), sums);
}

pub fn all() -> Vec<Case> {
    cases![anchors_learn_their_own_ratio, rois_learn_the_box_of_their_own_class]
}
