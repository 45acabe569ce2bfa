//! Anchors, proposals and detections.

use ebbtide_autograd::Tensor;
use ebbtide_device::{DType, Device, bf16};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::boxes::{self, MAX_KEPT};

use crate::{
    reference::{self, ANCHOR_WEIGHTS, Quad, ROI_WEIGHTS, Scored},
    scene::{self, ANCHOR_SIZES, Dice, assert_near, floats, grids, integers, padded},
};

/// In pixels. It covers the last bits of `exp`, which differ between devices.
const TOLERANCE: f32 = 2e-4;
const NOT_FINITE: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// Draws a score and four deltas.
type Predict = fn(&mut Dice) -> [f32; 5];

fn any(dice: &mut Dice) -> [f32; 5] {
    // Now and then a side grows past the cap, or a box leaves the image.
    let reach = if dice.between(0.0, 1.0) < 0.1 { 6.0 } else { 0.5 };
    [4.0, reach, reach, reach, reach].map(|reach| dice.between(-reach, reach))
}

/// Boxes that keep their size decode to the same bits everywhere, so no IoU among millions can cross the threshold.
fn shifted(dice: &mut Dice) -> [f32; 5] {
    [dice.between(-4.0, 4.0), dice.between(-0.3, 0.3), dice.between(-0.3, 0.3), 0.0, 0.0]
}

fn tied(dice: &mut Dice) -> [f32; 5] {
    let [score, dx, dy, ..] = shifted(dice);
    [0.0_f32.copysign(score), dx, dy, 0.0, 0.0]
}

fn nearly_all_absent(dice: &mut Dice) -> [f32; 5] {
    let [score, dx, dy, ..] = shifted(dice);
    [if score > 3.98 { score } else { f32::NEG_INFINITY }, dx, dy, 0.0, 0.0]
}

fn diverged(dice: &mut Dice) -> [f32; 5] {
    any(dice).map(|value| NOT_FINITE.get(dice.between(0.0, 20.0) as usize).copied().unwrap_or(value))
}

fn rounded(value: f32, dtype: DType) -> f32 {
    if dtype == DType::BF16 { bf16::from_f32(value).to_f32() } else { value }
}

fn anchors_match_the_reference(device: &Device) {
    for padded in [[800, 800], [96, 224], [32, 32]] {
        let anchors = boxes::anchors(&grids(padded), &ANCHOR_SIZES, padded, device).to_vec().unwrap();
        assert_near(&anchors, &reference::anchors(&grids(padded), &ANCHOR_SIZES, padded), 0.0);
        assert_eq!(anchors[..4], [-23.0, -11.0, 23.0, 11.0]);
    }
    assert_eq!(boxes::anchors(&[[0, 3]], &[32.0], [0, 12], device).shape(), [0, 4]);
}

/// Returns how many proposals the first image has.
fn check_proposals(device: &Device, size: [usize; 2], keep: usize, dtype: DType, predict: Predict) -> usize {
    let (mut dice, anchors) = (Dice::new(keep as u64), reference::anchors(&grids(size), &ANCHOR_SIZES, size));
    let image_sizes = [size.map(|side| side as f32), [size[0] as f32 * 0.6, size[1] as f32 - 3.0]];
    let (mut heads, mut candidates, mut first) = (Vec::new(), [Vec::new(), Vec::new()], 0);
    for (group, [height, width]) in grids(size).into_iter().enumerate() {
        let mut map = Vec::new();
        for (image_size, candidates) in image_sizes.into_iter().zip(&mut candidates) {
            let mut draw = || predict(&mut dice).map(|value| rounded(value, dtype));
            let level: Vec<_> = (0..height * width * 3).map(|_| draw()).collect();
            for pixel in level.chunks(3) {
                map.extend(pixel.iter().map(|anchor| anchor[0]));
                map.extend(pixel.iter().flat_map(|anchor| &anchor[1..]));
                map.push(99.0);
            }
            let mut order: Vec<_> = (0..level.len()).filter(|&index| level[index][0] > f32::NEG_INFINITY).collect();
            order.sort_by(|&a, &b| level[b][0].partial_cmp(&level[a][0]).unwrap());
            candidates.extend(order.into_iter().take(keep).filter_map(|index| {
                let [score, deltas @ ..] = level[index];
                let corners = reference::decode(anchors[first + index], &deltas, ANCHOR_WEIGHTS, image_size, 1e-3)?;
                Some(Scored { corners, score, group })
            }));
        }
        heads.push(Tensor::from_slice(&map, [2, height, width, 16], device).cast(dtype).permute([0, 3, 1, 2]));
        first += height * width * 3;
    }
    heads[1] = heads[1].clone().contiguous();

    let image_sizes = Tensor::from_slice(image_sizes.as_flattened(), [2, 2], device);
    let proposals = boxes::propose(&heads, &scene::quads(&anchors, device), &image_sizes, keep, 0.7);
    for (image, candidates) in candidates.into_iter().enumerate() {
        let expected = reference::best_survivors(candidates, 0.7, keep);
        assert_eq!(integers(&proposals.counts, image), [expected.len() as i32]);
        let expected = padded(expected.iter().map(|kept| kept.corners), [0.0; 4], keep);
        assert_near(&floats(&proposals.boxes, image), &expected, TOLERANCE);
    }
    integers(&proposals.counts, 0)[0] as usize
}

fn proposals_match_the_reference(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        for keep in [0, 1, 33, 100] {
            assert_eq!(check_proposals(device, [64, 96], keep, dtype, any), keep);
        }
        assert!((1..300).contains(&check_proposals(device, [32, 32], 300, dtype, any)));
    }
}

fn proposals_from_more_anchors_than_a_block_sorts(device: &Device) {
    check_proposals(device, [288, 352], 2000, DType::BF16, shifted);
    check_proposals(device, [160, 192], MAX_KEPT, DType::F32, shifted);
    // A card guesses these bounds from a sample.
    for predict in [shifted, tied, nearly_all_absent] {
        check_proposals(device, [288, 352], 300, DType::BF16, predict);
    }
}

fn tied_proposals_go_to_the_earlier_anchor(device: &Device) {
    check_proposals(device, [160, 192], 70, DType::F32, tied);
    check_proposals(device, [160, 192], MAX_KEPT, DType::BF16, tied);
}

fn proposals_of_a_diverged_run_are_finite(device: &Device) {
    assert_eq!(check_proposals(device, [160, 192], 50, DType::BF16, diverged), 50);
    assert_eq!(check_proposals(device, [160, 192], 50, DType::F32, |_| [f32::NAN; 5]), 0);
}

/// Returns how many detections the first image has.
fn check_detections(device: &Device, [length, classes, keep]: [usize; 3], dtype: DType, predict: Predict) -> usize {
    let (mut dice, image_sizes) = (Dice::new(length as u64), [[200.0, 200.0], [150.0, 90.0], [200.0, 200.0]]);
    let proposals = [length, length / 2, 0].map(|count| dice.boxes(count, 200.0));
    let predictions: Vec<_> = (0..3 * length * classes).map(|_| predict(&mut dice)).collect();
    let scores: Vec<f32> = predictions.iter().map(|&[score, ..]| rounded(score / 9.0 + 0.45, dtype)).collect();
    let weighted = |deltas: &[f32]| [0, 1, 2, 3].map(|index| rounded(deltas[index] * ROI_WEIGHTS[index], dtype));
    let deltas: Vec<Quad> = predictions.iter().map(|prediction| weighted(&prediction[1..])).collect();

    let min_score = 0.25;
    let detections = boxes::detect(
        &scene::proposals(&proposals, length, device),
        &Tensor::from_slice(&scores, [3, length, classes], device),
        &scene::quads(&deltas, device).reshape([3, length, classes * 4]).cast(dtype),
        &Tensor::from_slice(image_sizes.as_flattened(), [3, 2], device),
        min_score,
        0.5,
        keep,
    );
    for (image, proposals) in proposals.iter().enumerate() {
        let mut candidates = Vec::new();
        for group in 1..classes {
            for (row, &proposal) in proposals.iter().enumerate() {
                let index = (image * length + row) * classes + group;
                let decoded = reference::decode(proposal, &deltas[index], ROI_WEIGHTS, image_sizes[image], 1e-2);
                let scored = decoded.map(|corners| Scored { corners, score: scores[index], group });
                candidates.extend(scored.filter(|scored| scored.score > min_score));
            }
        }
        let kept = reference::best_survivors(candidates, 0.5, keep);
        assert_eq!(integers(&detections.counts, image), [kept.len() as i32]);
        assert_eq!(integers(&detections.labels, image), padded(kept.iter().map(|kept| kept.group as i32), -1, keep));
        assert_eq!(floats(&detections.scores, image), padded(kept.iter().map(|kept| kept.score), 0.0, keep));
        let expected = padded(kept.iter().map(|kept| kept.corners), [0.0; 4], keep);
        assert_near(&floats(&detections.boxes, image), &expected, TOLERANCE);
    }
    integers(&detections.counts, 0)[0] as usize
}

fn detections_match_the_reference(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        assert_eq!(check_detections(device, [37, 21, 100], dtype, any), 100);
        assert!((1..300).contains(&check_detections(device, [70, 4, 300], dtype, any)));
    }
    assert!(check_detections(device, [1100, 6, 1500], DType::BF16, shifted) > 1024);
    assert_eq!(check_detections(device, [50, 3, 10], DType::F32, tied), 10);
    assert!(check_detections(device, [50, 3, 100], DType::F32, diverged) > 0);
}

fn nothing_is_detected_without_proposals_or_classes(device: &Device) {
    for sizes in [[0, 5, 10], [7, 1, 10], [7, 5, 0]] {
        assert_eq!(check_detections(device, sizes, DType::F32, any), 0);
    }
}

fn only_survivors_suppress_and_only_above_the_threshold(device: &Device) {
    // In the chain, neighbours have an IoU of 2/3 and boxes two apart one of 3/7. The last pair has exactly 1/2.
    let mut row: Vec<Quad> = (0..70).map(|index| index as f32 * 2.0).map(|x| [x, 0.0, x + 10.0, 10.0]).collect();
    row.extend([[0.0, 20.0, 8.0, 28.0], [0.0, 20.0, 4.0, 28.0]]);
    let scores: Vec<f32> = (0..72).flat_map(|index| [0.0, 0.9 - index as f32 / 100.0]).collect();
    let detections = boxes::detect(
        &scene::proposals(&[row.clone()], 72, device),
        &Tensor::from_slice(&scores, [1, 72, 2], device),
        &Tensor::zeros([1, 72, 8], DType::F32, device),
        &Tensor::full([1, 2], 200.0, DType::F32, device),
        0.05,
        0.5,
        40,
    );
    let expected = row.iter().step_by(2).chain(row.last()).copied();
    assert_near(&floats(&detections.boxes, 0), &padded(expected, [0.0; 4], 40), 0.0);
}

pub fn all() -> Vec<Case> {
    cases![
        anchors_match_the_reference,
        proposals_match_the_reference,
        proposals_from_more_anchors_than_a_block_sorts,
        tied_proposals_go_to_the_earlier_anchor,
        proposals_of_a_diverged_run_are_finite,
        detections_match_the_reference,
        nothing_is_detected_without_proposals_or_classes,
        only_survivors_suppress_and_only_above_the_threshold
    ]
}
