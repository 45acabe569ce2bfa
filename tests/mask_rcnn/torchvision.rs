//! The full model against what torchvision computed. `scripts/compare_torchvision.py --write-fixture` writes the file.

use std::collections::BTreeMap;

use ebbtide::{
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions, data::Detection},
};
use ebbtide_parity::{Arrays, scene, sketch};
use ebbtide_testing::{Case, cases};

use crate::support::{Named, assert_each_within, assert_whole_within, backward};

pub fn cases() -> Vec<Case> {
    cases![losses_and_gradients_are_torchvisions, detections_are_torchvisions]
}

fn set_up(device: &Device) -> (Arrays, MaskRcnn, Batch) {
    let fixture = Arrays::parse(include_bytes!("torchvision.safetensors")).unwrap();
    let size = fixture.get::<i32>("size")[0] as usize;
    let model = scene::model(MaskRcnnOptions::new(scene::CLASSES).size(size), device).unwrap();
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

fn losses_and_gradients_are_torchvisions(device: &Device) {
    let (fixture, model, batch) = set_up(device);
    let expected = |prefix: &str| -> Named {
        fixture.names().filter_map(|name| Some((name.strip_prefix(prefix)?.into(), fixture.get(name)))).collect()
    };
    let [losses, gradients] = backward(&model, model.losses_on_samples(&batch, &scene::samples(&fixture)).unwrap());
    assert_each_within(&losses, &expected("loss."), 1e-5);
    let sketches = gradients.into_iter().map(|(name, values)| (name, sketch(&values).into())).collect();
    assert_whole_within(&sketches, &expected("gradient."), 1e-3);
    assert_each_within(&sketches, &expected("gradient."), 1e-3);
}

fn detections_are_torchvisions(device: &Device) {
    const TOLERANCES: [f32; 10] = [1e-2, 1e-2, 1e-2, 1e-2, 0.0, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4];
    let (fixture, model, batch) = set_up(device);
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
