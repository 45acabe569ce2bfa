//! A tiny Llama against values from transformers and peft. `scripts/compare_llama.py --write-fixture` renews them.

use std::fs;

use ebbtide::{
    language::{GenerateOptions, Llama, LlamaConfig, RopeScaling},
    nn::{Weights, lora},
    prelude::*,
};
use ebbtide_parity::Arrays;
use ebbtide_testing::{Case, assert_close, cases, relative_distance, tolerance};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir, tempdir};

use crate::support::{assert_fails, names, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        it_computes_what_transformers_does,
        it_computes_what_peft_does,
        it_writes_what_transformers_does_and_stops,
        sampling_follows_the_softmax,
        it_publishes_the_tensors_that_transformers_does,
        both_forms_of_config_are_read,
        a_config_that_it_cannot_follow_is_refused,
        eight_billion_weights_are_built_in_their_own_room,
    ]
}

/// The files are built in, so that the test runs on another machine too.
fn fixture() -> TempDir {
    let folder = tempdir().unwrap();
    macro_rules! copy {
        ($($name:literal),*) => {
            $(fs::write(folder.path().join($name), include_bytes!(concat!("fixtures/llama/", $name))).unwrap();)*
        };
    }
    copy!("config.json", "adapter_config.json", "adapter_model.safetensors", "model.safetensors.index.json");
    copy!("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors");
    folder
}

fn expected() -> Arrays {
    Arrays::parse(include_bytes!("fixtures/llama/results.safetensors")).unwrap()
}

fn tiny_with(adjust: impl FnOnce(&mut LlamaConfig), device: &Device) -> Llama {
    let folder = fixture();
    let mut config = LlamaConfig::open(folder.path().join("config.json")).unwrap();
    adjust(&mut config);
    let model = Llama::new(config, &mut Init::new(device, 0));
    model.load_published(&folder).unwrap();
    model
}

fn tiny(device: &Device) -> Llama {
    tiny_with(|_| {}, device)
}

fn open_config(fields: Value) -> ebbtide::Result<LlamaConfig> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, fields.to_string()).unwrap();
    LlamaConfig::open(&file)
}

fn it_computes_what_transformers_does(device: &Device) {
    let (mut model, expected) = (tiny(device), expected());
    let [tokens, targets] = ["tokens", "targets"].map(|name| expected.tensor::<i32>(name, device));
    for (dtype, gradients_within, checkpointed) in
        [(DType::F32, 1e-4, false), (DType::F32, 1e-4, true), (DType::BF16, 5e-2, false), (DType::F16, 1e-2, false)]
    {
        model.set_checkpointed(checkpointed);
        assert_close(&model.logits(tokens.clone(), dtype), &expected.get("logits"), 2.0 * tolerance(dtype));
        let loss = model.loss(tokens.clone(), targets.clone(), dtype);
        assert_close(&loss, &expected.get("loss"), tolerance(dtype));
        let gradients = loss.backward().unwrap();
        for (name, param) in model.parameters() {
            let ours = read(gradients.get(&param).unwrap());
            let distance = relative_distance(&ours, &expected.get(&format!("gradient.{name}")));
            assert!(distance < gradients_within, "the gradient of {name} in {dtype} is off by {distance}");
        }
    }
}

fn it_computes_what_peft_does(device: &Device) {
    let (model, expected, folder) = (tiny(device), expected(), tempdir().unwrap());
    let check = |model: &Llama| {
        let logits = model.logits(expected.tensor::<i32>("tokens", device), DType::F32);
        assert_close(&logits, &expected.get("adapter.logits"), 2.0 * tolerance(DType::F32));
    };
    lora::load(&model, fixture()).unwrap();
    check(&model);
    lora::save(&model, &folder, "").unwrap();
    let other = tiny(device);
    lora::load(&other, &folder).unwrap();
    check(&other);
    assert_fails(model.save_published(&folder), &["has adapters"]);
    lora::merge(&model).unwrap();
    check(&model);
}

fn it_writes_what_transformers_does_and_stops(device: &Device) {
    let [prompt, written] = ["prompt", "written"].map(|name| expected().get::<i32>(name));
    let write = |model: Llama, prompt| model.generate(prompt, DType::F32, GenerateOptions::new(written.len()));
    assert_eq!(write(tiny(device), &prompt).unwrap(), written);
    let end = written.iter().position(|&token| token == written[4]).unwrap();
    let ending = tiny_with(|config| config.end_tokens = vec![-1, written[4]], device);
    assert_eq!(write(ending, &prompt).unwrap(), written[..=end]);
    assert_eq!(write(tiny_with(|config| config.context = prompt.len() + 2, device), &prompt).unwrap(), written[..2]);
    assert_fails(write(tiny(device), &[]), &["0 tokens"]);
    assert_fails(write(tiny(device), &[0; 64]), &["takes 1 to 63"]);
    assert_fails(write(tiny(device), &[67]), &["67"]);
    let diverged = tiny(device);
    let (_, head) = diverged.parameters().pop().unwrap();
    head.set(head.tensor() * f32::NAN).unwrap();
    assert_fails(write(diverged, &prompt), &["logit of NaN"]);
}

fn sampling_follows_the_softmax(device: &Device) {
    const DRAWS: u64 = 400;
    let (model, temperature) = (tiny(device), 0.3);
    let chances = read(&(model.logits(Tensor::from_slice(&[5], [1, 1], device), DType::F32) / temperature).softmax(2));
    let mut counts = vec![0.0; chances.len()];
    for seed in 0..DRAWS {
        let written = model.generate(&[5], DType::F32, GenerateOptions::new(1).sample(temperature, seed)).unwrap();
        counts[written[0] as usize] += 1.0;
    }
    for (count, chance) in counts.into_iter().zip(chances) {
        let mean = chance * DRAWS as f32;
        assert!((count - mean).abs() < 4.0 * (mean * (1.0 - chance)).sqrt() + 2.0, "{count} draws for {mean}");
    }
}

fn it_publishes_the_tensors_that_transformers_does(device: &Device) {
    let (model, folder) = (tiny(device), tempdir().unwrap());
    model.save_published(&folder).unwrap();
    let [ours, theirs] = [&folder, &fixture()].map(|folder| Weights::open(folder).unwrap());
    assert!(ours.names().eq(theirs.names()));
    assert!(theirs.names().all(|name| ours.floats(name).unwrap() == theirs.floats(name).unwrap()));

    let mut config = model.config().clone();
    config.tied = true;
    let [tied, other] = [0, 1].map(|seed| Llama::new(config.clone(), &mut Init::new(device, seed)));
    tied.save_published(&folder).unwrap();
    assert_eq!(Weights::open(&folder).unwrap().names().len(), names(&tied).len() - 1);
    other.load_published(&folder).unwrap();
    assert_eq!(snapshot(&other), snapshot(&tied));
}

fn both_forms_of_config_are_read(_: &Device) {
    assert_eq!(open_config(json!({"rope_scaling": null})).unwrap(), LlamaConfig::default());
    let mut rope = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    let older = open_config(json!({"rope_theta": 500_000, "rope_scaling": rope, "eos_token_id": [7, 9]})).unwrap();
    let scaling =
        RopeScaling { factor: 32.0, low_frequency_factor: 1.0, high_frequency_factor: 4.0, original_context: 8192 };
    assert_eq!((older.rope_theta, older.rope_scaling, &older.end_tokens[..]), (5e5, Some(scaling), &[7, 9][..]));
    rope["rope_theta"] = json!(5e5);
    assert_eq!(open_config(json!({"rope_parameters": rope, "eos_token_id": [7, 9]})).unwrap(), older);
}

fn a_config_that_it_cannot_follow_is_refused(_: &Device) {
    for (fields, cause) in [
        (json!({"model_type": "qwen2"}), "`model_type` is \"qwen2\""),
        (json!({"attention_bias": true}), "`attention_bias`"),
        (json!({"quantization_config": {"bits": 4}}), "quantised"),
        (json!({"rope_scaling": {"type": "linear", "factor": 2}}), "`type` is \"linear\""),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), "needs a `factor`"),
        (json!({"rope_theta": 0}), "`rope_theta` is 0"),
        (json!({"num_key_value_heads": 5}), "5 heads of keys do not divide 32"),
        (json!({"head_dim": 7}), "even size"),
        (json!({"hidden_size": 8}), "32 heads of 0 features"),
        (json!({"num_hidden_layers": 100_000}), "limit of 1024"),
        (json!({"eos_token_id": "end"}), "`eos_token_id`"),
    ] {
        assert_fails(open_config(fields), &[cause]);
    }
}

fn eight_billion_weights_are_built_in_their_own_room(_: &Device) {
    let sizes = json!({"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8});
    let device = Device::dry();
    let model = Llama::new(open_config(sizes).unwrap(), &mut Init::new(&device, 0).dtype(DType::BF16));
    let count: usize = model.parameters().iter().map(|(_, param)| param.tensor().count()).sum();
    assert_eq!(count, 8_030_261_248);
    assert!(device.memory_stats().peak_allocated < Bytes(2 * count + (1 << 20)));
}
