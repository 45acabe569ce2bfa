//! MobileNetV3, alone and as a backbone. `scripts/compare_torchvision.py --write-fixture` writes the file.

use std::collections::BTreeMap;

use ebbtide::{
    nn::Weights,
    prelude::*,
    vision::{Backbone, Depth, MaskRcnn, MaskRcnnOptions, MobileNetV3, ResNet},
};
use ebbtide_parity::{Arrays, mobilenet, scene, sketch};
use ebbtide_testing::{Case, assert_close, cases};
use tempfile::NamedTempFile;

use crate::support::{
    Named, SMALL_SIZE, assert_each_within, assert_whole_within, backward, fixed_samples, small_options,
};

pub fn cases() -> Vec<Case> {
    cases![
        the_classifier_is_torchvisions,
        the_detector_trains_the_same_in_checkpoints,
        the_detectors_file_names_its_backbone,
        imagenet_weights_keep_their_function,
    ]
}

fn options() -> MaskRcnnOptions {
    small_options().backbone(Backbone::MobileNetV3)
}

fn the_classifier_is_torchvisions(device: &Device) {
    let fixture = Arrays::parse(include_bytes!("mobilenet.safetensors")).unwrap();
    let (model, images) = mobilenet::model_and_images(device).unwrap();
    let results = mobilenet::results(model, &images).unwrap();
    // Rounding may flip a ReLU, which moves the gradients before it.
    for (kind, tolerance) in [("mobilenet.output", 1e-4), ("mobilenet.gradient", 3e-2)] {
        let ours = results.iter().filter(|(name, _)| name.starts_with(kind));
        let ours: Named = ours.map(|(name, values)| (name.clone(), sketch(values).into())).collect();
        let theirs = fixture.names().filter(|name| name.starts_with(kind)).map(|name| (name.into(), fixture.get(name)));
        assert_each_within(&ours, &theirs.collect(), tolerance);
    }
}

fn the_detector_trains_the_same_in_checkpoints(device: &Device) {
    let (mut model, batch) = (MaskRcnn::new(options(), &mut Init::new(device, 1)), scene::batch(SMALL_SIZE, device));
    let [(plain, plain_bytes), (checkpointed, kept_bytes)] = [false, true].map(|checkpointed| {
        model.set_checkpointed(checkpointed);
        let before = device.memory_stats().allocated.0;
        let losses = model.losses_on_samples(&batch, &fixed_samples(&batch, 16)).unwrap();
        let kept = device.memory_stats().allocated.0 - before;
        let [_, gradients] = backward(&model, losses);
        (gradients, kept)
    });
    assert_whole_within(&checkpointed, &plain, 1e-5);
    assert!(2 * kept_bytes < plain_bytes, "{kept_bytes} of {plain_bytes}");
    let trains = |layer: usize| plain.keys().any(|name| name.starts_with(&format!("backbone.body.{layer}.")));
    assert_eq!(Vec::from_iter((0..17).filter(|&layer| trains(layer))), Vec::from_iter(4..17));
}

fn the_detectors_file_names_its_backbone(device: &Device) {
    let options = MaskRcnnOptions::new(1).backbone(Backbone::MobileNetV3).channels(8).size(SMALL_SIZE);
    let (model, file) = (MaskRcnn::new(options, &mut Init::new(device, 1)), NamedTempFile::new().unwrap());
    model.save_model(&file, &["thing".into()]).unwrap();
    assert_eq!(Weights::open(&file).unwrap().metadata("backbone"), Some("mobilenet-v3"));
    let opened = MaskRcnn::open(&file, device, |options| options).unwrap().model;
    assert_eq!(opened.options(), options);
    let images = &scene::batch(SMALL_SIZE, device).images[..1];
    let found = model.detect(images).unwrap();
    assert!(!found[0].is_empty() && opened.detect(images).unwrap() == found);
}

fn imagenet_weights_keep_their_function(device: &Device) {
    let (init, file) = (&mut Init::new(device, 1), NamedTempFile::new().unwrap());
    let mut model = MaskRcnn::new(options(), init);
    let classifier = MobileNetV3::new(init).with_classifier(2, init);
    scene::vary_constants(&classifier, init).unwrap();
    classifier.save(&file).unwrap();
    model.load_backbone(&file).unwrap();
    let loaded = BTreeMap::from_iter(model.parameters());
    for (name, param) in classifier.parameters() {
        let Some(name) = name.strip_prefix("features.") else { continue };
        let [classifiers_eps, detectors_eps] = if name.ends_with("running_var") { [1e-3, 1e-5] } else { [0.0; 2] };
        let expected = (param.tensor() + classifiers_eps).to_vec().unwrap();
        assert_close(&(loaded[&format!("backbone.body.{name}")].tensor() + detectors_eps), &expected, 1e-6);
    }

    let message = MaskRcnn::open(&file, device, |options| options).err().unwrap().to_string();
    assert!(message.contains("It is a MobileNet"), "{message}");
    ResNet::new(Depth::ResNet18, init).save(&file).unwrap();
    let message = model.load_backbone(&file).unwrap_err().to_string();
    assert!(message.contains("torchvision's mobilenet_v3_large"), "{message}");
}
