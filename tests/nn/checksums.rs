use std::{collections::HashMap, fs};

use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, cases};
use safetensors::{Dtype, SafeTensors, serialize, tensor::TensorView};

use crate::support::{random, snapshot};

pub fn cases() -> Vec<Case> {
    cases![no_damaged_byte_loads_as_other_values, a_file_that_a_tool_wrote_anew_loads, version_1_files_load_without_one]
}

fn model(seed: u64, device: &Device) -> [Param; 2] {
    [Param::new(random([2, 3], seed, device)), Param::new(random([4], seed + 1, device))]
}

fn step(optimizer: &mut AdamW, model: &mut [Param; 2]) {
    let loss = model[0].tensor().exp().sum_all() + model[1].tensor().exp().sum_all();
    optimizer.step(model, loss.backward().unwrap()).unwrap();
}

fn no_damaged_byte_loads_as_other_values(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let [path, again] = ["state", "again"].map(|name| folder.path().join(name));
    let (mut saved, mut optimizer) = (model(0, device), AdamW::new(0.1));
    step(&mut optimizer, &mut saved);
    optimizer.save(&saved, &path, &[("epoch", "3")]).unwrap();
    let (sound, mut told_of_a_checksum) = (fs::read(&path).unwrap(), 0);
    for position in 0..sound.len() {
        let mut bytes = sound.clone();
        bytes[position] ^= 1;
        fs::write(&path, bytes).unwrap();
        let (target, mut optimizer) = (model(5, device), AdamW::new(0.1));
        match Weights::open(&path).and_then(|file| optimizer.load(&target, &file).map(|()| file)) {
            Ok(file) => {
                optimizer.save(&target, &again, &[("epoch", file.metadata("epoch").unwrap())]).unwrap();
                assert!(fs::read(&again).unwrap() == sound, "byte {position} changed what was loaded");
            }
            Err(error) => {
                told_of_a_checksum += usize::from(error.to_string().contains("does not match its checksum"));
                assert_eq!(snapshot(&target), snapshot(&model(5, device)));
            }
        }
    }
    assert!(told_of_a_checksum > 3 * 10 * size_of::<f32>());
}

fn a_file_that_a_tool_wrote_anew_loads(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.safetensors");
    model(0, device).save(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone();
    fs::write(&path, serialize(SafeTensors::deserialize(&bytes).unwrap().tensors(), metadata).unwrap()).unwrap();
    let target = model(5, device);
    target.load(&path).unwrap();
    assert_eq!(snapshot(&target), snapshot(&model(0, device)));
}

fn version_1_files_load_without_one(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let (weight, velocity) = (1.0_f32.to_le_bytes(), 2.0_f32.to_le_bytes());
    let tensors = [("0", &weight), ("optimizer.velocity.0", &velocity)];
    let tensors = tensors.map(|(name, bytes)| (name, TensorView::new(Dtype::F32, vec![1], bytes).unwrap()));
    let metadata = [
        ("format", "pt"),
        ("ebbtide_format_version", "1"),
        ("optimizer", "SGD"),
        ("optimizer_format_version", "1"),
        ("optimizer.steps.0", "7"),
    ];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value.to_owned())));
    fs::write(&path, serialize(tensors, Some(metadata)).unwrap()).unwrap();

    let mut net = (Param::new(random([1], 0, device)), Dropout::new(0.5, &mut Init::new(device, 0)));
    let mut optimizer = Sgd::new(0.25).momentum(0.5);
    optimizer.load(&net, &Weights::open(&path).unwrap()).unwrap();
    let gradients = net.0.tensor().backward().unwrap();
    optimizer.step(&mut net, gradients).unwrap();
    assert_eq!(snapshot(&net), [[0.5]]);
}
