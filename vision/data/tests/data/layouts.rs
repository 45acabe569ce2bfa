use std::fs;
use std::path::Path;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Source};
use serde_json::json;
use tempfile::TempDir;

use crate::coco::{assert_clean, changed, clean};
use crate::{SIZE, assert_refused, save_black_photo};

/// Each set is an annotation file and the folder of its photos.
fn folder_of(sets: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (file, photos) in sets {
        let file = root.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, clean().to_string()).unwrap();
        ["0.png", "1.png"].iter().for_each(|name| save_black_photo(&root.path().join(photos).join(name), SIZE));
    }
    root
}

#[track_caller]
fn assert_reads(source: &Source, root: &Path, (file, photos): (&str, &str)) {
    let dataset = source.check(&CheckOptions::default(), |_| ()).into_dataset().unwrap();
    assert_clean(&dataset);
    assert_eq!(source.path(), root.join(file));
    let photo = fs::canonicalize(dataset.truth(0).unwrap().image_name).unwrap();
    assert_eq!(photo, fs::canonicalize(root.join(photos).join("0.png")).unwrap());
}

#[test]
fn one_set_is_found_by_its_file_or_its_folder() {
    for set in [
        ("_annotations.coco.json", "."),
        ("annotations.json", "images"),
        ("result.json", "images"),
        ("labels.json", "data"),
        ("annotations.json", "JPEGImages"),
        ("annotations/all.json", "day one"),
        ("via_project_coco.json", "."),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("annotations/instances_default.json", "images"),
        ("train/_annotations.coco.json", "train"),
    ] {
        let root = folder_of(&[set]);
        for data in [root.path(), &root.path().join(set.0)] {
            let layout = Layout::find(data, None).unwrap();
            assert_reads(&layout.train, root.path(), set);
            assert_eq!(layout.valid, None);
        }
    }
}

#[test]
fn training_and_validation_sets_are_told_apart() {
    for sets in [
        [("train/_annotations.coco.json", "train"), ("valid/_annotations.coco.json", "valid")],
        [("train/via_coco.json", "train"), ("val/via_coco.json", "val")],
        [("annotations/instances_train2017.json", "train2017"), ("annotations/instances_val2017.json", "val2017")],
        [
            ("annotations/instances_Train.json", "images/Train"),
            ("annotations/instances_Validation.json", "images/Validation"),
        ],
        [("train.json", "images"), ("val.json", "images")],
        [("train2017/annotations.json", "train2017"), ("val2017/annotations.json", "val2017")],
        [("train/labels.json", "train/data"), ("my_val/labels.json", "my_val/data")],
        [("annotations/train.json", "train2017"), ("annotations/val.json", "val2017")],
        [("bolts_train.json", "data/train"), ("bolts_val.json", "data/val")],
    ] {
        let root = folder_of(&[sets[0], sets[1], ("test/_annotations.coco.json", "test")]);
        if sets[0].0.starts_with("annotations/instances_") {
            fs::write(root.path().join("annotations/captions_train2017.json"), "{}").unwrap();
        }
        let layout = Layout::find(root.path(), None).unwrap();
        assert_reads(&layout.train, root.path(), sets[0]);
        assert_reads(&layout.valid.unwrap(), root.path(), sets[1]);
    }
}

#[test]
fn a_given_folder_of_photos_is_the_only_place_to_look() {
    let set = ("export/result.json", "elsewhere");
    let root = folder_of(&[set, ("export/result.json", "export")]);
    let find = |images: &str| Layout::find(root.path().join("export"), Some(&root.path().join(images)));
    assert_reads(&find("elsewhere").unwrap().train, root.path(), set);
    assert_refused(find("nowhere"), "nowhere");
    fs::remove_file(root.path().join("elsewhere/0.png")).unwrap();
    assert!(find("elsewhere").unwrap().train.check(&CheckOptions::default(), |_| ()).is_refused());
}

#[test]
fn a_name_keeps_as_many_of_its_folders_as_can_be_found() {
    let root = folder_of(&[("annotations.json", "."), ("annotations.json", "JPEGImages")]);
    let file = changed("/images/0/file_name", json!("D:\\work\\JPEGImages\\0.png"));
    fs::write(root.path().join("annotations.json"), file.to_string()).unwrap();
    assert_reads(&Layout::find(root.path(), None).unwrap().train, root.path(), ("annotations.json", "JPEGImages"));
}

#[test]
fn a_folder_that_leaves_a_choice_is_refused() {
    let root = folder_of(&[("first.json", "."), ("second.json", ".")]);
    assert_refused(Layout::find(root.path(), None), "2 JSON files, such as first.json and second.json");
    assert_refused(Layout::find(root.path().join("absent"), None), "absent");
    let root = folder_of(&[("train2014/annotations.json", "train2014"), ("train2017/annotations.json", "train2017")]);
    assert_refused(Layout::find(root.path(), None), "train2014 and train2017 are named for one split");
}

#[test]
fn an_archive_is_refused_as_one() {
    let root = tempfile::tempdir().unwrap();
    for name in ["export.zip", "export.tar.gz"] {
        fs::write(root.path().join(name), b"PK\x03\x04\xFF").unwrap();
        assert_refused(Layout::find(root.path().join(name), None), "it is an archive; unpack it");
    }
}

#[test]
fn images_that_only_share_the_names_of_the_photos_are_not_taken() {
    for set in [("annotations.json", "masks"), ("annotations.json", "Visualization"), ("val.json", "train")] {
        let root = folder_of(&[set]);
        assert_refused(CocoDataset::open(root.path().join(set.0)), "0.png: the photo is missing");
    }
    let root = folder_of(&[("annotations.json", "before"), ("annotations.json", "after")]);
    assert_refused(CocoDataset::open(root.path()), "0.png: the photo is missing");
}
