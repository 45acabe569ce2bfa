//! Training on a batch in parts.

use std::collections::BTreeMap;

use ebbtide::{
    Error,
    prelude::*,
    vision::{Batch, Depth, Image, Losses, MaskRcnn, MaskRcnnOptions},
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases, relative_distance};

use crate::support::{UNIT, allocated, assert_same, input, peak_of, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        backward_onto_adds_to_earlier_gradients,
        backward_onto_holds_one_set_of_gradients,
        backward_onto_passes_on_an_earlier_failure,
        one_part_is_the_plain_step,
        parts_without_objects_add_up_to_the_whole,
        a_bad_target_in_a_later_part_is_refused_before_any_kernel,
    ]
}

fn backward_onto_adds_to_earlier_gradients(device: &Device) {
    let [shared, first, second] = [1, 2, 3].map(|seed| Param::new(random([5], seed, device)));
    let loss = |own: &Param| (shared.tensor() * own.tensor()).sum_all();
    let gradients = loss(&second).backward_onto(loss(&first).backward().unwrap()).unwrap();
    let found = [&shared, &first, &second].map(|param| read(gradients.get(param).unwrap()));
    assert_eq!(found, [read(&(first.tensor() + second.tensor())), read(&shared.tensor()), read(&shared.tensor())]);

    // A loss that is itself a leaf.
    let scalar = Param::new(random([1], 4, device));
    let twice = scalar.tensor().backward_onto(scalar.tensor().backward().unwrap()).unwrap();
    assert_eq!(read(twice.get(&scalar).unwrap()), [2.0]);
}

fn backward_onto_holds_one_set_of_gradients(device: &Device) {
    let weights: Vec<_> = (0..20).map(|_| Param::new(input(device))).collect();
    let loss = || weights.iter().fold(input(device), |x, weight| x + weight.tensor() * 0.5).sum_all();
    let (earlier, second) = (loss().backward().unwrap(), loss());
    let before = allocated(device);
    let mut both = None;
    let peak = peak_of(device, || both = Some(second.backward_onto(earlier).unwrap()));
    assert!(peak <= 2 * UNIT && allocated(device) <= before, "{peak} bytes more at the peak");
    assert_eq!(read(both.unwrap().get(&weights[7]).unwrap()), [1.0; UNIT / 4]);
}

fn backward_onto_passes_on_an_earlier_failure(device: &Device) {
    let weight = Param::new(input(device));
    let loss = || weight.tensor().tanh().sum_all();
    let mut earlier = loss().backward().unwrap();
    let fork = earlier.clone();
    device.fail_allocations(0..1);
    earlier.scale(0.5);
    drop(fork);
    assert!(matches!(loss().backward_onto(earlier), Err(Error::OutOfMemory(_))));
    assert_eq!(allocated(device), UNIT);
}

const SIZE: usize = 32;

fn model(device: &Device) -> MaskRcnn {
    let options = MaskRcnnOptions::new(3).backbone(Depth::ResNet18).channels(8).frozen_parts(5).size(SIZE);
    let model = scene::model(options, device).unwrap();
    // Proposals then do not depend on the pixels, so a GPU's rounding cannot change the samples.
    for layer in ["rpn.head.cls_logits", "rpn.head.bbox_pred"] {
        scene::scale_weights(&model, layer, 0.0).unwrap();
    }
    model
}

/// Different images with the same objects.
fn batch(images: usize, device: &Device) -> Batch {
    let mut batch = Batch::random(images, SIZE, 3, 3, &mut Generator::new(5), device);
    batch.targets[0].boxes[0] = [2.0, 3.0, 29.0, 30.0];
    let target = batch.targets[0].clone();
    batch.targets.fill(target);
    batch
}

/// The losses, the count of mask RoIs and the gradients, by name.
type Step = BTreeMap<String, Vec<f32>>;

fn by_name(model: &MaskRcnn, losses: &Losses, gradients: &Gradients) -> Step {
    let gradient = |(name, param): (String, Param)| Some((name, read(gradients.get(&param)?)));
    let named = losses.named().map(|(name, loss)| (name.into(), read(loss)));
    let rois = ("mask_rois".into(), vec![losses.mask_rois as f32]);
    named.chain([rois]).chain(model.parameters().into_iter().filter_map(gradient)).collect()
}

fn whole(model: &MaskRcnn, batch: &Batch) -> Step {
    let losses = model.losses(batch, &mut Generator::new(3)).unwrap();
    by_name(model, &losses, &losses.total().backward().unwrap())
}

fn in_parts(model: &MaskRcnn, batch: &Batch, images: usize) -> Step {
    let (losses, gradients) = model.gradients(batch, images, &mut Generator::new(3)).unwrap();
    assert!(losses.named().all(|(_, loss)| !loss.is_tracked()));
    by_name(model, &losses, &gradients)
}

#[track_caller]
fn assert_adds_up(parts: &Step, whole: &Step) {
    assert_eq!(Vec::from_iter(parts.keys()), Vec::from_iter(whole.keys()));
    for (name, expected) in whole {
        let distance = relative_distance(&parts[name], expected);
        assert!(distance < 1e-3, "{name} is off by {distance:.1e}");
    }
}

fn one_part_is_the_plain_step(device: &Device) {
    let options = MaskRcnnOptions::new(3).backbone(Depth::ResNet18).channels(8).frozen_parts(5).rois_per_image(16);
    let model = scene::model(options.size(64), device).unwrap();
    let batch = Batch::random(2, 64, 3, 3, &mut Generator::new(5), device);
    let flat = |step: Step| step.into_values().flatten().collect::<Vec<_>>();
    let expected = flat(whole(&model, &batch));
    for images in [2, 100] {
        assert_same(&flat(in_parts(&model, &batch, images)), &expected, DType::F32, device);
    }
}

/// The empty images are the widest, so the other parts agree only if they are padded to that width too.
fn parts_without_objects_add_up_to_the_whole(device: &Device) {
    let (model, mut batch) = (model(device), batch(5, device));
    for empty in [0, 1, 3] {
        batch.images[empty] = Image::new("empty", random([3, SIZE, SIZE + 16], empty as u64, device).sigmoid());
        batch.targets[empty] = Default::default();
    }
    let expected = whole(&model, &batch);
    assert!(expected["mask"][0] > 0.0);
    for images in [1, 2, 3] {
        assert_adds_up(&in_parts(&model, &batch, images), &expected);
    }

    batch.targets.fill(Default::default());
    let none = in_parts(&model, &batch, 2);
    assert!(none.values().flatten().all(|value| value.is_finite()));
    assert_eq!([none["mask"][0], none["mask_rois"][0], none["roi_box"][0]], [0.0; 3]);
}

fn a_bad_target_in_a_later_part_is_refused_before_any_kernel(device: &Device) {
    let (model, mut batch) = (model(device), batch(3, device));
    batch.targets[2].labels[0] = 99;
    let allocations = device.memory_stats().allocations;
    let error = model.gradients(&batch, 1, &mut Generator::new(3)).unwrap_err();
    assert!(error.to_string().contains("image 2"), "{error}");
    assert_eq!(device.memory_stats().allocations, allocations);
}
