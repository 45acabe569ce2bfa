use std::fs;

use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::support::{random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        a_loaded_optimizer_takes_the_same_steps,
        dropout_goes_on_with_its_draws,
        a_file_that_does_not_fit_changes_nothing
    ]
}

/// A weight that lies channels-last, under two names, and one that joins late.
fn model(seed: u64, device: &Device) -> [Param; 3] {
    let tied = Param::new(random([3, 5, 3, 3], seed, device).channels_last());
    [tied.clone(), tied, Param::new(random([4], seed + 1, device))]
}

fn train(optimizer: &mut dyn Optimizer, model: &mut [Param; 3], steps: std::ops::Range<usize>) {
    for step in steps {
        let used = &model[..if step == 0 { 2 } else { 3 }];
        let loss = used.iter().map(|param| (param.tensor() * param.tensor()).sum_all()).reduce(|a, b| a + b);
        optimizer.step(model, loss.unwrap().backward().unwrap()).unwrap();
    }
}

fn a_loaded_optimizer_takes_the_same_steps(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let makers: [fn() -> Box<dyn Optimizer>; 3] =
        [|| Box::new(AdamW::new(0.1)), || Box::new(Sgd::new(0.1).momentum(0.9)), || Box::new(Sgd::new(0.1))];
    for (make, stop) in makers.into_iter().flat_map(|make| [0, 1, 2].map(|stop| (make, stop))) {
        let (mut first, mut straight) = (make(), model(0, device));
        train(&mut *first, &mut straight, 0..stop);
        first.save(&straight, path.to_str().unwrap(), &[("note", "kept")]).unwrap();
        train(&mut *first, &mut straight, stop..4);

        let (mut second, mut resumed, file) = (make(), model(5, device), Weights::open(&path).unwrap());
        train(&mut *second, &mut resumed, 0..3);
        second.load(&resumed, &file).unwrap();
        train(&mut *second, &mut resumed, stop..4);
        assert_eq!((snapshot(&resumed), file.metadata("note")), (snapshot(&straight), Some("kept")));
    }
}

fn dropout_goes_on_with_its_draws(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let new = |seed| {
        let init = &mut Init::new(device, seed);
        [Dropout::new(0.5, init), Dropout::new(0.5, init)]
    };
    let masks = |net: &[Dropout; 2]| net.each_ref().map(|it| read(&it.forward(Tensor::ones([64], DType::F32, device))));
    let (straight, resumed) = (new(0), new(1));
    let first = masks(&straight);
    Sgd::new(0.1).save(&straight, &path, &[]).unwrap();
    Sgd::new(0.1).load(&resumed, &Weights::open(&path).unwrap()).unwrap();
    let second = masks(&straight);
    assert!(masks(&resumed) == second && second != first && second[0] != second[1]);
}

fn a_file_that_does_not_fit_changes_nothing(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let refused = |optimizer: &mut dyn Optimizer, cause: &str| {
        let target = model(5, device);
        let message = optimizer.load(&target, &Weights::open(&path).unwrap()).unwrap_err().to_string();
        assert!(message.contains("state.safetensors") && message.contains(cause), "{message}");
        assert_eq!(snapshot(&target), snapshot(&model(5, device)));
    };
    let (mut sgd, mut saved) = (Sgd::new(0.1).momentum(0.9), model(0, device));
    saved.save(&path).unwrap();
    refused(&mut sgd, "no optimiser state");

    train(&mut sgd, &mut saved, 0..2);
    sgd.save(&saved, &path, &[]).unwrap();
    refused(&mut AdamW::new(0.1), "the state of SGD, not of AdamW");
    refused(&mut Sgd::new(0.1), "unexpected: optimizer.velocity.0");

    // Without its checksums, which would speak first.
    let mut sound = fs::read(&path).unwrap();
    let key = sound.windows(9).position(|text| text == b"checksums").unwrap();
    sound[key] = b'_';
    for (entry, wrong, cause) in
        [(r#"optimizer_format_version":""#, b'2', "version is 2"), (r#"optimizer.steps.0":""#, b'x', "no count")]
    {
        let mut bytes = sound.clone();
        bytes[sound.windows(entry.len()).position(|text| text == entry.as_bytes()).unwrap() + entry.len()] = wrong;
        fs::write(&path, bytes).unwrap();
        refused(&mut sgd, cause);
    }
}
