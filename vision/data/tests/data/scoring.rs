use ebbtide_vision_data::{CocoDataset, Dataset, Detection, Scorer, Scores, Shapes};
use serde_json::Value;

use crate::{assert_refused, detection, fixture, folder_with, parse, tiling};

/// Each true object, with its mask sampled on a grid.
fn perfect(dataset: &dyn Dataset, index: usize) -> Vec<Detection> {
    let truth = dataset.truth(index).unwrap();
    let objects = truth.objects.masks.iter().zip(&truth.objects.labels);
    let detections = objects.map(|(mask, &label)| {
        let mut found = tiling::perfect(mask);
        (found.label, found.score) = (label, 0.5);
        found
    });
    detections.collect()
}

fn score(dataset: &dyn Dataset, detect: impl Fn(usize) -> Vec<Detection>) -> Scores {
    let mut scorer = Scorer::new(dataset);
    // Backwards, since the order must not matter even among equal scores.
    (0..dataset.len()).rev().for_each(|index| scorer.add(index, &detect(index)).unwrap());
    scorer.finish()
}

#[test]
fn scores_match_pycocotools() {
    let case: Value = fixture("scoring.json");
    let folder = folder_with(&case["dataset"], 8);
    let scores = score(&CocoDataset::open(folder.path()).unwrap(), |index| {
        let own = case["detections"].as_array().unwrap().iter().filter(|found| found["image"] == index);
        own.map(|found| detection(found, parse(&found["label"]), parse(&found["score"]))).collect()
    });
    assert_eq!(scores.images, 8);
    let scores = serde_json::to_value(scores).unwrap();
    for (name, expected) in case["scores"].as_object().unwrap() {
        let list = |value: &Value| value.as_f64().map_or_else(|| parse::<Vec<f64>>(value), |one| vec![one]);
        let (ours, theirs) = (list(&scores[name]), list(expected));
        assert_eq!(ours.len(), theirs.len());
        assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 1e-12), "{name}: {ours:?}, not {theirs:?}");
    }
}

#[test]
fn the_truth_scores_one_and_nothing_scores_zero() {
    let shapes = Shapes::new(12, 96, 0);
    let best = score(&shapes, |index| perfect(&shapes, index));
    assert_eq!([best.box_ap, best.box_ap50, best.mask_ap50], [1.0; 3]);
    let worst = score(&shapes, |_| Vec::new());
    assert_eq!([worst.box_ap, worst.box_ap50, worst.mask_ap, worst.mask_ap50], [0.0; 4]);
    let unscored = Scorer::new(&shapes).finish();
    assert!(unscored.box_ap.is_nan() && unscored.mask_ap_by_class == [None; 3]);
}

#[test]
fn only_the_best_hundred_of_a_class_count() {
    let shapes = Shapes::new(1, 64, 0);
    let right = perfect(&shapes, 0).remove(0);
    let wrong = Detection::new([0.0, 0.0, 1.0, 1.0], right.label, 0.9, vec![1.0], [64, 64]);
    let after = |wrongs| score(&shapes, |_| [vec![right.clone()], vec![wrong.clone(); wrongs]].concat()).box_ap;
    assert!(after(99) > 0.0);
    assert_eq!(after(100), 0.0);
}

#[test]
fn a_refused_detection_leaves_the_scorer_as_it_was() {
    let shapes = Shapes::new(1, 64, 0);
    let mut scorer = Scorer::new(&shapes);
    for (label, score, size, cause) in [
        (0, 0.5, 64, "shapes 0: detection 0: its label 0"),
        (4, 0.5, 64, "not within 1 to 3"),
        (1, f32::NAN, 64, "not finite"),
        (1, 0.5, 800, "for a 800x800 image"),
    ] {
        assert_refused(
            scorer.add(0, &[Detection::new([0.0, 0.0, 9.0, 9.0], label, score, vec![1.0], [size; 2])]),
            cause,
        );
    }
    scorer.add(0, &perfect(&shapes, 0)).unwrap();
    assert_eq!(scorer.finish().box_ap, 1.0);
}

#[test]
#[should_panic(expected = "photo 0 was added before")]
fn a_photo_is_scored_once() {
    let shapes = Shapes::new(1, 64, 0);
    let mut scorer = Scorer::new(&shapes);
    (0..2).for_each(|_| scorer.add(0, &[]).unwrap());
}
