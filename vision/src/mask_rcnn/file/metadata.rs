//! What a model's file says beside its weights.

use ebbtide_nn::Weights;
use ebbtide_vision_data::{COCO_DETECTIONS, Contrast, Resize, Tiling};
use serde_json::json;

use crate::{
    MaskRcnnOptions, Variant,
    mask_rcnn::framing::{IMAGENET_MEAN, IMAGENET_STD},
    ops::boxes::MAX_KEPT,
};

const KIND: &str = "mask_rcnn";
/// The newest that this ebbtide reads. A file gets the oldest that describes it, so that older readers still open it.
const VERSION: u32 = 2;
const LONGEST_SIDE: usize = 16_384;

pub(super) fn of(options: &MaskRcnnOptions, classes: &[String]) -> Vec<(&'static str, String)> {
    let MaskRcnnOptions { backbone, channels, resize, contrast, most_detections, .. } = *options;
    let mut metadata = vec![
        ("model", KIND.to_owned()),
        ("model_version", version(options).to_string()),
        ("classes", json!(classes).to_string()),
        ("backbone", backbone.name()),
        ("channels", channels.to_string()),
        ("min_size", resize.shorter.to_string()),
        ("max_size", resize.longest.to_string()),
        ("image_mean", format!("{IMAGENET_MEAN:?}")),
        ("image_std", format!("{IMAGENET_STD:?}")),
    ];
    metadata.extend((options.variant == Variant::V2).then(|| ("variant", "v2".to_owned())));
    metadata.extend((most_detections > COCO_DETECTIONS).then(|| ("max_detections", most_detections.to_string())));
    metadata.extend((contrast != Contrast::default()).then(|| ("contrast", json!(contrast).to_string())));
    metadata.extend(options.tiling.map(|tiling| ("tiling", json!(tiling).to_string())));
    metadata
}

/// It is an error if the file is ours, and of a later version.
pub(super) fn is_ours(weights: &Weights) -> Result<bool, String> {
    if weights.metadata("model") == Some(KIND) { check_version(weights).map(|()| true) } else { Ok(false) }
}

/// Sets the options that the tensors do not show.
pub(super) fn restore(weights: &Weights, options: &mut MaskRcnnOptions) -> Result<(), String> {
    options.resize = preprocessing(weights)?;
    options.tiling = tiling(weights)?;
    options.contrast = contrast(weights)?;
    options.most_detections = most_detections(weights)?;
    Ok(())
}

fn field<'a>(weights: &'a Weights, key: &str) -> Result<&'a str, String> {
    weights.metadata(key).ok_or_else(|| format!("its metadata lacks `{key}`"))
}

/// A reader of version 1 knows only [`Variant::V1`], and no tiles: it would shrink each photo whole.
fn version(options: &MaskRcnnOptions) -> u32 {
    if options.tiling.is_some() || options.variant != Variant::V1 { 2 } else { 1 }
}

fn check_version(weights: &Weights) -> Result<(), String> {
    match field(weights, "model_version")?.parse() {
        Ok(1..=VERSION) => Ok(()),
        Ok(version) => {
            Err(format!("its model version is {version}, and this ebbtide reads 1 to {VERSION}: upgrade it"))
        }
        Err(_) => Err("its `model_version` is no number".into()),
    }
}

fn preprocessing(weights: &Weights) -> Result<Resize, String> {
    for (key, expected) in [("image_mean", IMAGENET_MEAN), ("image_std", IMAGENET_STD)] {
        if serde_json::from_str::<[f32; 3]>(field(weights, key)?).ok() != Some(expected) {
            return Err(format!("its `{key}` is not {expected:?}, the only one that this ebbtide applies"));
        }
    }
    let side = |key| {
        let side = field(weights, key)?.parse().ok().filter(|side| (1..=LONGEST_SIDE).contains(side));
        side.ok_or_else(|| format!("its `{key}` is no number from 1 to {LONGEST_SIDE}"))
    };
    Ok(Resize { shorter: side("min_size")?, longest: side("max_size")? })
}

fn tiling(weights: &Weights) -> Result<Option<Tiling>, String> {
    let Some(text) = weights.metadata("tiling") else { return Ok(None) };
    let tiling = serde_json::from_str::<Tiling>(text).map_err(|cause| cause.to_string());
    let checked = tiling.and_then(|tiling| tiling.check().map(|()| Some(tiling)));
    checked.map_err(|cause| format!("its `tiling` is wrong: {cause}"))
}

fn contrast(weights: &Weights) -> Result<Contrast, String> {
    let Some(text) = weights.metadata("contrast") else { return Ok(Contrast::default()) };
    serde_json::from_str(text).map_err(|cause| format!("its `contrast` is no rule that this ebbtide knows: {cause}"))
}

fn most_detections(weights: &Weights) -> Result<usize, String> {
    let Some(text) = weights.metadata("max_detections") else { return Ok(COCO_DETECTIONS) };
    let most = text.parse().ok().filter(|most| (1..=MAX_KEPT).contains(most));
    most.ok_or_else(|| format!("its `max_detections` is no number from 1 to {MAX_KEPT}"))
}

pub(super) fn class_names(weights: &Weights, count: usize) -> Result<Vec<String>, String> {
    let names: Vec<String> = serde_json::from_str(field(weights, "classes")?)
        .map_err(|cause| format!("its `classes` are no JSON list of names: {cause}"))?;
    if names.len() != count {
        return Err(format!("it names {} classes, and its weights predict {count}", names.len()));
    }
    Ok(names)
}
