//! The full model, and a narrow one of the second variant, against what torchvision computed.
//! `scripts/compare_torchvision.py --write-fixture` writes the one file, and with `--v2` the other.

use std::collections::BTreeMap;

use ebbtide::{
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions, Variant, data::Detection},
};
use ebbtide_parity::{Arrays, scene, sketch};
use ebbtide_testing::{Case, cases};

use crate::support::{Named, assert_each_within, assert_whole_within, backward};

pub fn cases() -> Vec<Case> {
    cases![losses_and_gradients_are_torchvisions, detections_are_torchvisions, the_second_variant_is_torchvisions]
}

fn losses_and_gradients_are_torchvisions(device: &Device) {
    compare_step(&set_up(Variant::V1, device));
}

fn detections_are_torchvisions(device: &Device) {
    compare_detections(&set_up(Variant::V1, device));
}

fn the_second_variant_is_torchvisions(device: &Device) {
    let scene = set_up(Variant::V2, device);
    compare_step(&scene);
    compare_detections(&scene);
}

fn set_up(variant: Variant, device: &Device) -> (Arrays, MaskRcnn, Batch) {
    let (bytes, options): (&[u8], _) = match variant {
        Variant::V1 => (include_bytes!("torchvision.safetensors"), MaskRcnnOptions::new(scene::CLASSES)),
        _ => (include_bytes!("torchvision_v2.safetensors"), scene::narrow_v2()),
    };
    let fixture = Arrays::parse(bytes).unwrap();
    let size = fixture.get::<i32>("size")[0] as usize;
    let model = scene::model(options.size(size), device).unwrap();
    // A few biases are moved, so that no ReLU's input is within rounding of zero, where its gradient jumps.
    let parameters = BTreeMap::from_iter(model.parameters());
    for name in fixture.names() {
        let Some(bias) = name.strip_prefix("moved.").map(|name| &parameters[name]) else { continue };
        let mut values = bias.tensor().to_vec::<f32>().unwrap();
        for &[channel, value] in fixture.get::<f32>(name).as_chunks().0 {
            values[channel as usize] = value;
        }
        bias.set(Tensor::from_slice(&values, [values.len()], device)).unwrap();
    }
    (fixture, model, scene::batch(size, device))
}

fn compare_step((fixture, model, batch): &(Arrays, MaskRcnn, Batch)) {
    let expected = |prefix: &str| -> Named {
        fixture.names().filter_map(|name| Some((name.strip_prefix(prefix)?.into(), fixture.get(name)))).collect()
    };
    let [losses, gradients] = backward(model, model.losses_on_samples(batch, &scene::samples(fixture)).unwrap());
    assert_each_within(&losses, &expected("loss."), 1e-5);
    let sketches = gradients.into_iter().map(|(name, values)| (name, sketch(&values).into())).collect();
    assert_whole_within(&sketches, &expected("gradient."), 1e-3);
    assert_each_within(&sketches, &expected("gradient."), 1e-3);
}

fn compare_detections((fixture, model, batch): &(Arrays, MaskRcnn, Batch)) {
    const TOLERANCES: [f32; 10] = [1e-2, 1e-2, 1e-2, 1e-2, 0.0, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4];
    let found = model.detect(&batch.images).unwrap();
    assert_eq!(found.len(), batch.images.len());
    for (image, found) in found.iter().enumerate() {
        let expected = fixture.get::<f32>(&format!("detections.{image}"));
        assert_eq!(found.len() * TOLERANCES.len(), expected.len(), "image {image} has {} detections", found.len());
        assert!(found.is_sorted_by(|a, b| a.score >= b.score), "image {image} is not best first");
        // Scores that nearly tie may come in either order.
        let mut rows: Vec<_> = found.iter().map(row).collect();
        for expected in expected.chunks(TOLERANCES.len()) {
            let agrees = |row: &Vec<f32>| (0..row.len()).all(|at| (row[at] - expected[at]).abs() <= TOLERANCES[at]);
            let Some(twin) = rows.iter().position(agrees) else { panic!("image {image} lacks {expected:?}: {rows:?}") };
            rows.remove(twin);
        }
    }
}

/// The box, the label, the score, and the mean probability of each quarter of the mask.
fn row(detection: &Detection) -> Vec<f32> {
    let mut quarters = [0.0; 4];
    for (at, probability) in detection.probabilities().iter().enumerate() {
        quarters[at / (14 * 28) * 2 + at % 28 / 14] += probability / (14.0 * 14.0);
    }
    [&detection.bbox[..], &[detection.label as f32, detection.score], &quarters].concat()
}
