use std::fs;

use ebbtide::vision::data::{Dataset, Photo, draw::Overlay};
use serde_json::json;

use crate::{PHOTOS, Place, SIDE, assert_says, shapes};

#[test]
fn sound_data_is_counted() {
    let (place, shapes) = (Place::new(), shapes());
    let masks: Vec<_> = (0..PHOTOS).flat_map(|index| shapes.get(index).unwrap().target.masks).collect();
    let report = place.run("check export --json", 0).json();
    assert!(report["trainable"] == true && report["images"] == PHOTOS && report["objects"] == masks.len());
    assert_eq!(report["mask_pixels"], masks.iter().map(|mask| mask.area()).sum::<usize>());
    assert_eq!([&report["classes"], &report["problems"]], [&json!(shapes.classes()), &json!([])]);
    assert_says(&place.run("check export/annotations.json", 0).out, "Ready to train");
}

#[test]
fn every_problem_is_listed_and_training_does_not_start() {
    let mut place = Place::new();
    place.labels["annotations"][0]["category_id"] = json!(77);
    place.labels["annotations"][1]["bbox"] = json!([0, 0, 1, 1]);
    place.write("export/annotations.json", &place.labels);
    fs::remove_file(place.path("export/images/3.png")).unwrap();
    fs::write(place.path("export/images/4.png"), "no photo").unwrap();
    let report = place.run("check export --json", 1).json();
    let problems = report["problems"].as_array().unwrap();
    let found: Vec<_> = problems.iter().map(|one| json!([one["annotation"], one["action"]])).collect();
    let expected = json!([["0", "refused"], ["1", "the mask's box is used"], [null, "refused"], [null, "refused"]]);
    assert_eq!((json!(found), &report["trainable"]), (expected, &json!(false)));
    let train = "train export --out run --device cpu --steps 1 --backbone-weights none";
    for said in [place.run("check export", 1).out, place.run(train, 1).errors] {
        for words in ["category_id 77", "3.png: the photo is missing", "4.png: not a readable"] {
            assert_says(&said, words);
        }
    }
    assert!(!place.path("run").exists());
}

#[test]
fn data_that_cannot_be_read_still_gives_json() {
    let place = Place::new();
    fs::write(place.path("cut.json"), &place.labels.to_string()[..99]).unwrap();
    for (data, cause) in [("cut.json", "cut short"), ("absent.json", "No such file"), ("export/images", "no COCO")] {
        let report = place.run(&format!("check {data} --json"), 1).json();
        assert!(report["problems"][0]["file"] == data && report["images"] == 0);
        assert_says(report["problems"][0]["cause"].as_str().unwrap(), cause);
    }
}

#[test]
fn the_photos_and_the_validation_set_may_lie_elsewhere() {
    let mut place = Place::new();
    fs::rename(place.path("export/images"), place.path("photos")).unwrap();
    place.labels["categories"][0]["name"] = json!("oval");
    for id in 0..PHOTOS {
        Overlay::new(shapes().get(id).unwrap().photo.flip()).save(place.path(&format!("photos/v{id}.png"))).unwrap();
        place.labels["images"][id]["file_name"] = json!(format!("v{id}.png"));
    }
    place.write("other.json", &place.labels);
    let report = place.run("check export --images photos --valid other.json --json", 0).json();
    assert!(report["validation"]["images"] == PHOTOS && report["problems"][0]["set"] == "valid");
    assert_eq!(report["validation"]["classes"], json!(["rectangle", "triangle"]));
}

#[test]
fn a_validation_set_of_the_training_photos_counts_as_none() {
    let place = Place::new();
    let report = place.run("check export --valid export --json", 0).json();
    assert!(report["images"] == PHOTOS && report["validation"]["images"] == 0);
    assert_eq!(report["problems"].as_array().unwrap().len(), PHOTOS);
    let text = place.run("check export --valid export", 0).out;
    assert_says(&text, "valid: 3.png: it has the same bytes as the training photo");
    assert_says(&text, "a fifth of the photos will be held out");
}

#[test]
fn a_refusal_of_class_masks_names_the_flag_that_reads_them() {
    let place = Place::new();
    fs::create_dir(place.path("export/masks")).unwrap();
    fs::remove_file(place.path("export/annotations.json")).unwrap();
    // Sixteen squares, red and green by turns.
    let pixel =
        |x: usize, y: usize| if x % 16 < 6 && y % 16 < 6 { [[255, 0, 0], [0, 255, 0]][x / 16 % 2] } else { [0; 3] };
    let rgb = (0..SIDE * SIDE).flat_map(|at| pixel(at % SIDE, at / SIDE)).collect();
    Overlay::new(Photo::new("mask", SIDE, SIDE, rgb).unwrap()).save(place.path("export/masks/0.png")).unwrap();
    assert_says(&place.run("check export", 1).out, "give --masks-as-classes");
    let report = place.run("check export --masks-as-classes --json", 0).json();
    assert!(report["objects"] == 16 && report["classes"] == json!(["class #00ff00", "class #ff0000"]));
}

#[test]
fn names_from_the_data_stay_text_and_inside_the_output_folder() {
    let mut place = Place::new();
    fs::rename(place.path("export/images/1.png"), place.path("0.png")).unwrap();
    place.labels["images"][1]["file_name"] = json!("../0.png");
    place.labels["categories"][0]["name"] = json!("../../\u{1b}[2J<b>");
    place.write("export/annotations.json", &place.labels);
    assert_says(&place.run("check export --draw export/drawn", 0).out, r"../../\u{1b}[2J<b>");
    let names = |folder| {
        let entries = place.path(folder).read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    };
    assert_eq!(names("export/drawn"), ["0-2", "0", "2", "3", "4"].map(|stem| format!("{stem}.labels.png")));
    assert!(names("export") == ["annotations.json", "drawn", "images"] && names(".") == ["0.png", "export"]);
    let [plain, drawn] =
        ["export/images/2.png", "export/drawn/2.labels.png"].map(|name| Photo::open(place.path(name)).unwrap());
    assert!(drawn.size() == [SIDE; 2] && drawn.rgb() != plain.rgb());
    assert_eq!(place.run("check export --draw few --draw-most 2 --json", 0).json()["drawn"], 2);
}
