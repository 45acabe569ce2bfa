//! What a state dict of torchvision's leaves unsaid, and how its names have changed.

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::Result;
use ebbtide_nn::Weights;

use super::{MAX_CHANNELS, MAX_CLASSES};
use crate::{Backbone, Depth, MaskRcnnOptions, Variant, ops::weights::EPS};

const STEM: &str = "backbone.body.conv1.weight";
const MOBILENET_STEM: &str = "backbone.body.0.0.weight";
const CLASSIFIER: &str = "roi_heads.box_predictor.cls_score.weight";

/// Picks the model out of a checkpoint that nests it, as under `model.` or `module.`, and renews its names. Also says
/// whether any were the older ones.
pub(super) fn under_current_names(weights: Weights) -> Result<(Weights, bool), String> {
    // Beside the model there may be an average of it, whose key is the longer one: `model_ema`.
    let prefixes = weights.names().filter_map(|name| name.strip_suffix(STEM).or(name.strip_suffix(MOBILENET_STEM)));
    let prefix = prefixes.min_by_key(|prefix| prefix.len());
    let Some(prefix) = prefix.map(String::from) else {
        let hint = match weights.names().next() {
            _ if weights.shape("layer1.0.conv1.weight").is_some() => "It is a ResNet, which can be a backbone".into(),
            _ if weights.shape("features.1.block.0.0.weight").is_some() => {
                "It is a MobileNet, which can be a backbone".into()
            }
            Some(first) => format!("Its first tensor is `{first}`"),
            None => "It holds no tensors".into(),
        };
        return Err(format!("it is no Mask R-CNN of ebbtide's or torchvision's: it lacks `{STEM}`. {hint}"));
    };
    let mut had_older_names = false;
    let weights = weights.filter(|name| name.starts_with(&prefix)).rename(|name| {
        let name = &name[prefix.len()..];
        current_name(name).inspect(|_| had_older_names = true).unwrap_or_else(|| name.to_owned())
    });
    Ok((weights, had_older_names))
}

/// Torchvision came to wrap these convolutions in sequences.
fn current_name(older: &str) -> Option<String> {
    let (layer, tensor) = older.rsplit_once('.')?;
    let number_after = |prefix| layer.strip_prefix(prefix)?.parse::<usize>().ok();
    if layer == "rpn.head.conv" {
        Some(format!("{layer}.0.0.{tensor}"))
    } else if let Some(number) = number_after("roi_heads.mask_head.mask_fcn") {
        Some(format!("roi_heads.mask_head.{}.0.{tensor}", number.checked_sub(1)?))
    } else {
        let level = number_after("backbone.fpn.inner_blocks.").or_else(|| number_after("backbone.fpn.layer_blocks."));
        level.map(|_| format!("{layer}.0.{tensor}"))
    }
}

/// The variant, the backbone, the channels and the number of classes, from the tensors' names and shapes.
pub(super) fn architecture(weights: &Weights) -> Result<MaskRcnnOptions, String> {
    let has = |name| weights.shape(name).is_some();
    let variant = if has("rpn.head.conv.1.0.weight") { Variant::V2 } else { Variant::V1 };
    if !has("roi_heads.mask_predictor.mask_fcn_logits.weight") {
        return Err("it has no mask head: it is another kind of detector, such as Faster R-CNN".into());
    }
    let Some(&[outputs, width]) = weights.shape(CLASSIFIER) else {
        return Err(format!("it lacks the matrix `{CLASSIFIER}`"));
    };
    let (classes, channels) = (outputs.saturating_sub(1), width / 4);
    if !(1..=MAX_CLASSES).contains(&classes) {
        return Err(format!("it has {classes} classes, and a model has 1 to {MAX_CLASSES}"));
    }
    if !(8..=MAX_CHANNELS).contains(&channels) || !width.is_multiple_of(32) {
        return Err(format!("its box head is {width} wide, not a multiple of 32 up to {}", 4 * MAX_CHANNELS));
    }
    let backbone = if has(MOBILENET_STEM) {
        Backbone::MobileNetV3
    } else if has("backbone.body.layer3.6.conv1.weight") {
        return Err("its backbone is deeper than ResNet-50, the deepest that ebbtide has".into());
    } else if has("backbone.body.layer1.0.conv3.weight") {
        Depth::ResNet50.into()
    } else if has("backbone.body.layer1.2.conv1.weight") {
        Depth::ResNet34.into()
    } else {
        Depth::ResNet18.into()
    };
    Ok(MaskRcnnOptions::new(classes).variant(variant).backbone(backbone).channels(channels))
}

/// The published COCO file was trained with norms that add nothing to the variance. Scaling each norm's weight gives
/// the same function under the usual eps, here and wherever the model is loaded later.
pub(super) fn make_up_for_eps(weights: &Weights, parameters: &[(String, Param)]) -> Result<()> {
    for (name, param) in parameters {
        let variance = name.strip_suffix("weight").map(|norm| format!("{norm}running_var"));
        let Some(variance) = variance.filter(|variance| weights.shape(variance).is_some()) else { continue };
        let scale = |(weight, variance): (f32, f32)| match f64::from(variance) {
            variance if variance > 0.0 => (f64::from(weight) * (1.0 + f64::from(EPS) / variance).sqrt()) as f32,
            _ => weight,
        };
        let scaled: Vec<_> = weights.floats(name)?.into_iter().zip(weights.floats(&variance)?).map(scale).collect();
        param.set(Tensor::from_slice(&scaled, [scaled.len()], param.tensor().device()))?;
    }
    Ok(())
}
