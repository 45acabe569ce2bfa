//! The commands on a labelling tool's own files.

use std::fs;

use serde_json::json;

use crate::{PHOTOS, Place, assert_says};

const TRIANGLE: &str = "0.125 0.125 0.75 0.125 0.75 0.5";

#[test]
fn a_yolo_set_is_counted_and_drawn() {
    let place = Place::new();
    fs::remove_file(place.path("export/annotations.json")).unwrap();
    fs::create_dir(place.path("export/labels")).unwrap();
    fs::write(place.path("export/data.yaml"), "train: ../images\nnames: [bolt, nut]").unwrap();
    (1..PHOTOS)
        .for_each(|id| fs::write(place.path(&format!("export/labels/{id}.txt")), format!("1 {TRIANGLE}")).unwrap());
    fs::write(place.path("export/labels/1.txt"), format!("0 {TRIANGLE}\n0 0.5 0.5 0.1 0.1")).unwrap();

    let report = place.run("check export --json --draw drawn", 0).json();
    assert_eq!([&report["images"], &report["objects"], &report["drawn"]], [PHOTOS, PHOTOS - 1, PHOTOS]);
    assert_eq!(report["classes"], json!(["bolt", "nut"]));
    assert_says(&place.run("check export/data.yaml", 0).out, "1.txt: it is a box, with no outline; left out");

    fs::write(place.path("export/data.yaml"), "train: images\nkpt_shape: [1, 2]\nnames: [bolt, nut]").unwrap();
    assert_says(&place.run("check export", 1).out, "it is a pose set");
}
