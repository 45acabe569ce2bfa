//! Model files: ebbtide's own, and torchvision's state dicts.

use std::{fs, path::Path};

use ebbtide::{
    Result,
    nn::{Visitor, Weights, save_weights},
    prelude::*,
    vision::{
        Depth, Image, MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn, Variant,
        data::{Contrast, Dataset, Detection, Shapes, Tiling},
    },
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};
use safetensors::{SafeTensors, serialize, tensor::TensorView};
use tempfile::NamedTempFile;

use crate::support::{Named, SMALL_SIZE, assert_each_within};

pub fn cases() -> Vec<Case> {
    cases![
        a_model_file_needs_nothing_else,
        a_model_file_keeps_its_contrast_and_a_raised_cap,
        a_model_file_keeps_its_tiling_from_older_readers,
        fine_tuning_replaces_only_the_predictors_of_other_classes,
        fine_tuning_on_known_classes_keeps_what_each_has_learnt,
        a_nested_state_dict_opens_without_names,
        the_published_coco_file_keeps_its_function,
        a_second_variant_is_known_by_its_tensors,
        a_published_model_has_only_the_80_classes_that_coco_uses,
        wrong_model_files_say_why,
    ]
}

/// Tensors under any names.
struct StateDict(Vec<(String, Param)>);

impl Module for StateDict {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.iter().for_each(|(name, param)| visitor.child(name, param));
    }

    fn set_training(&mut self, _: bool) {}
}

/// It leaves out the tensors that get no name.
fn write(model: &MaskRcnn, rename: impl Fn(&str) -> Option<String>, metadata: &[(&str, &str)]) -> NamedTempFile {
    let renamed = model.parameters().into_iter().filter_map(|(name, param)| Some((rename(&name)?, param)));
    let file = NamedTempFile::new().unwrap();
    save_weights(&StateDict(renamed.collect()), &file, metadata).unwrap();
    file
}

fn small_model(classes: usize, device: &Device) -> MaskRcnn {
    let options = MaskRcnnOptions::new(classes).backbone(Depth::ResNet18).channels(8).size(SMALL_SIZE);
    MaskRcnn::new(options, &mut Init::new(device, 5))
}

fn names(list: &str) -> Vec<String> {
    list.split(',').map(String::from).collect()
}

fn values(model: &MaskRcnn) -> Named {
    model.parameters().into_iter().map(|(name, param)| (name, param.tensor().to_vec().unwrap())).collect()
}

fn open(path: impl AsRef<Path>, device: &Device) -> Result<OpenedMaskRcnn> {
    MaskRcnn::open(path, device, |options| options)
}

fn detect(model: &MaskRcnn, device: &Device) -> Vec<Detection> {
    let photo = Shapes::new(1, 96, 0).get(0).unwrap().photo;
    model.detect(&[Image::from_photo(&photo, device)]).unwrap().remove(0)
}

fn a_model_file_needs_nothing_else(device: &Device) {
    let (model, classes, file) = (small_model(2, device), names("tür,\"a\"\n<b>"), NamedTempFile::new().unwrap());
    assert!(model.save_model(&file, &classes[..1]).unwrap_err().to_string().contains("1 names were given for 2"));
    model.save_model(&file, &classes).unwrap();
    let opened = open(&file, device).unwrap();
    assert!(opened.classes == classes && opened.has_class_names && opened.skipped.is_empty());
    let all = detect(&model, device);
    assert!(all.len() > 7, "the cap and the threshold below need more to choose from");
    assert_eq!(detect(&opened.model, device), all);

    let scores = |adjust: &dyn Fn(MaskRcnnOptions) -> MaskRcnnOptions| -> Vec<f32> {
        detect(&MaskRcnn::open(&file, device, adjust).unwrap().model, device).iter().map(|it| it.score).collect()
    };
    let best = Vec::from_iter(all[..7].iter().map(|it| it.score));
    assert_eq!(scores(&|options| options.most_detections(7)), best);
    assert_eq!(scores(&|options| options.min_score(all[7].score)), best);
}

fn a_model_file_keeps_its_contrast_and_a_raised_cap(device: &Device) {
    let (plain, window) = (small_model(1, device).options(), Contrast::Window { black: -3.5, white: 4000.0 });
    for (options, kept) in [
        (plain, (Contrast::FullRange, 100)),
        (plain.most_detections(8), (Contrast::FullRange, 100)),
        (plain.contrast(window).most_detections(450), (window, 450)),
    ] {
        let file = NamedTempFile::new().unwrap();
        MaskRcnn::new(options, &mut Init::new(device, 5)).save_model(&file, &names("a")).unwrap();
        let opened = MaskRcnn::open(&file, device, |options| options).unwrap();
        assert_eq!((opened.contrast, opened.most_detections), kept);
    }
}

fn a_model_file_keeps_its_tiling_from_older_readers(device: &Device) {
    let plain = small_model(1, device).options();
    for (tiling, version) in [(None, "1"), (Some(Tiling { scale: 0.7, side: 96, overlap: 24 }), "2")] {
        let file = NamedTempFile::new().unwrap();
        MaskRcnn::new(plain.tiling(tiling), &mut Init::new(device, 5)).save_model(&file, &names("a")).unwrap();
        assert_eq!(Weights::open(&file).unwrap().metadata("model_version"), Some(version));
        assert_eq!(open(&file, device).unwrap().model.tiling(), tiling);
    }
}

fn fine_tuning_replaces_only_the_predictors_of_other_classes(device: &Device) {
    let (model, file) = (small_model(2, device), NamedTempFile::new().unwrap());
    model.save_model(&file, &names("a,b")).unwrap();
    let before = values(&model);
    let predictors = ["box_predictor.bbox_pred", "box_predictor.cls_score", "mask_predictor.mask_fcn_logits"];
    let predictors =
        predictors.map(|layer| ["bias", "weight"].map(|part| format!("roi_heads.{layer}.{part}"))).concat();
    for (classes, expected) in [("a,b", &[][..]), ("b,c", &predictors), ("a,b,c", &predictors)] {
        let classes = names(classes);
        let opened = MaskRcnn::open_to_fine_tune(&file, &classes, &mut Init::new(device, 6), |it| it).unwrap();
        let after = values(&opened.model);
        assert_eq!(opened.skipped, expected);
        assert!(before.keys().filter(|name| before[*name] != after[*name]).eq(expected));
        assert_eq!(after["roi_heads.box_predictor.cls_score.bias"].len(), classes.len() + 1);
    }
}

fn fine_tuning_on_known_classes_keeps_what_each_has_learnt(device: &Device) {
    let (model, file) =
        (scene::model(small_model(3, device).options(), device).unwrap(), NamedTempFile::new().unwrap());
    model.save_model(&file, &names("wall,door,roof")).unwrap();
    let tune = |file: &NamedTempFile, classes| {
        MaskRcnn::open_to_fine_tune(file, &names(classes), &mut Init::new(device, 6), |it| it)
    };
    // As labelme's files give them: by name, and only those that occur.
    for (classes, outputs) in [("door,roof,wall", &[0, 2, 3, 1][..]), ("roof", &[0, 3])] {
        let opened = tune(&file, classes).unwrap();
        assert!(opened.skipped.is_empty() && opened.classes == names(classes));
        assert_has_outputs(&opened.model, outputs, (&model, 4));
    }

    let metadata = Weights::open(&file).unwrap();
    let keys = ["model", "model_version", "classes", "min_size", "max_size", "image_mean", "image_std"];
    let metadata = keys.map(|key| (key, metadata.metadata(key).unwrap()));
    let lacking = write(&model, |name| (!name.ends_with("predictor.bbox_pred.bias")).then(|| name.into()), &metadata);
    let cause = "it has no `roi_heads.box_predictor.bbox_pred.bias` of the shape [16]";
    assert!(tune(&lacking, "roof").err().expect("it fails").to_string().contains(cause));
}

/// Its predictors have the rows of these outputs, among the `count` of the `source`, and all else is the same.
fn assert_has_outputs(model: &MaskRcnn, outputs: &[usize], (source, count): (&MaskRcnn, usize)) {
    let (kept, mut predictors) = (values(model), 0);
    for (name, whole) in values(source) {
        if name.contains("box_predictor") || name.contains("mask_fcn_logits") {
            let rows = Vec::from_iter(whole.chunks(whole.len() / count));
            assert!(kept[&name].iter().eq(outputs.iter().flat_map(|&output| rows[output])), "{name}");
            predictors += 1;
        } else {
            assert!(kept[&name] == whole, "{name}");
        }
    }
    assert_eq!(predictors, 6);
}

fn a_nested_state_dict_opens_without_names(device: &Device) {
    let model = small_model(2, device);
    let file = write(&model, |name| Some(format!("model.module.{name}")), &[]);
    let opened = open(&file, device).unwrap();
    assert!(opened.classes == names("class 1,class 2") && !opened.has_class_names);
    assert!(values(&opened.model) == values(&model));
}

fn older_name(name: &str) -> Option<String> {
    let mut name = name.replace("rpn.head.conv.0.0.", "rpn.head.conv.");
    for index in 0..4 {
        name = name.replace(&format!("_blocks.{index}.0."), &format!("_blocks.{index}."));
        name = name.replace(&format!("mask_head.{index}.0."), &format!("mask_head.mask_fcn{}.", index + 1));
    }
    Some(name)
}

fn the_published_coco_file_keeps_its_function(device: &Device) {
    let model = small_model(90, device);
    for (_, variance) in model.parameters().iter().filter(|(name, _)| name.ends_with("running_var")) {
        let count = variance.tensor().count();
        let spread = Vec::from_iter((0..count).map(|channel| 0.1_f32.powi(channel as i32 % 16)));
        variance.set(Tensor::from_slice(&spread, [count], device)).unwrap();
    }
    // With each norm's weight replaced by the factor that it applies.
    let folded = |model: &MaskRcnn, eps: f32| {
        let mut all = values(model);
        for norm in values(model).keys().filter_map(|name| name.strip_suffix("running_var")) {
            let variances = all[&format!("{norm}running_var")].clone();
            let weights = all.get_mut(&format!("{norm}weight")).unwrap();
            weights.iter_mut().zip(variances).for_each(|(weight, variance)| *weight /= (variance + eps).sqrt());
        }
        all
    };
    let opened = open(write(&model, older_name, &[]), device).unwrap();
    assert_each_within(&folded(&opened.model, 1e-5), &folded(&model, 0.0), 1e-6);
    assert_eq!([1, 13, 45, 90].map(|id| &opened.classes[id - 1]), ["person", "stop sign", "unused 45", "toothbrush"]);

    // Once saved, it is an ordinary model, and is not corrected twice.
    let file = NamedTempFile::new().unwrap();
    opened.model.save_model(&file, &opened.classes).unwrap();
    assert!(values(&open(&file, device).unwrap().model) == values(&opened.model));
}

fn a_second_variant_is_known_by_its_tensors(device: &Device) {
    let options = small_model(2, device).options().variant(Variant::V2);
    let (model, file) = (scene::model(options, device).unwrap(), NamedTempFile::new().unwrap());
    model.save_model(&file, &names("a,b")).unwrap();
    let saved = Weights::open(&file).unwrap();
    assert_eq!(["model_version", "variant"].map(|key| saved.metadata(key)), [Some("2"), Some("v2")]);
    let (opened, found) = (open(&file, device).unwrap().model, detect(&model, device));
    assert!(opened.options() == options && !found.is_empty() && detect(&opened, device) == found);

    let state_dict = write(&model, |name| Some(format!("model.{name}")), &[]);
    assert!(values(&open(&state_dict, device).unwrap().model) == values(&model));
    let tuned = MaskRcnn::open_to_fine_tune(&state_dict, &names("c"), &mut Init::new(device, 6), |it| it).unwrap();
    let (before, after) = (values(&model), values(&tuned.model));
    assert!(tuned.skipped.len() == 6 && before.keys().filter(|name| before[*name] != after[*name]).eq(&tuned.skipped));
}

fn a_published_model_has_only_the_80_classes_that_coco_uses(device: &Device) {
    const UNUSED: [usize; 10] = [12, 26, 29, 30, 45, 66, 68, 69, 71, 83];
    let model = scene::model(small_model(90, device).options().variant(Variant::V2), device).unwrap();
    let file = write(&model, |name| Some(name.into()), &[]);
    let (all, published) = (open(&file, device).unwrap(), MaskRcnn::open_as_published(file.path(), device).unwrap());
    let used = Vec::from_iter((0..=90).filter(|id| !UNUSED.contains(id)));
    assert!(published.classes.iter().eq(used[1..].iter().map(|id| &all.classes[id - 1])));
    assert!(published.has_class_names && published.skipped.is_empty());
    assert_has_outputs(&published.model, &used, (&model, 91));

    let message = open("coco-v3", device).err().expect("it fails").to_string();
    assert!(message.contains("the published models are coco, coco-v1, coco-v2"), "{message}");
}

fn wrong_model_files_say_why(device: &Device) {
    let model = small_model(2, device);
    let assert_refused = |file: NamedTempFile, cause: &str| {
        let message = open(&file, device).err().expect("it fails").to_string();
        assert!(message.contains(file.path().to_str().unwrap()) && message.contains(cause), "{message}");
    };
    // Most of the backbone is left out where it plays no part, to keep the files small.
    let slim = |name: &str| (!name.starts_with("backbone.body.layer")).then(|| name.to_owned());
    assert_refused(write(&model, slim, &[]), "missing: backbone.body.layer1.0.conv1.weight");
    assert_refused(write(&model, |name| slim(name).filter(|name| !name.contains("mask")), &[]), "Faster R-CNN");
    assert_refused(write(&model, |name| Some(name.strip_prefix("backbone.body.")?.into()), &[]), "It is a ResNet");
    assert_refused(write(&model, |_| None, &[]), "no tensors");

    let good = NamedTempFile::new().unwrap();
    model.save_model(&good, &names("a,b")).unwrap();
    let good = Weights::open(&good).unwrap();
    let keys = ["model", "model_version", "classes", "min_size", "max_size", "image_mean", "image_std"];
    for (wrong_key, value, cause) in [
        ("model_version", "3", "model version is 3"),
        ("tiling", r#"{"scale": 1, "side": 8, "overlap": 0}"#, "`tiling` is wrong: a tile's side"),
        ("tiling", "yes", "`tiling` is wrong"),
        ("classes", r#"["a"]"#, "names 1 classes"),
        ("classes", "a, b", "no JSON list"),
        ("min_size", "0", "`min_size` is no number from 1"),
        ("max_size", "99999999", "`max_size` is no number from 1"),
        ("image_mean", "[0, 0, 0]", "`image_mean` is not"),
    ] {
        let others = keys.into_iter().filter(|&key| key != wrong_key).map(|key| (key, good.metadata(key).unwrap()));
        assert_refused(write(&model, slim, &Vec::from_iter(others.chain([(wrong_key, value)]))), cause);
    }

    // Another tool must write this one, since ebbtide saves no NaN.
    let (file, (name, _)) = (write(&model, |name| Some(name.into()), &[]), model.parameters().pop().unwrap());
    let bytes = fs::read(&file).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let (_, last) = tensors.iter_mut().find(|(own, _)| *own == name).unwrap();
    let nans = f32::NAN.to_le_bytes().repeat(last.shape().iter().product());
    *last = TensorView::new(last.dtype(), last.shape().to_vec(), &nans).unwrap();
    fs::write(&file, serialize(tensors, None).unwrap()).unwrap();
    assert_refused(file, &format!("`{name}` holds NaN"));
}
