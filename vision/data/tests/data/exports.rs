//! What merges, scripts and other systems do to an export.

use std::fs;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Result};
use serde_json::{Value, json};

use crate::coco::{assert_clean, assert_one_problem, changed, clean};
use crate::{SIZE, assert_refused, folder_with, rectangle, save_black_photo};

fn open_bytes(bytes: impl AsRef<[u8]>) -> Result<CocoDataset> {
    let folder = folder_with(&Value::Null, 2);
    fs::write(folder.path().join("annotations.json"), bytes).unwrap();
    CocoDataset::open(folder.path())
}

#[test]
fn utf16_is_read_after_its_mark() {
    let text = format!("\u{feff}{}", changed("/categories/0/name", json!("écrou 🔩")));
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
        assert_eq!(open_bytes(bytes).unwrap().classes(), ["bee", "écrou 🔩"]);
    }
    assert_refused(open_bytes(b"{\"info\": \"\xE9crou\"}"), "save it as UTF-8");
}

#[test]
fn nan_and_infinity_are_values_that_are_missing() {
    for word in ["NaN", "Infinity", "-Infinity"] {
        let open = |pointer, value| open_bytes(changed(pointer, value).to_string().replace("-7", word));
        for pointer in
            ["/info", "/images/0/width", "/annotations/0/area", "/annotations/0/iscrowd", "/annotations/0/bbox"]
        {
            let dataset = open(pointer, json!(-7)).unwrap();
            assert_clean(&dataset);
            assert_eq!(dataset.problems(), [], "{pointer}");
        }
        let dataset = open("/annotations/0/bbox", json!([2, -7, 8, -7])).unwrap();
        assert_clean(&dataset);
        assert_one_problem(&dataset, "the mask's box is used");
        assert_refused(
            open("/annotations/0/segmentation", json!([[2, 3, 10, -7, 10, 8]])),
            "annotations.json: it holds NaN",
        );
        assert_eq!(open("/categories/0/name", json!("a \" -7")).unwrap().classes()[1], format!("a \" {word}"));
    }
}

#[test]
fn a_url_names_a_photo_that_has_no_file_name() {
    for url in ["http://photos.example/val2017/0.png", "https://photos.example/%30.png?key=a/b&size=2"] {
        for name in [Value::Null, json!("")] {
            let mut file = changed("/images/0/file_name", name);
            file["images"][0]["coco_url"] = json!(url);
            file["images"][1]["coco_url"] = json!(0);
            assert_clean(&open_bytes(file.to_string()).unwrap());
        }
    }
    assert_refused(open_bytes(changed("/images/0/file_name", Value::Null).to_string()), "no file_name or coco_url");
}

#[test]
fn names_may_differ_in_case_and_unicode_form() {
    for (written, stored) in [("a.png", "A.PNG"), ("C:\\x\\Été/\u{e9}.png", "e\u{301}te\u{301}/E\u{301}.png")] {
        let folder = folder_with(&changed("/images/0/file_name", json!(written)), 2);
        save_black_photo(&folder.path().join(stored), SIZE);
        let dataset = CocoDataset::open(folder.path()).unwrap();
        assert_eq!(dataset.get(0).unwrap().photo.name(), folder.path().join(stored).to_str().unwrap());
    }
    let folder = folder_with(&changed("/images/0/file_name", json!("ab.png")), 2);
    ["Ab.png", "aB.png"].iter().for_each(|name| save_black_photo(&folder.path().join(name), SIZE));
    assert_refused(CocoDataset::open(folder.path()), "ab.png: the photo is missing");

    let folder = folder_with(&changed("/categories/0/name", json!("E\u{301}crou")), 2);
    let valid = CocoDataset::open_with_classes(folder.path(), &["bee".into(), "\u{e9}crou".into()]).unwrap();
    assert_eq!(valid.truth(0).unwrap().objects.labels, [2, 1]);
}

#[test]
fn the_only_folder_of_jpeg_photos_may_be_named_for_labelling() {
    for (extension, is_found) in [("jpg", true), ("png", false)] {
        let folder = folder_with(&Value::Null, 0);
        let text = clean().to_string().replace(".png", &format!(".{extension}"));
        fs::write(folder.path().join("annotations.json"), text).unwrap();
        (0..2).for_each(|at| save_black_photo(&folder.path().join(format!("labelled/{at}.{extension}")), SIZE));
        assert_eq!(CocoDataset::open(folder.path()).is_ok(), is_found);
    }
}

#[test]
fn a_repeated_object_counts_once() {
    let with = |category, window| {
        let mut file = clean();
        let runs = json!({"size": [45, 70], "counts": rectangle(SIZE, window).to_rle()});
        let object = json!({"id": 9, "image_id": 5, "category_id": category, "segmentation": runs});
        file["annotations"].as_array_mut().unwrap().push(object);
        open_bytes(file.to_string()).unwrap()
    };
    let dataset = with(10, [2, 3, 8, 5]);
    assert_clean(&dataset);
    assert_one_problem(&dataset, "annotation 9 of 0.png: it repeats annotation 71; it counts once");
    for other in [with(9, [2, 3, 8, 5]), with(10, [3, 3, 8, 5])] {
        assert!(other.truth(0).unwrap().objects.labels.len() == 3 && other.problems().is_empty());
    }
}

#[test]
fn a_class_of_crowds_alone_is_refused_for_training() {
    let folder = folder_with(&changed("/annotations/1/iscrowd", json!(1)), 2);
    let open = |options| Layout::find(folder.path(), None).unwrap().train.check(&options, |_| ()).into_dataset();
    assert_refused(open(CheckOptions::default()), "every \"bee\" is a crowd region");
    assert_refused(open(CheckOptions::default()), "--crowds-as-objects");
    assert_clean(&open(CheckOptions::default().crowds_as_objects(true)).unwrap());
    assert_eq!(open(CheckOptions::default().classes(&["bee".into(), "ant".into()])).unwrap().counts()[0].crowds, 1);
}

#[test]
fn a_validation_photo_is_left_out_by_its_bytes_and_not_by_its_name() {
    let mut file = clean();
    [file["images"][0]["file_name"], file["images"][1]["file_name"]] = [json!("0.bmp"), json!("1.bmp")];
    let folders = [[1, 2], [3, 1]].map(|levels| {
        let folder = folder_with(&file, 0);
        for (name, level) in ["0.bmp", "1.bmp"].into_iter().zip(levels) {
            image::GrayImage::from_pixel(70, 45, image::Luma([level])).save(folder.path().join(name)).unwrap();
        }
        folder
    });
    let [train, mut valid] = folders.each_ref().map(|folder| CocoDataset::open(folder.path()).unwrap());
    assert_eq!(valid.leave_out_photos_of(&train).len(), 1);
    assert!(valid.len() == 1 && valid.name(0) == "0.bmp");
    assert_one_problem(&valid, "1.bmp: it has the same bytes as the training photo");
}
