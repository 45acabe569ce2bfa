//! The heads run in chunks of 4,608 box RoIs (2,048 in the second variant) and 512 mask RoIs. A batch past both must
//! equal the sum of its parts.

use ebbtide::{
    prelude::*,
    vision::{Batch, Depth, GivenSamples, Losses, MaskRcnnOptions, Variant},
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, assert_values_close, cases};

use crate::support::{SMALL_SIZE, assert_each_within, fixed_samples, read_gradients, small_options};

pub fn cases() -> Vec<Case> {
    cases![training_in_chunks_is_the_sum_of_its_parts, detecting_in_chunks_is_detecting_one_by_one]
}

/// The heads' losses as sums, not means, so that those of parts add up.
fn head_sums(losses: Losses, rois: usize) -> Tensor {
    let sums = [losses.class * rois as f32, losses.roi_box * rois as f32, losses.mask * losses.mask_rois as f32];
    Tensor::cat(sums.map(|sum| sum.reshape([1])), 0)
}

fn training_in_chunks_is_the_sum_of_its_parts(device: &Device) {
    for variant in [Variant::V1, Variant::V2] {
        train_in_chunks_and_in_parts(small_options().variant(variant).channels(8).frozen_parts(5), device);
    }
}

fn train_in_chunks_and_in_parts(options: MaskRcnnOptions, device: &Device) {
    // An image's positives come first. The last image's are rows 4,400 to 4,950, on both sides of a chunk's end.
    const ROIS: usize = 1100;
    const PART: usize = 275;
    let mut batch = Batch::random(5, SMALL_SIZE, 3, scene::CLASSES, &mut Generator::new(5), device);
    batch.targets[1..4].fill(Default::default());
    let samples = fixed_samples(&batch, ROIS);

    let model = scene::model(options.rois_per_image(PART), device).unwrap();
    let (mut sums, mut gradients, mut mask_rois) = (Tensor::zeros([3], DType::F32, device), Gradients::default(), 0);
    for (image, rois) in samples.rois.iter().enumerate() {
        let alone = Batch::new(vec![batch.images[image].clone()], vec![batch.targets[image].clone()]);
        for rois in rois.chunks(PART) {
            let given = GivenSamples { anchors: vec![samples.anchors[image].clone()], rois: vec![rois.into()] };
            let losses = model.losses_on_samples(&alone, &given).unwrap();
            mask_rois += losses.mask_rois;
            let part = head_sums(losses, PART);
            sums = sums + part.clone().detach();
            gradients.accumulate(part.sum_all().backward().unwrap());
        }
    }
    assert!(mask_rois > 2 * 512, "{mask_rois} mask RoIs");
    let (sums, gradients) = (sums.to_vec::<f32>().unwrap(), read_gradients(&model, &gradients));

    for checkpointed in [false, true] {
        let model = scene::model(options.rois_per_image(ROIS).checkpointed(checkpointed), device).unwrap();
        let losses = model.losses_on_samples(&batch, &samples).unwrap();
        assert_eq!(losses.mask_rois, mask_rois);
        let whole = head_sums(losses, 5 * ROIS);
        for (whole, sum) in whole.to_vec::<f32>().unwrap().into_iter().zip(&sums) {
            assert_values_close(&[whole], &[*sum], 1e-5);
        }
        assert_each_within(&read_gradients(&model, &whole.sum_all().backward().unwrap()), &gradients, 1e-3);
    }
}

fn detecting_in_chunks_is_detecting_one_by_one(device: &Device) {
    // Each image has room for 1,000 proposals, so the last is wholly in the box head's second chunk.
    let images = Batch::random(6, 128, 0, 1, &mut Generator::new(6), device).images;
    let options = MaskRcnnOptions::new(3).backbone(Depth::ResNet18).channels(8).size(128);
    let model = scene::model(options, device).unwrap();
    let together = model.detect(&images).unwrap();
    assert_eq!(together.iter().map(Vec::len).collect::<Vec<_>>(), [100; 6]);
    for (image, together) in images.into_iter().zip(together) {
        let alone = model.detect(&[image]).unwrap().remove(0);
        let near = |a: &[f32], b: &[f32], gap: f32| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= gap);
        let matched = together.iter().filter(|a| {
            alone.iter().any(|b| {
                a.label == b.label
                    && near(&a.bbox, &b.bbox, 1e-2)
                    && near(&[a.score], &[b.score], 1e-4)
                    && near(a.probabilities(), b.probabilities(), 1e-3)
            })
        });
        assert_eq!((matched.count(), alone.len()), (100, 100));
    }
}
