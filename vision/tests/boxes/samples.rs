//! Matching, sampling and targets.

use std::collections::HashSet;

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, kernels::random_bits};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::boxes::{self, AnchorSamples, Draw, MAX_KEPT, RoiSamples};

use crate::{
    reference::{self, ANCHOR_WEIGHTS, Matched, Quad, ROI_WEIGHTS},
    scene::{self, ANCHOR_SIZES, Dice, assert_near, class_of, floats, grids, integers, padded},
};

/// It covers the last bits of `ln`, which differ between devices.
const TOLERANCE: f32 = 1e-5;

/// The boxes with the highest draws: positives, then background. Without a seed, the first of each.
fn draw(matches: &[Matched], image: usize, [samples, max_positive]: [usize; 2], seed: Option<u64>) -> Vec<usize> {
    let mut order = Vec::from_iter(0..matches.len());
    if let Some(seed) = seed {
        order.sort_by_key(|&index| !random_bits(seed, ((image as u64) << 32) + index as u64) >> 32);
    }
    let positives = order.iter().filter(|&&index| matches!(matches[index], Matched::Object(_))).take(max_positive);
    let negatives = order.iter().filter(|&&index| matches[index] == Matched::Background);
    positives.chain(negatives).take(samples).copied().collect()
}

fn pyramid(side: usize) -> Vec<Quad> {
    reference::anchors(&grids([side; 2]), &ANCHOR_SIZES, [side; 2])
}

fn check_labels_and_targets(samples: &AnchorSamples, image: usize, anchors: &[Quad], objects: &[Quad]) {
    let matches = reference::match_boxes(anchors, objects, [0.3, 0.7], true);
    let expected = integers(&samples.indices, image).into_iter().map(|index| match matches.get(index as usize) {
        Some(&Matched::Object(own)) => (1, reference::encode(anchors[index as usize], objects[own], ANCHOR_WEIGHTS)),
        Some(Matched::Background) => (0, [0.0; 4]),
        Some(Matched::Neither) | None => (-1, [0.0; 4]),
    });
    let (labels, targets): (Vec<i32>, Vec<Quad>) = expected.unzip();
    assert_eq!(integers(&samples.labels, image), labels);
    assert_near(&floats(&samples.targets, image), &targets, TOLERANCE);
}

fn every_given_anchor_is_matched_as_the_reference_does(device: &Device) {
    let (mut dice, anchors) = (Dice::new(1), pyramid(96));
    // Whole numbers make anchors tie. The object that no anchor touches ties with all of them, as in torchvision.
    let whole = dice.boxes(9, 96.0).into_iter().map(|corners| corners.map(f32::round)).collect();
    let twins_and_far = vec![anchors[40], anchors[40], [5000.0, 5000.0, 5010.0, 5010.0]];
    let objects = [dice.boxes(5, 96.0), Vec::new(), dice.boxes(300, 96.0), whole, twins_and_far];
    let indices: Vec<i32> = (0..anchors.len() as i32).chain([-1, -7, anchors.len() as i32, i32::MAX]).collect();
    let given = Tensor::from_slice(&indices, [1, indices.len()], device).broadcast_to([5, indices.len()]);
    let (all, truth) = (scene::quads(&anchors, device), scene::objects(&objects, device));
    let samples = boxes::sample_anchors(&all, &truth, indices.len(), 0, Draw::new(0), Some(&given));
    for (image, objects) in objects.iter().enumerate() {
        assert_eq!(integers(&samples.indices, image), indices);
        check_labels_and_targets(&samples, image, &anchors, objects);
    }
}

fn anchors_are_drawn_as_the_reference_does(device: &Device) {
    for (side, sizes) in [(256, [256, 128]), (160, [MAX_KEPT, 9]), (32, [300, 400]), (32, [7, 0]), (32, [0, 0])] {
        let (mut dice, anchors) = (Dice::new(2), pyramid(side));
        let objects = [3, 0, 60].map(|count| dice.boxes(count, side as f32));
        let (all, truth) = (scene::quads(&anchors, device), scene::objects(&objects, device));
        let samples = boxes::sample_anchors(&all, &truth, sizes[0], sizes[1], Draw::new(77), None);
        for (image, objects) in objects.iter().enumerate() {
            let drawn = draw(&reference::match_boxes(&anchors, objects, [0.3, 0.7], true), image, sizes, Some(77));
            let expected = padded(drawn.into_iter().map(|index| index as i32), -1, sizes[0]);
            assert_eq!(integers(&samples.indices, image), expected);
            check_labels_and_targets(&samples, image, &anchors, objects);
        }
    }
}

fn draws_are_uniform_and_differ_between_images_and_seeds(device: &Device) {
    let (anchors, objects) = (Dice::new(3).boxes(40, 100.0), scene::objects(&vec![Vec::new(); 100], device));
    let (mut hits, mut draws) = ([0.0_f32; 40], HashSet::new());
    for seed in 0..4 {
        let samples = boxes::sample_anchors(&scene::quads(&anchors, device), &objects, 10, 5, Draw::new(seed), None);
        for indices in samples.indices.to_vec::<i32>().unwrap().chunks(10) {
            assert!(draws.insert(indices.to_vec()));
            indices.iter().for_each(|&index| hits[index as usize] += 1.0);
        }
    }
    // Each count has the mean 100 and the variance 75. With 39 degrees of freedom, 1 in 500 passes 72.
    let chi_squared: f32 = hits.iter().map(|hits| (hits - 100.0).powi(2) / 75.0).sum();
    assert!(chi_squared < 72.0, "{hits:?}");
}

fn check_rois(samples: &RoiSamples, image: usize, boxes: &[Quad], objects: &[Quad], most: usize, seed: Option<u64>) {
    let (length, matches) = (samples.labels.shape()[1], reference::match_boxes(boxes, objects, [0.5, 0.5], false));
    let drawn = draw(&matches, image, [length, most], seed);
    let object_of = |index: usize| if let Matched::Object(object) = matches[index] { Some(object) } else { None };
    let positives: Vec<_> = drawn.iter().map_while(|&index| Some((boxes[index], object_of(index)?))).collect();
    let labels = drawn.iter().map(|&index| object_of(index).map_or(0, |object| class_of(image, object)));
    let targets = positives.iter().map(|&(own, object)| reference::encode(own, objects[object], ROI_WEIGHTS));

    assert_eq!(integers(&samples.counts, image), [positives.len() as i32, drawn.len() as i32]);
    assert_eq!(integers(&samples.labels, image), padded(labels, -1, length));
    assert_eq!(integers(&samples.objects, image), padded(positives.iter().map(|pair| pair.1 as i32), -1, length));
    assert_near(&floats(&samples.boxes, image), &padded(drawn.iter().map(|&i| boxes[i]), [0.0; 4], length), 0.0);
    assert_near(&floats(&samples.targets, image), &padded(targets, [0.0; 4], length), TOLERANCE);
}

fn rois_are_drawn_as_the_reference_does(device: &Device) {
    for (length, count, max_positive) in [(2000, 512, 128), (5000, 512, 128), (21, 64, 5), (0, 16, 4)] {
        let mut dice = Dice::new(4);
        let objects = [4, 0, 270, 2].map(|count| dice.boxes(count, 300.0));
        let proposals = [length, length / 2, length, 0].map(|count| dice.boxes(count, 300.0));
        let (candidates, truth) = (scene::proposals(&proposals, length, device), scene::objects(&objects, device));
        let drawn = boxes::sample_rois(&candidates, &truth, count, max_positive, Draw::new(5), false);
        let taken = boxes::sample_rois(&candidates, &truth, count, max_positive, Draw::new(5), true);
        for (image, (proposals, objects)) in proposals.iter().zip(&objects).enumerate() {
            check_rois(&drawn, image, &[&proposals[..], objects].concat(), objects, max_positive, Some(5));
            check_rois(&taken, image, proposals, objects, count, None);
        }
    }
}

fn a_roi_is_positive_from_an_iou_of_one_half(device: &Device) {
    let proposals = scene::proposals(&[vec![[0.0, 0.0, 3.999, 8.0], [0.0, 0.0, 4.0, 8.0]]], 2, device);
    let samples = boxes::sample_rois(
        &proposals,
        &scene::objects(&[vec![[0.0, 0.0, 8.0, 8.0]]], device),
        3,
        1,
        Draw::new(0),
        true,
    );
    assert_eq!(integers(&samples.labels, 0), [class_of(0, 0), 0, -1]);
    assert_near(&floats(&samples.targets, 0)[..4], &[[5.0, 0.0, 5.0 * 2.0_f32.ln(), 0.0]], TOLERANCE);
}

fn broken_boxes_and_counts_stay_in_bounds(device: &Device) {
    let endless = [f32::NEG_INFINITY, f32::NEG_INFINITY, f32::INFINITY, f32::INFINITY];
    let images = vec![vec![[f32::NAN; 4], endless, [9.0, 9.0, 1.0, 1.0], [1.0, 1.0, 9.0, 9.0]]; 2];
    let (mut proposals, mut objects) = (scene::proposals(&images, 4, device), scene::objects(&images, device));
    proposals.counts = Tensor::from_slice(&[i32::MAX, i32::MIN], [2], device);
    objects.counts = proposals.counts.clone();

    // The first image has all 4 proposals and all 5 object slots, of which 3 are sound boxes. The second has nothing.
    let rois = boxes::sample_rois(&proposals, &objects, 16, 16, Draw::new(0), false);
    assert_eq!(rois.counts.to_vec::<i32>().unwrap(), [3, 9, 0, 0]);
    let anchors = boxes::sample_anchors(&scene::quads(&images[0], device), &objects, 5, 5, Draw::new(0), None);
    assert_eq!(integers(&anchors.labels, 1), [0, 0, 0, 0, -1]);
}

pub fn all() -> Vec<Case> {
    cases![
        every_given_anchor_is_matched_as_the_reference_does,
        anchors_are_drawn_as_the_reference_does,
        draws_are_uniform_and_differ_between_images_and_seeds,
        rois_are_drawn_as_the_reference_does,
        a_roi_is_positive_from_an_iou_of_one_half,
        broken_boxes_and_counts_stay_in_bounds
    ]
}
