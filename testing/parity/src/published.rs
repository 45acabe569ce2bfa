//! ebbtide's side of `scripts/compare_published.py`.

use std::path::Path;

use ebbtide_autograd::no_grad;
use ebbtide_device::{DType, Device, Result};
use ebbtide_language::{Gpt2, Gpt2Config};
use ebbtide_nn::{Init, Module};
use ebbtide_parity::Arrays;
use ebbtide_vision::{Depth, ResNet};

/// Reads the two models and their inputs from `folder`, and writes our results there.
pub fn run(folder: &Path, device: &Device) -> Result<()> {
    let (given, mut results) = (Arrays::read(&folder.join("given.safetensors"))?, Arrays::default());
    let init = &mut Init::new(device, 0);

    let gpt2 = Gpt2::new(Gpt2Config::open(folder.join("gpt2/config.json"))?, init);
    gpt2.load_published(folder.join("gpt2/model.safetensors"))?;
    let [tokens, targets] = ["tokens", "targets"].map(|name| given.tensor::<i32>(name, device));
    results.insert_tensor("gpt2.logits", &no_grad(|| gpt2.logits(tokens.clone(), DType::F32)))?;
    let loss = gpt2.loss(tokens, targets, DType::F32);
    results.insert_tensor("gpt2.loss", &loss)?;
    let mut gradients = loss.backward()?;
    for (name, param) in gpt2.parameters() {
        // A tied weight's gradient goes under its first name.
        if let Some(gradient) = gradients.remove(&param) {
            results.insert_tensor(format!("gpt2.gradient.{name}"), &gradient)?;
        }
    }

    let mut resnet = ResNet::new(Depth::ResNet18, init).with_classifier(1000, init);
    resnet.load(folder.join("resnet18.safetensors"))?;
    resnet.set_training(false);
    let logits = no_grad(|| resnet.forward(given.tensor::<f32>("images", device)));
    results.insert_tensor("resnet18.logits", &logits)?;
    results.insert_tensor("resnet18.loss", &logits.cross_entropy(given.tensor::<i32>("labels", device)))?;
    results.write(&folder.join("results.safetensors"))
}
