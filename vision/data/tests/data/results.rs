use std::fs;

use ebbtide_vision_data::{Result, ScoredResults, score_results};
use serde_json::{Value, json};

use crate::coco::clean;
use crate::{assert_refused, fixture, folder_with, parse};

fn score(annotations: &Value, results: &Value, cap: impl Into<Option<usize>>) -> Result<ScoredResults> {
    let folder = folder_with(annotations, 0);
    fs::write(folder.path().join("results.json"), results.to_string()).unwrap();
    score_results(folder.path().join("annotations.json"), folder.path().join("results.json"), cap, |_| ())
}

fn each(list: &mut Value, change: impl FnMut(&mut Value)) {
    list.as_array_mut().unwrap().iter_mut().for_each(change);
}

fn perfect(annotations: &Value) -> Value {
    let mut results = annotations["annotations"].clone();
    each(&mut results, |one| one["score"] = json!(0.5));
    results
}

#[test]
fn the_twelve_figures_match_pycocotools() {
    let fixture: Value = fixture("results.json");
    for case in fixture["cases"].as_array().unwrap() {
        let mut results = fixture["results"].clone();
        each(&mut results, |one| drop(one.as_object_mut().unwrap().remove(case["without"].as_str().unwrap())));
        let scores = score(&fixture["dataset"], &results, parse::<usize>(&case["cap"])).unwrap().scores;
        for (ours, theirs) in [(scores.box_stats, &case["bbox"]), (scores.mask_stats, &case["segm"])] {
            match parse::<Option<[f64; 12]>>(theirs) {
                Some(theirs) => assert!((0..12).all(|at| (ours[at] - theirs[at]).abs() < 1e-12), "{ours:?}: {case}"),
                None => assert!(ours.iter().all(|figure| figure.is_nan())),
            }
        }
    }
}

#[test]
fn the_truth_scores_one_whatever_its_ids_and_nothing_scores_zero() {
    let mut file = clean();
    each(&mut file["annotations"], |one| one["id"] = json!(0));
    each(&mut file["images"], |one| *one = json!({"id": one["id"]}));
    let best = score(&file, &perfect(&file), 100).unwrap().scores;
    assert_eq!([best.box_ap, best.mask_ap, best.mask_stats[8]], [1.0; 3]);
    assert_eq!(best.mask_ap_by_class, [None, Some(1.0), Some(1.0)]);
    assert!(best.mask_stats[5].is_nan(), "no object is large");
    let worst = score(&file, &json!([]), 100).unwrap().scores;
    assert_eq!([worst.box_ap, worst.mask_ap], [0.0; 2]);
}

#[test]
fn names_come_before_ids() {
    let mut results = perfect(&clean());
    each(&mut results, |one| {
        one["category_name"] = json!(if one["category_id"] == 10 { "ant" } else { "bee" });
        (one["image_id"], one["category_id"], one["file_name"]) = (json!(3), json!(0), json!("photos/0.png"));
    });
    assert_eq!(score(&clean(), &results, 100).unwrap().scores.mask_ap, 1.0);
    results[0]["category_name"] = json!("fly");
    let scored = score(&clean(), &results, 100).unwrap();
    assert!(scored.scores.mask_ap == 0.5 && scored.problems[0].cause.starts_with("1 results are of categories"));
}

#[test]
fn bad_results_are_refused_by_file_and_place() {
    for (key, value, cause) in [
        ("image_id", json!(99), "results.json: result 2: its image_id 99"),
        ("file_name", json!("9.png"), "result 2: its file_name \"9.png\""),
        ("bbox", json!([1, 2, 3]), "result 2: its bbox has 3 numbers"),
        ("score", json!("NaN"), "`NaN` is not a number"),
        ("segmentation", Value::Null, "result 2: it has no segmentation"),
        ("segmentation", json!({"size": [9, 9], "counts": [81]}), "for a 9x9 photo, not 70x45"),
        ("segmentation", json!({"size": [45, 70], "counts": "~"}), "damaged"),
    ] {
        let mut results = perfect(&clean());
        results[1][key] = value;
        assert_refused(score(&clean(), &results, 100), cause);
    }
    assert_refused(score(&clean(), &clean(), 100), "results.json: it holds an object");
    let mut huge = clean();
    (huge["images"][0]["width"], huge["images"][0]["height"]) = (json!(1e15), json!(1e15));
    assert_refused(score(&huge, &perfect(&huge), 100), "annotations.json: annotation 71: invalid mask");
}

#[test]
fn a_result_finds_its_photo_by_another_spelling() {
    let mut results = perfect(&clean());
    each(&mut results, |one| [one["image_id"], one["file_name"]] = [json!(77), json!("photos/0.PNG")]);
    assert!(score(&clean(), &results, 100).unwrap().scores.mask_ap > 0.999);
}

#[test]
fn every_object_of_a_large_photo_can_count() {
    let object = |at: usize| json!({"image_id": 1, "category_id": 1, "bbox": [at % 70 * 9, at / 70 * 9, 8, 8]});
    let annotations = json!({
        "images": [{"id": 1, "file_name": "a.png", "width": 700, "height": 700}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": Vec::from_iter((0..4200).map(object)),
    });
    let scored = score(&annotations, &perfect(&annotations), None).unwrap();
    assert_eq!((scored.most_detections, scored.scores.box_ap), (8400, 1.0));
}
