//! Detections as polygons, labelme and YOLO files, and CSV.

use std::fs;

use ebbtide_vision_data::write::{PhotoCopy, TableWriter, labelme, polygons, yolo_data, yolo_labels};
use ebbtide_vision_data::{CocoDataset, Dataset, Detection, Mask, Photo};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::tiling::{iou, perfect};
use crate::{fixture_path, rectangle, save_black_photo};

const SIZE: [usize; 2] = [300, 200];

fn drawn(mask: &Mask) -> Mask {
    Mask::from_polygons(SIZE, &Vec::from_iter(polygons(mask).into_iter().map(Vec::into_flattened))).unwrap()
}

/// The pixels whose distance from (100, 100) is in one of the ranges.
fn rings(radii: &[[f32; 2]]) -> Mask {
    Mask::from_fn(SIZE, [0, 0, 200, 200], |x, y| {
        radii.iter().any(|&[from, to]| (from..to).contains(&(x as f32 - 99.7).hypot(y as f32 - 99.4)))
    })
}

#[test]
fn polygons_follow_the_pixels_with_few_corners() {
    for window in [[0, 0, 300, 200], [5, 7, 1, 1], [5, 7, 90, 1], [299, 0, 1, 200], [20, 30, 40, 3]] {
        let mask = rectangle(SIZE, window);
        assert_eq!(drawn(&mask), mask);
    }
    assert_eq!(polygons(&rectangle(SIZE, [5, 7, 10, 4])), [[[5.0, 7.0], [15.0, 7.0], [15.0, 11.0], [5.0, 11.0]]]);
    assert!(polygons(&rectangle(SIZE, [0; 4])).is_empty());
    for (radius, least_iou, most_corners) in [(3.0, 0.95, 24), (10.0, 0.96, 32), (90.0, 0.99, 90)] {
        let disc = rings(&[[0.0, radius]]);
        let (iou, corners) = (iou(&drawn(&disc), &disc), polygons(&disc)[0].len());
        assert!(iou >= least_iou && corners <= most_corners, "radius {radius}: IoU {iou} with {corners} corners");
    }
}

#[test]
fn holes_stay_open_and_pieces_stay_apart() {
    let target = rings(&[[0.0, 15.0], [30.0, 50.0], [70.0, 95.0]]);
    assert!(polygons(&target).len() == 3 && iou(&drawn(&target), &target) > 0.98);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for density in [0.2, 0.5, 0.9] {
        // Blocks of three pixels have real corners only, so nothing is smoothed.
        let noise = Mask::from_fn([100, 50], [60, 0, 40, 40], |_, _| random.random_bool(density));
        let blocks = Mask::from_fn(SIZE, [0, 0, 300, 200], |x, y| noise.get(x / 3, y / 3));
        assert_eq!(drawn(&blocks), blocks);
    }
}

/// A ring around a disc, an object without pixels, and a rectangle in the photo's corner.
fn objects() -> [Detection; 3] {
    let mut corner = perfect(&rectangle(SIZE, [240, 150, 60, 50]));
    corner.label = 2;
    [
        perfect(&rings(&[[0.0, 30.0], [60.0, 90.0]])),
        Detection::new([9.0, 9.0, 20.0, 20.0], 1, 0.8, vec![0.0], SIZE),
        corner,
    ]
}

#[test]
fn labelme_groups_pieces_and_says_that_a_model_drew_them() {
    let file: Value = serde_json::from_str(&labelme("a.jpg", SIZE, &objects(), &["a".into(), "b".into()])).unwrap();
    let shapes = file["shapes"].as_array().unwrap().iter().map(|shape| json!([shape["label"], shape["group_id"]]));
    assert_eq!(Value::from_iter(shapes), json!([["a", 1], ["a", 1], ["b", null]]));
    assert_eq!(file["shapes"][2]["description"], "model-labelled, score 0.900");
    // labelme fails without these keys.
    assert!(file["imagePath"] == "a.jpg" && file.get("imageData") == Some(&Value::Null));
    assert_eq!([&file["imageWidth"], &file["imageHeight"]], SIZE);
}

#[test]
fn yolo_has_a_line_for_each_object() {
    let (objects, text) = (objects(), yolo_labels(&objects()));
    assert_eq!(text.lines().count(), 2);
    for (line, object) in text.lines().zip([&objects[0], &objects[2]]) {
        let numbers: Vec<f64> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        assert!(numbers[0] == f64::from(object.label - 1) && numbers[1..].iter().all(|at| (0.0..=1.0).contains(at)));
        let points: Vec<_> = numbers[1..].iter().zip(SIZE.iter().cycle()).map(|(at, &side)| at * side as f64).collect();
        assert!(iou(&Mask::from_polygons(SIZE, &[points]).unwrap(), &object.mask()) > 0.98);
    }
    let names = ["no", "1", "a: \"b\" #c\\", "two\nlines\u{85}", "пчела"].map(String::from);
    let data: Value = serde_saphyr::from_str(&yolo_data("images", &names)).unwrap();
    assert!(data["names"].as_object().unwrap().values().eq(&names.map(Value::from)));
}

#[test]
fn both_formats_are_read_back_as_the_same_objects() {
    let (folder, objects, classes) = (tempfile::tempdir().unwrap(), objects(), ["no", "a: b"].map(String::from));
    let path = |name: &str| folder.path().join(name);
    fs::create_dir_all(path("yolo/labels")).unwrap();
    for (stem, objects) in [("full", &objects[..]), ("none", &[])] {
        ["labelme", "yolo/images"].iter().for_each(|set| save_black_photo(&path(&format!("{set}/{stem}.png")), SIZE));
        fs::write(path(&format!("labelme/{stem}.json")), labelme(&format!("{stem}.png"), SIZE, objects, &classes))
            .unwrap();
        fs::write(path(&format!("yolo/labels/{stem}.txt")), yolo_labels(objects)).unwrap();
    }
    fs::write(path("yolo/data.yaml"), yolo_data("images", &classes)).unwrap();
    for set in ["labelme", "yolo"] {
        let dataset = CocoDataset::open(path(set)).unwrap();
        let [full, none] = [0, 1].map(|index| dataset.get(index).unwrap().target);
        assert!(dataset.len() == 2 && full.masks.len() == 2 && none.masks.is_empty(), "{set}");
        for ((mask, &label), object) in full.masks.iter().zip(&full.labels).zip([&objects[0], &objects[2]]) {
            assert_eq!(dataset.classes()[label as usize - 1], classes[object.label as usize - 1]);
            assert!(iou(mask, &object.mask()) > 0.98, "{set}: {}", iou(mask, &object.mask()));
        }
    }
}

#[test]
fn names_stay_text_in_a_spreadsheet() {
    let folder = tempfile::tempdir().unwrap();
    let (path, objects) = (folder.path().join("objects.csv"), objects());
    let mut table = TableWriter::create(&path, &["=1+1".into(), "a;\"b\",c".into()]).unwrap();
    table.add("none.jpg", &[]).unwrap();
    table.add(" @x.jpg", &objects[1..]).unwrap();
    assert!(!path.exists());
    table.finish().unwrap();
    let expected = [
        r#""photo","object","class","score","x1","y1","x2","y2","area""#,
        r#""' @x.jpg",1,"'=1+1",0.8000,9.00,9.00,20.00,20.00,0"#,
        &format!(r#""' @x.jpg",2,"a;""b"",c",0.9000,240.00,150.00,300.00,200.00,{}"#, objects[2].mask().area()),
    ];
    assert_eq!(Vec::from_iter(fs::read_to_string(path).unwrap().lines()), expected);
}

#[test]
fn a_photo_is_copied_unless_its_exif_data_turns_it() {
    let folder = tempfile::tempdir().unwrap();
    for (name, extension) in [("grey.jpg", "jpg"), ("exif3.jpg", "png"), ("exif6.jpg", "png")] {
        let (original, path) = (fixture_path(name), folder.path().join("copy"));
        let photo = Photo::open(&original).unwrap();
        let copy = PhotoCopy::new(&photo, &original).unwrap();
        copy.save(&path).unwrap();
        let (bytes, opened) = (fs::read(&path).unwrap(), Photo::open(&path).unwrap());
        assert!(copy.extension() == extension && (bytes == fs::read(&original).unwrap()) == (extension == "jpg"));
        assert!(opened.size() == photo.size() && opened.rgb() == photo.rgb());
    }
}
