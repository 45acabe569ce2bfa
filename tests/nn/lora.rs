use std::fs;

use ebbtide::{
    nn::{
        Weights,
        lora::{self, LoraOptions},
    },
    prelude::*,
};
use ebbtide_testing::{Case, assert_values_close, cases, tolerance};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{assert_fails, names, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        only_the_adapters_train,
        targets_are_whole_names,
        adapters_come_back_alone,
        merging_keeps_the_function,
        an_adapter_that_does_not_fit_changes_nothing,
    ]
}

#[derive(Module)]
struct Net {
    #[module(name = "mlp.up_proj")]
    up: Linear,
    head: Linear,
}

impl Net {
    fn new(dtype: DType, device: &Device) -> Self {
        let init = &mut Init::new(device, 0).dtype(dtype);
        Self { up: Linear::new(5, 6, init), head: Linear::new(6, 3, init) }
    }

    fn forward(&self, device: &Device) -> Tensor {
        self.head.forward(self.up.forward_with(random([4, 5], 0, device), Epilogue::new().relu()))
    }

    fn adapt(&self, options: LoraOptions, device: &Device) -> ebbtide::Result<()> {
        lora::add(self, &options, &mut Init::new(device, 1).dtype(DType::BF16))
    }

    fn trained(dtype: DType, options: LoraOptions, device: &Device) -> Self {
        let (mut net, mut optimizer) = (Self::new(dtype, device), AdamW::new(0.05));
        net.adapt(options, device).unwrap();
        for _ in 0..3 {
            let gradients = net.forward(device).exp().mean_all().backward().unwrap();
            optimizer.step(&mut net, gradients).unwrap();
        }
        net
    }
}

fn only_the_adapters_train(device: &Device) {
    let fresh = Net::new(DType::BF16, device);
    let plain = read(&fresh.forward(device));
    fresh.adapt(LoraOptions::new(2), device).unwrap();
    assert_values_close(&read(&fresh.forward(device)), &plain, tolerance(DType::F32));
    let trained = Net::trained(DType::BF16, LoraOptions::new(2), device);
    assert_eq!(names(&trained).len(), 8);
    for (name, (before, after)) in names(&trained).iter().zip(snapshot(&fresh).iter().zip(&snapshot(&trained))) {
        assert_eq!(before != after, name.contains("lora_"), "{name}");
    }
}

fn targets_are_whole_names(device: &Device) {
    let net = Net::new(DType::F32, device);
    assert_fails(net.adapt(LoraOptions::new(2).targets(["head", "proj"]), device), &["no Linear named `proj`"]);
    assert_fails(net.adapt(LoraOptions::new(2).targets([""; 0]), device), &["no Linear to adapt"]);
    assert_eq!(names(&net.without_frozen()), names(&Net::new(DType::F32, device)));
    net.adapt(LoraOptions::new(2).targets(["up_proj"]), device).unwrap();
    assert_eq!(names(&net.without_frozen()), ["mlp.up_proj.lora_A.weight", "mlp.up_proj.lora_B.weight"]);
    assert_fails(net.adapt(LoraOptions::new(2), device), &["`mlp.up_proj` has an adapter already"]);
}

fn adapters_come_back_alone(device: &Device) {
    let (folder, options) = (tempdir().unwrap(), LoraOptions::new(2).alpha(3.0).targets(["head"]));
    assert_fails(lora::save(&Net::new(DType::F32, device), &folder, ""), &["no adapters"]);
    let net = Net::trained(DType::F32, options, device);
    lora::save(&net, &folder, "lab/net").unwrap();
    let file = Weights::open(folder.path().join("adapter_model.safetensors")).unwrap();
    assert_eq!(Vec::from_iter(file.names()), ["A", "B"].map(|it| format!("base_model.model.head.lora_{it}.weight")));
    for other in [Net::new(DType::F32, device), Net::trained(DType::F32, LoraOptions::new(4), device)] {
        lora::load(&other, &folder).unwrap();
        assert_eq!(read(&other.forward(device)), read(&net.forward(device)));
        assert_eq!(names(&other.without_frozen()), names(&net.without_frozen()));
    }
}

fn merging_keeps_the_function(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        let net = Net::trained(dtype, LoraOptions::new(2), device);
        let adapted = read(&net.forward(device));
        lora::merge(&net).unwrap();
        assert_eq!(names(&net), names(&Net::new(dtype, device)));
        assert_values_close(&read(&net.forward(device)), &adapted, tolerance(dtype));
    }
    let init = &mut Init::new(device, 0);
    let table = Embedding::new(3, 2, init);
    let tied = (table.tied_output(), table);
    lora::add(&tied, &LoraOptions::new(1), init).unwrap();
    assert_fails(lora::merge(&tied), &["`0` has a tied weight"]);
}

fn an_adapter_that_does_not_fit_changes_nothing(device: &Device) {
    let (folder, net) = (tempdir().unwrap(), Net::new(DType::F32, device));
    assert_fails(lora::load(&net, &folder), &["adapter_config.json"]);
    lora::save(&Net::trained(DType::F32, LoraOptions::new(2), device), &folder, "").unwrap();
    assert_fails(lora::load(&net.head, &folder), &["no adapter for any Linear"]);
    let path = folder.path().join("adapter_config.json");
    let sound: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for (key, value, cause) in [
        ("r", json!(3), "misshapen"),
        ("r", json!(1 << 30), "no count from 1 to 4096"),
        ("lora_alpha", json!(1e300), "`lora_alpha`"),
        ("peft_type", json!("IA3"), "`peft_type`"),
        ("use_dora", json!(true), "`use_dora` is true"),
        ("bias", json!("all"), "`bias`"),
        ("alpha_pattern", json!({"head": 1}), "`alpha_pattern`"),
        ("init_lora_weights", json!("pissa"), "`init_lora_weights`"),
    ] {
        let mut config = sound.clone();
        config[key] = value;
        fs::write(&path, config.to_string()).unwrap();
        assert_fails(lora::load(&net, &folder), &[cause]);
        assert_eq!(names(&net.without_frozen()), names(&Net::new(DType::F32, device)));
    }
}
