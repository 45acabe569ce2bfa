//! The step of `bench --inference`.

use ebbtide::{
    Result,
    prelude::*,
    vision::{Image, MaskRcnn},
};

use super::Outcome;
use crate::workload::{CLASSES, Workload};

/// Detects in one random image that is already on the device, and pastes each mask at the image's scale on the host.
pub fn step(workload: &Workload, device: &Device) -> Result<impl FnMut() -> Result<Outcome>> {
    let mut init = Init::new(device, 0);
    let model = MaskRcnn::new(workload.options(), &mut init);
    // Random weights find nothing, so one class is raised over the score threshold.
    let parameters = model.parameters();
    let (_, bias) = parameters.iter().find(|(name, _)| name.ends_with("cls_score.bias")).expect("the model has it");
    let mut values = bias.tensor().to_vec::<f32>()?;
    values[1] = 5.0;
    bias.set(Tensor::from_slice(&values, [CLASSES + 1], device))?;

    let images =
        [Image::new("noise", Tensor::uniform([3, workload.size, workload.size], 0.0, 1.0, init.generator(), device))];
    Ok(move || {
        let masks: Vec<_> = model.detect(&images)?[0].iter().map(|detection| detection.mask()).collect();
        Ok(Outcome::Detected { detections: std::hint::black_box(masks).len() })
    })
}
