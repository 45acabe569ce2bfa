//! MobileNetV3 as a classifier. The model and the images come from seeds, so a fixture need not hold them.

use std::collections::BTreeMap;

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, Result};
use ebbtide_nn::{Init, Module};
use ebbtide_vision::MobileNetV3;

use crate::scene::vary_constants;

/// With norms that can train, and images whose sides leave something over at every stride.
pub fn model_and_images(device: &Device) -> Result<(MobileNetV3, Tensor)> {
    let init = &mut Init::new(device, 3);
    // The weights that start beside frozen norms carry the image to the last layer in evaluation too.
    let source = MobileNetV3::with_frozen_norms(init).with_classifier(1000, init);
    vary_constants(&source, init)?;
    let model = MobileNetV3::new(init).with_classifier(1000, init);
    for ((_, param), (_, source)) in model.parameters().into_iter().zip(source.parameters()) {
        param.set(source.tensor().detach())?;
    }
    Ok((model, init.normal([3, 3, 67, 99], 2.0)))
}

/// Its maps, its logits and each layer's gradients, in evaluation and in training, and then its running statistics.
/// The logits of training are left out, for their dropout.
pub fn results(mut model: MobileNetV3, images: &Tensor) -> Result<BTreeMap<String, Vec<f32>>> {
    let mut results = BTreeMap::<_, Vec<f32>>::new();
    let mut append = |name: String, values: &Tensor| -> Result<()> {
        results.entry(format!("mobilenet.{name}")).or_default().extend(values.to_vec::<f32>()?);
        Ok(())
    };
    for (mode, training) in [("eval", false), ("train", true)] {
        model.set_training(training);
        let mut outputs = model.features(images.clone()).to_vec();
        outputs.extend((!training).then(|| model.forward(images.clone())));
        outputs.iter().enumerate().try_for_each(|(index, output)| append(format!("output.{mode}.{index}"), output))?;
        let loss = outputs.into_iter().map(|output| output.tanh().mean_all()).reduce(|a, b| a + b);
        let gradients = loss.expect("there are outputs").backward()?;
        for (name, param) in model.parameters() {
            let layer = name.split('.').take(2).collect::<Vec<_>>().join(".");
            gradients.get(&param).map_or(Ok(()), |gradient| append(format!("gradient.{mode}.{layer}"), gradient))?;
        }
    }
    for (_, param) in model.parameters().into_iter().filter(|(_, param)| param.is_state()) {
        append("output.statistics".into(), &param.tensor())?;
    }
    Ok(results)
}
