//! However a batch is split, it gives the whole's losses and gradients.

use ebbtide::{
    prelude::*,
    vision::{
        Backbone, Batch, Depth, Image, MaskRcnn, MaskRcnnOptions, Share, Variant,
        data::{Mask, Target},
    },
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::{
    Named, SMALL_SIZE, assert_each_within, assert_whole_within, read_gradients, read_losses, small_options, step,
};

pub fn cases() -> Vec<Case> {
    cases![
        any_split_gives_the_whole_batchs_step,
        a_crowded_photo_and_a_sparse_one_weigh_by_their_rois,
        other_networks_checkpoints_and_bf16_split_as_exactly,
        parts_that_are_sampled_in_several_groups_draw_as_the_whole,
        the_ranks_shares_average_to_the_whole,
        a_budget_changes_no_part_and_the_step_frees_its_memory,
    ]
}

/// With from 0 to 12 objects. The second image has none, and is the widest.
fn batch(images: usize, size: usize, device: &Device) -> Batch {
    let (mut batch, mut generator) = (Batch::new(Vec::new(), Vec::new()), Generator::new(5));
    for objects in [1, 0, 12, 0, 3].into_iter().cycle().take(images) {
        let one = Batch::random(1, size, objects, scene::CLASSES, &mut generator, device);
        batch.images.extend(one.images);
        batch.targets.extend(one.targets);
    }
    batch.images[1] = Image::new("wide", Tensor::uniform([3, size, size + 8], 0.0, 1.0, &mut generator, device));
    batch
}

/// A GPU rounds differently for each number of images. So there the proposals do not depend on the pixels, and only the
/// draws among them differ from image to image.
fn model(options: MaskRcnnOptions, device: &Device) -> MaskRcnn {
    let model = scene::model(options, device).unwrap();
    if device.kind() != DeviceKind::Cpu {
        for layer in ["rpn.head.cls_logits", "rpn.head.bbox_pred"] {
            scene::scale_weights(&model, layer, 0.0).unwrap();
        }
    }
    model
}

/// With the seed of `step`.
fn in_parts(model: &MaskRcnn, batch: &Batch, images: usize) -> [Named; 2] {
    let (losses, gradients) = model.gradients(batch, images, &mut Generator::new(3)).unwrap();
    [read_losses(&losses), read_gradients(model, &gradients)]
}

#[track_caller]
fn assert_same_step([losses, gradients]: &[Named; 2], [whole_losses, whole_gradients]: &[Named; 2]) {
    assert!(whole_losses.values().all(|loss| loss[0] > 0.0), "{whole_losses:?}");
    assert_each_within(losses, whole_losses, 1e-5);
    assert_each_within(gradients, whole_gradients, 1e-3);
}

fn any_split_gives_the_whole_batchs_step(device: &Device) {
    let (model, batch) = (model(small_options().rois_per_image(32), device), batch(5, SMALL_SIZE, device));
    let whole = step(&model, &batch);
    for images in 1..=4 {
        assert_same_step(&in_parts(&model, &batch, images), &whole);
    }

    let (mut once, mut split) = (Generator::new(3), Generator::new(3));
    let counts = [model.losses(&batch, &mut once).unwrap(), model.gradients(&batch, 2, &mut split).unwrap().0];
    assert_eq!((counts[0].mask_rois, once.state()), (counts[1].mask_rois, split.state()));
}

/// Each class is in one photo, so its mask bias shows how much that photo weighs.
fn a_crowded_photo_and_a_sparse_one_weigh_by_their_rois(device: &Device) {
    let options = MaskRcnnOptions::new(2).size(96).backbone(Depth::ResNet18).channels(8).rois_per_image(128);
    let (model, mut batch) = (model(options, device), Batch::random(2, 96, 0, 2, &mut Generator::new(1), device));
    for (target, (objects, label)) in batch.targets.iter_mut().zip([(1, 1), (25, 2)]) {
        let square = |at: usize| Mask::from_fn([96, 96], [at % 5 * 18, at / 5 * 18, 14, 14], |_, _| true);
        let masks: Vec<_> = (0..objects).map(square).collect();
        *target = Target::new(masks.iter().map(Mask::bbox).collect(), vec![label; objects], masks);
    }
    let [whole, parts] = [2, 1].map(|images| in_parts(&model, &batch, images));
    let [expected, found] = [&whole, &parts].map(|step| &step[1]["roi_heads.mask_predictor.mask_fcn_logits.bias"]);
    for class in [1, 2] {
        assert!((found[class] / expected[class] - 1.0).abs() < 1e-4, "{found:?} against {expected:?}");
    }
    assert_same_step(&parts, &whole);
}

fn other_networks_checkpoints_and_bf16_split_as_exactly(device: &Device) {
    let batch = batch(3, SMALL_SIZE, device);
    let small = small_options();
    for options in [small.backbone(Depth::ResNet50), small.backbone(Backbone::MobileNetV3), small.variant(Variant::V2)]
    {
        let model = model(options.frozen_parts(0).checkpointed(true), device);
        assert_same_step(&in_parts(&model, &batch, 2), &step(&model, &batch));
    }

    // Each part rounds its own weight gradients.
    let model = model(small_options().dtype(DType::BF16), device);
    for weights in [DType::F32, DType::BF16] {
        model.freeze_as(weights).unwrap();
        model.unfreeze();
        let ([losses, gradients], [whole_losses, whole_gradients]) =
            (in_parts(&model, &batch, 1), step(&model, &batch));
        assert_each_within(&losses, &whole_losses, 1e-2);
        assert_whole_within(&gradients, &whole_gradients, 2e-2);
    }
}

fn parts_that_are_sampled_in_several_groups_draw_as_the_whole(device: &Device) {
    let (model, batch) = (model(small_options().size(32).frozen_parts(5), device), batch(43, 32, device));
    assert_same_step(&in_parts(&model, &batch, 4), &step(&model, &batch));
}

fn the_ranks_shares_average_to_the_whole(device: &Device) {
    let (model, mut batch) = (model(small_options(), device), batch(5, SMALL_SIZE, device));
    // Each rank pads its own images.
    batch.images[0] = batch.images[1].clone();
    batch.targets[0] = Target::default();
    let shares = [0, 1].map(|rank| {
        let all = batch.images.iter().cloned().zip(batch.targets.iter().cloned());
        let (images, targets) = all.skip(rank).step_by(2).unzip();
        Batch::new(images, targets)
    });
    let sample = |rank: usize| model.sample(&shares[rank], Share { rank, ranks: 2 }, 2, &mut Generator::new(3));
    let sampled = [0, 1].map(|rank| sample(rank).unwrap());
    let counts = [0, 1, 2].map(|at| sampled.iter().map(|share| share.counts()[at]).sum());
    let (mut losses, mut gradients) = (Named::new(), Gradients::default());
    for share in sampled {
        let (own, last, earlier) = share.until_last_backward(counts, 1.0).unwrap();
        gradients.accumulate(last.backward_onto(earlier).unwrap());
        for (name, loss) in read_losses(&own) {
            losses.entry(name).or_insert(vec![0.0])[0] += loss[0] / 2.0;
        }
    }
    gradients.scale(0.5);
    assert_same_step(&[losses, read_gradients(&model, &gradients)], &step(&model, &batch));
}

fn a_budget_changes_no_part_and_the_step_frees_its_memory(device: &Device) {
    let (model, batch) = (model(small_options().size(128), device), batch(3, 128, device));
    let before = device.memory_stats().allocated;
    let plain = in_parts(&model, &batch, 1);
    assert_eq!(device.memory_stats().allocated, before);

    // The weights that are folded for all parts take 43 MiB, so some of them have to go.
    device.set_budget(Bytes(device.memory_stats().peak_allocated.0 - (8 << 20))).unwrap();
    assert_same_step(&in_parts(&model, &batch, 1), &plain);
    assert!(device.memory_stats().evicted > Bytes(0));
    assert_eq!(device.memory_stats().allocated, before);
}
