use std::collections::BTreeMap;

use ebbtide::{
    prelude::*,
    vision::{Batch, Depth, GivenSamples, Losses, MaskRcnn, MaskRcnnOptions, data::Resize},
};
use ebbtide_parity::scene;
use ebbtide_testing::relative_distance;

/// Values by the name of their loss or parameter.
pub type Named = BTreeMap<String, Vec<f32>>;

pub const SMALL_SIZE: usize = 64;

pub fn small_options() -> MaskRcnnOptions {
    MaskRcnnOptions::new(scene::CLASSES).backbone(Depth::ResNet18).channels(16).rois_per_image(16).size(SMALL_SIZE)
}

/// Samples that depend on no weight. Every second RoI is an object's box with its edges moved a little.
pub fn fixed_samples(batch: &Batch, rois_per_image: usize) -> GivenSamples {
    let mut generator = Generator::new(4);
    let mut unit = move || (generator.next_u64() >> 40) as f32 / 16_777_216.0;
    let mut samples = GivenSamples { anchors: Vec::new(), rois: Vec::new() };
    for (image, target) in batch.images.iter().zip(&batch.targets) {
        let resized = Resize::new(SMALL_SIZE).apply(image.size());
        let scale = resized[0] as f32 / image.size()[0] as f32;
        let roi = |index: usize| match target.boxes.get(index / 2 % target.boxes.len().max(1)) {
            Some(bbox) if index.is_multiple_of(2) => {
                let sides = [bbox[2] - bbox[0], bbox[3] - bbox[1]];
                [0, 1, 2, 3].map(|edge| (bbox[edge] + sides[edge % 2] * 0.2 * (unit() - 0.5)) * scale)
            }
            _ => [0, 1, 2, 3].map(|edge| (unit() + (edge / 2) as f32) / 2.0 * resized[edge % 2] as f32),
        };
        samples.rois.push((0..rois_per_image).map(roi).collect());
        samples.anchors.push((0..256).map(|index| index * 7 % 1023).collect());
    }
    samples
}

pub fn read_losses(losses: &Losses) -> Named {
    losses.named().map(|(name, loss)| (name.into(), loss.to_vec().unwrap())).collect()
}

/// It leaves out the parameters that have no gradient.
pub fn read_gradients(model: &MaskRcnn, gradients: &Gradients) -> Named {
    let read = |(name, param)| Some((name, gradients.get(&param)?.to_vec().unwrap()));
    model.parameters().into_iter().filter_map(read).collect()
}

/// The losses and the gradients.
pub fn backward(model: &MaskRcnn, losses: Losses) -> [Named; 2] {
    backward_scaled(model, losses, 1.0)
}

pub fn backward_scaled(model: &MaskRcnn, losses: Losses, loss_scale: f32) -> [Named; 2] {
    let mut gradients = (losses.total() * loss_scale).backward().unwrap();
    gradients.scale(loss_scale.recip());
    [read_losses(&losses), read_gradients(model, &gradients)]
}

/// [`backward`] with the same seed every time.
pub fn step(model: &MaskRcnn, batch: &Batch) -> [Named; 2] {
    backward(model, model.losses(batch, &mut Generator::new(3)).unwrap())
}

#[track_caller]
pub fn assert_each_within(actual: &Named, expected: &Named, tolerance: f64) {
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
    for (name, expected) in expected {
        let distance = relative_distance(&actual[name], expected);
        assert!(distance <= tolerance, "{name} is off by {distance:.1e}, which is over {tolerance:.0e}");
    }
}

#[track_caller]
pub fn assert_whole_within(actual: &Named, expected: &Named, tolerance: f64) {
    let whole = |named: &Named| Named::from([("the whole".into(), named.values().flatten().copied().collect())]);
    assert_each_within(&whole(actual), &whole(expected), tolerance);
}
