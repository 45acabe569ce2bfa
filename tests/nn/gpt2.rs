//! A tiny GPT-2 against values from PyTorch. `scripts/compare_published.py --write-fixture` renews them.

use std::{fs, path::PathBuf};

use ebbtide::{
    language::{Gpt2, Gpt2Config},
    nn::Weights,
    prelude::*,
};
use ebbtide_parity::Arrays;
use ebbtide_testing::{Case, assert_close, cases, relative_distance, tolerance};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_panics, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        it_computes_what_transformers_does,
        it_runs_on_16_bit_weights,
        its_own_file_comes_back,
        it_publishes_the_file_that_transformers_wrote,
        publishing_copies_one_weight_at_a_time,
        a_config_that_it_cannot_follow_is_refused,
        tokens_that_do_not_fit_panic,
        a_budget_changes_no_gradient,
    ]
}

fn write(folder: &TempDir, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    path
}

fn tiny(device: &Device) -> Gpt2 {
    let folder = tempdir().unwrap();
    let config = Gpt2Config::open(write(&folder, "config", include_bytes!("fixtures/gpt2/config.json"))).unwrap();
    let model = Gpt2::new(config, &mut Init::new(device, 0));
    model.load_published(write(&folder, "weights", include_bytes!("fixtures/gpt2/model.safetensors"))).unwrap();
    model
}

fn it_computes_what_transformers_does(device: &Device) {
    let (model, expected) = (tiny(device), Arrays::parse(include_bytes!("fixtures/gpt2/results.safetensors")).unwrap());
    let [tokens, targets] = ["tokens", "targets"].map(|name| expected.tensor::<i32>(name, device));
    for (dtype, gradients_within) in [(DType::F32, 1e-4), (DType::BF16, 5e-2), (DType::F16, 1e-2)] {
        let logits = model.logits(tokens.clone(), dtype);
        assert_eq!(logits.dtype(), dtype);
        assert_close(&logits, &expected.get("gpt2.logits"), 2.0 * tolerance(dtype));
        let loss = model.loss(tokens.clone(), targets.clone(), dtype);
        assert_close(&loss, &expected.get("gpt2.loss"), tolerance(dtype));
        let gradients = loss.backward().unwrap();
        for (name, param) in model.parameters().into_iter().filter(|(name, _)| name != "lm_head.weight") {
            let ours = read(gradients.get(&param).unwrap());
            let distance = relative_distance(&ours, &expected.get(&format!("gpt2.gradient.{name}")));
            assert!(distance < gradients_within, "the gradient of {name} in {dtype} is off by {distance}");
        }
    }
}

fn it_runs_on_16_bit_weights(device: &Device) {
    let (model, tokens) = (tiny(device), Tensor::arange(0..8, DType::I32, device).reshape([1, 8]));
    let expected = read(&model.logits(tokens.clone(), DType::F32));
    model.freeze_as(DType::BF16).unwrap();
    assert_close(&model.logits(tokens, DType::BF16), &expected, 2.0 * tolerance(DType::BF16));
}

fn its_own_file_comes_back(device: &Device) {
    let (model, folder) = (tiny(device), tempdir().unwrap());
    let (other, path) = (Gpt2::new(model.config(), &mut Init::new(device, 1)), folder.path().join("own"));
    model.save(&path).unwrap();
    assert!(other.load_published(&path).unwrap_err().to_string().contains("misshapen"));
    other.load(&path).unwrap();
    assert_eq!(snapshot(&other), snapshot(&model));
}

fn it_publishes_the_file_that_transformers_wrote(device: &Device) {
    let folder = tempdir().unwrap();
    let paths =
        [folder.path().join("ours"), write(&folder, "theirs", include_bytes!("fixtures/gpt2/model.safetensors"))];
    tiny(device).save_published(&paths[0]).unwrap();
    let [ours, theirs] = paths.map(|path| Weights::open(path).unwrap());
    assert_eq!(Vec::from_iter(ours.names()), Vec::from_iter(theirs.names()));
    for name in theirs.names() {
        assert_eq!(ours.shape(name), theirs.shape(name), "{name}");
        assert_eq!(ours.floats(name).unwrap(), theirs.floats(name).unwrap(), "{name}");
    }
}

fn publishing_copies_one_weight_at_a_time(device: &Device) {
    let (model, folder) = (tiny(device), tempdir().unwrap());
    let largest = model.parameters().iter().map(|(_, param)| 4 * param.tensor().count()).max().unwrap();
    device.reset_peak();
    model.save_published(folder.path().join("ours")).unwrap();
    let stats = device.memory_stats();
    assert!(stats.peak_allocated.0 - stats.allocated.0 <= largest.next_multiple_of(256), "{stats}");
}

fn a_config_that_it_cannot_follow_is_refused(_: &Device) {
    let folder = tempdir().unwrap();
    assert_eq!(Gpt2Config::open(write(&folder, "config", "{}")).unwrap(), Gpt2Config::small());
    for (text, cause) in [
        ("[]", "no JSON object"),
        (r#"{"model_type": "bert"}"#, "`model_type` is \"bert\""),
        (r#"{"activation_function": "relu"}"#, "`activation_function`"),
        (r#"{"n_inner": 100}"#, "supports only 3072"),
        (r#"{"n_head": 0}"#, "`n_head` is 0"),
        (r#"{"n_head": 7}"#, "7 heads do not divide"),
        (r#"{"layer_norm_epsilon": -1}"#, "`layer_norm_epsilon`"),
    ] {
        let error = Gpt2Config::open(write(&folder, "config", text)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn tokens_that_do_not_fit_panic(device: &Device) {
    let (model, tokens) = (tiny(device), |length| Tensor::zeros([1, length], DType::I32, device));
    assert_panics("S at most 16", || model.logits(tokens(17), DType::F32));
    assert_panics("target for each", || model.loss(tokens(4), tokens(3), DType::F32));
}

fn a_budget_changes_no_gradient(device: &Device) {
    let mut config = Gpt2Config::small();
    (config.vocabulary, config.context, config.width, config.layers, config.heads) = (1100, 32, 32, 6, 2);
    let model = Gpt2::new(config, &mut Init::new(device, 0));
    // No token repeats, since a GPU adds the gradients of repeats in any order.
    let [tokens, targets] = [0..1024, 1..1025].map(|range| Tensor::arange(range, DType::I32, device).reshape([32, 32]));
    let step = || {
        let gradients = model.loss(tokens.clone(), targets.clone(), DType::F32).backward().unwrap();
        model.parameters().iter().map(|(_, param)| read(gradients.get(param).unwrap())).collect::<Vec<_>>()
    };
    let plain = step();
    // A GPU's peak is mostly its workspaces, so the budget takes away a share of the activations: 16 a block.
    let activations = config.layers * 16 * tokens.count() * config.width * size_of::<f32>();
    let budget = Bytes(device.memory_stats().peak_allocated.0 - activations / 2);
    device.set_budget(budget).unwrap();
    device.reset_peak();
    assert!(step() == plain);
    assert!(device.memory_stats().peak_allocated <= budget);
}
