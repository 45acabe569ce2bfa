use std::fs;

use ebbtide::{
    nn::save_weights,
    prelude::*,
    vision::{
        Depth, Image, MaskRcnn, MaskRcnnOptions,
        data::{Dataset, Detection, Tiling},
    },
};
use serde_json::{Value, json};

use crate::{PHOTOS, Place, SIDE, assert_says, shapes};

#[test]
fn perfect_results_score_one_without_any_photo() {
    let place = Place::new();
    fs::remove_dir_all(place.path("export/images")).unwrap();
    let mut results = place.labels["annotations"].clone();
    results.as_array_mut().unwrap().iter_mut().for_each(|one| one["score"] = json!(0.9));
    place.write("results.json", &results);
    let report = place.run("eval export/annotations.json --results results.json --json", 0).json();
    for stats in ["box_stats", "mask_stats"].map(|key| report[key].as_array().unwrap()) {
        assert!(stats.len() == 12 && stats[0] == 1.0 && stats[8] == 1.0 && stats[5] == -1.0, "{stats:?}");
    }
    assert!(report["by_class"][2]["name"] == "triangle" && report["by_class"][2]["mask_ap"] == 1.0);
    let capped = place.run("eval export --results results.json --max-detections 1 --json", 0).json();
    assert!(capped["box_stats"][8] == report["box_stats"][6] && capped["box_stats"][8] != 1.0);
    assert_says(&place.run("eval export --results results.json", 0).out, "AP75");
}

/// Saves a model of random weights, and makes what it finds the labels, so that it has something to get right.
fn model_and_its_labels(place: &mut Place) -> MaskRcnn {
    let (device, shapes) = (Device::cpu().unwrap(), shapes());
    let options = MaskRcnnOptions::new(3).backbone(Depth::ResNet18).channels(8).size(SIDE).most_detections(8);
    let model = MaskRcnn::new(options, &mut Init::new(&device, 1));
    model.save_model(place.path("model.safetensors"), shapes.classes()).unwrap();
    let labels = |id: usize| -> Vec<Value> {
        let found = model.detect(&[Image::from_photo(&shapes.get(id).unwrap().photo, &device)]).unwrap().remove(0);
        let label = |one: &Detection| {
            let [x1, y1, x2, y2] = one.bbox;
            let outline = [x1, y1, x2, y1, x2, y2, x1, y2];
            json!({"image_id": id, "category_id": one.label, "bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [outline]})
        };
        found.iter().take(4).map(label).collect()
    };
    place.labels["annotations"].as_array_mut().unwrap().extend((0..PHOTOS).flat_map(labels));
    place.write("export/annotations.json", &place.labels);
    model
}

#[test]
fn a_model_scores_as_its_predictions_do_with_or_without_class_names() {
    let mut place = Place::new();
    let model = model_and_its_labels(&mut place);
    let running = "--device cpu --max-detections 8 --json";
    let report = place.run(&format!("eval export --weights model.safetensors {running}"), 0).json();
    assert!(report["images"] == PHOTOS && report["box_ap"].as_f64().unwrap() > 0.05, "{report}");

    place.run(&format!("predict export/images --weights model.safetensors --out found --min-score 0.05 {running}"), 0);
    let of_file = place.run("eval export --results found/results.json --json", 0).json();
    for key in ["box_ap", "mask_ap"] {
        assert!((report[key].as_f64().unwrap() - of_file[key].as_f64().unwrap()).abs() < 1e-9, "{report} {of_file}");
    }

    save_weights(&model, place.path("bare.safetensors"), &[]).unwrap();
    let bare = format!("eval export --weights bare.safetensors --size {SIDE} {running}");
    assert_eq!(place.run(&bare, 0).json(), report);
    assert_says(&place.run(&format!("{bare} --classes a,b"), 1).errors, "it predicts 3 classes");
    assert_says(&place.run(&format!("{bare} --classes a,b,c"), 1).errors, "none of the expected");
    assert_eq!(place.run(&format!("{bare} --held-out 0"), 0).json()["images"], 1);
}

#[test]
fn a_model_in_tiles_scores_all_that_it_predicts() {
    let mut place = Place::new();
    let mut model = model_and_its_labels(&mut place);
    let tiling = Tiling { scale: 1.0, side: SIDE * 3 / 4, overlap: 8 };
    model.set_tiling(Some(tiling));
    model.save_model(place.path("model.safetensors"), shapes().classes()).unwrap();
    let running = "--weights model.safetensors --device cpu --max-detections 8 --json";
    let report = place.run(&format!("eval export {running}"), 0).json();
    assert!(report["tiling"] == json!(tiling) && report["box_ap"].as_f64().unwrap() > 0.0, "{report}");

    let predicted = place.run(&format!("predict export/images --out found {running}"), 0).json();
    assert!(predicted["detections"].as_u64().unwrap() > 8 * PHOTOS as u64, "the cap is for each tile");
    let of_file = place.run("eval export --results found/results.json --json", 0).json();
    for (key, at) in [("box_stats", 0), ("box_stats", 8), ("mask_stats", 0)] {
        assert!((report[key][at].as_f64().unwrap() - of_file[key][at].as_f64().unwrap()).abs() < 1e-9, "{of_file}");
    }
    let whole = place.run(&format!("eval export {running} --tile off"), 0).json();
    assert!(whole["tiling"].is_null() && whole["box_ap"] != report["box_ap"]);
}

#[test]
fn results_are_scored_against_labels_in_any_format() {
    let mut place = Place::new();
    model_and_its_labels(&mut place);
    let running = "--weights model.safetensors --device cpu --max-detections 8 --json";
    place.run(&format!("predict export/images --out found {running} --write labelme,yolo --write-score 0"), 0);
    for set in ["found/labelme", "found/yolo"] {
        let of_model = place.run(&format!("eval {set} {running}"), 0).json()["mask_ap"].as_f64().unwrap();
        let of_file = place.run(&format!("eval {set} --results found/results.json --json"), 0).json();
        assert!(of_model > 0.0 && (of_file["mask_ap"].as_f64().unwrap() - of_model).abs() < 1e-9, "{of_file}");
    }
}

#[test]
fn the_cap_on_results_follows_the_objects() {
    let mut place = Place::new();
    for (objects, cap) in [(100, 100), (225, 450)] {
        let object = |at: usize| json!({"image_id": 0, "category_id": 1, "bbox": [at % 15 * 4, at / 15 * 4, 3, 3], "score": 0.9});
        place.labels["annotations"] = (0..objects).map(object).collect();
        place.write("export/annotations.json", &place.labels);
        place.write("results.json", &place.labels["annotations"]);
        let report = place.run("eval export --results results.json --json", 0).json();
        assert!(report["max_detections"] == cap && report["box_ap"] == 1.0 && report["set"] == "all", "{report}");
    }
    // 100 of 225 reach 45 of the 101 points of recall.
    let capped = place.run("eval export --results results.json --max-detections 100 --json", 0).json();
    assert!((capped["box_ap"].as_f64().unwrap() - 45.0 / 101.0).abs() < 1e-9, "{capped}");
}

#[test]
fn bad_files_are_named() {
    let place = Place::new();
    fs::write(place.path("cut.json"), r#"[{"image_id": 1, "#).unwrap();
    assert_says(&place.run("eval export --results cut.json", 1).errors, "cut.json: the JSON is cut short");
    assert_says(&place.run("eval export --weights cut.json --device cpu", 1).errors, "cut.json");
    assert_says(&place.run("eval export", 2).errors, "--weights");
}
