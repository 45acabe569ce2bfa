use ebbtide_vision_data::Dataset;

use super::{BOLT, Export, NUT, assert_holds, assert_warns, corners, is_as_stored, objects};
use crate::{SIZE, assert_refused};

const NAMES: &str = "names: [bolt, nut]\n";

pub fn line(class: usize, polygon: &[[f64; 2]]) -> String {
    let point = |[x, y]: &[f64; 2]| format!(" {:.6} {:.6}", x / SIZE[0] as f64, y / SIZE[1] as f64);
    format!("{class}{}\n", String::from_iter(polygon.iter().map(point)))
}

fn both() -> String {
    line(0, &corners(BOLT)) + &line(1, &corners(NUT))
}

/// `a` has both objects and `b` none, and the validation photo a nut. `*` stands for `images` and `labels`.
fn export(train: &str, valid: &str) -> Export {
    let photo = |folder: &str, name| format!("{}/{name}.png", folder.replace('*', "images"));
    let export = Export::with(&[&photo(train, "a"), &photo(train, "b"), &photo(valid, "a")]);
    export.write(&format!("{}/a.txt", train.replace('*', "labels")), both());
    export.write(&format!("{}/a.txt", valid.replace('*', "labels")), line(1, &corners(NUT)));
    export
}

#[track_caller]
fn assert_reads(export: &Export, data: &str, images: Option<&str>) {
    let (train, valid) = export.sets(data, images).unwrap();
    assert_holds(&train, &[&[("bolt", BOLT), ("nut", NUT)], &[]]);
    assert_holds(&valid.unwrap(), &[&[("nut", NUT)]]);
    assert_warns(&train, &[]);
}

fn one_photo(labels: &str) -> Export {
    let export = Export::with(&["images/a.png"]);
    export.write("data.yaml", format!("train: images\n{NAMES}")).write("labels/a.txt", labels);
    export
}

#[test]
fn paths_are_found_wherever_the_set_was_made() {
    for (train, valid, paths) in [
        ("train/*", "valid/*", "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        ("*/train", "*/val", "path: /content/parts # root\r\ntrain: images/train\r\nval: images/val\r\ntest:"),
        ("*/train", "*/val", "train: C:\\sets\\parts\\images\\train\nval: C:\\sets\\parts\\Images\\Val\\"),
        ("parts/*/train", "parts/*/val", "path: ../datasets/parts\ntrain: images/train\nval: images/val"),
        ("parts/*/train", "parts/*/val", "path: old\npath: parts\ntrain: [images/train]\nvalidation: ./images/val"),
        ("datasets/parts/*/train", "datasets/parts/*/val", "path: parts\ntrain: images/train\nval: images/val"),
        ("train/*", "val/*", "train: train\nval: val\ndownload: |\n  import os\nflip_idx: [0, 1]"),
        ("*/train", "*/val", "train: images/train\rval: images/val"),
        ("one", "two", "train: one\nval: two"),
    ] {
        let export = export(&format!("set/{train}"), &format!("set/{valid}"));
        export.write("set/parts.yaml", format!("{paths}\r{NAMES}"));
        // Another export's photos, where Roboflow's path leads if it is taken at its word.
        crate::save_black_photo(&export.path("train/images/other.png"), SIZE);
        assert_reads(&export, "set", None);
        assert_reads(&export, "set/parts.yaml", None);
    }
}

#[test]
fn lists_of_photos_are_read() {
    let export = export("*/Train", "*/Validation");
    export.write("data.yaml", format!("Train: Train.txt\nValidation: Validation.txt\npath: .\n{NAMES}"));
    export.write("Validation.txt", "data/images/Validation/a.png\n");
    for list in [
        "data/images/Train/a.png\r\ndata/images/Train/b.png\r\n\r\n",
        "./images/Train/a.png\n./images/Train/b.png",
        "D:\\set\\images\\Train\\a.png\nb.png",
    ] {
        assert_reads(export.write("Train.txt", list), "", None);
    }
    assert_holds(&export.open("Validation.txt").unwrap(), &[&[("nut", NUT)]]);
    std::fs::rename(export.path("images"), export.path("kept apart")).unwrap();
    assert_refused(export.open(""), "a.png: the photo is missing");
    assert_reads(&export, "", Some("kept apart"));
    export.write("data.yaml", format!("day one: Validation.txt\n{NAMES}"));
    assert_holds(&export.sets("", Some("kept apart")).unwrap().0, &[&[("nut", NUT)]]);
}

#[test]
fn a_list_under_another_key_goes_by_that_keys_words_or_is_named() {
    let export = export("*/one", "*/two");
    export.write("one.txt", "images/one/a.png\nimages/one/b.png").write("two.txt", "images/two/a.png");
    export.write("data.yaml", format!("day 1: one.txt\nmy_val: two.txt\nmy_test: two.txt\n{NAMES}"));
    assert_reads(&export, "", None);
    export.write("data.yaml", format!("Train: one.txt\nday 2: two.txt\n{NAMES}"));
    assert_warns(&export.open("").unwrap(), &["two.txt is under neither train nor val"]);
}

#[test]
fn a_missing_validation_set_is_not_taken_from_other_photos() {
    let export = export("train2017/*", "*");
    export.write("data.yaml", format!("train: train2017/images\nval: val2017/images\n{NAMES}"));
    let (train, valid) = export.sets("", None).unwrap();
    assert!(valid.is_none());
    assert_warns(&train, &["there is no validation set"]);
}

#[test]
fn photos_may_be_kept_apart() {
    let export = export("*/train", "*/val");
    export.write("data.yaml", format!("train: images/train\nval: images/val\n{NAMES}"));
    std::fs::rename(export.path("images"), export.path("shots")).unwrap();
    assert_refused(export.open(""), "name their folder with --images");
    assert_reads(&export, "", Some("shots"));
    // In one folder for both splits, a photo without labels here may have them in the other.
    assert_holds(&export.sets("", Some("shots/train")).unwrap().0, &[&[("bolt", BOLT), ("nut", NUT)]]);
}

#[test]
fn a_set_needs_no_yaml_file() {
    for (train, valid) in [("*/train", "*/val"), ("train/*", "valid/*"), ("train", "val")] {
        let export = export(train, valid);
        let unnamed = export.open("").unwrap();
        assert_eq!(unnamed.classes(), ["class 0", "class 1"]);
        assert_warns(&unnamed, &["they are called by their numbers"]);
        export.write("classes.txt", "bolt\r\nnut\r\n").write("notes.json", r#"{"categories": [], "info": {}}"#);
        assert_reads(&export, "", None);
        assert_holds(&export.open(&valid.replace('*', "images")).unwrap(), &[&[("nut", NUT)]]);
        assert_reads(export.write("classes.txt", "").write("data.yaml", NAMES), "", None);
    }
}

#[test]
fn names_are_a_list_or_a_map() {
    let export = one_photo(&both());
    for (names, classes) in [
        ("names:\n- nut\n- bolt", ["nut", "bolt"]),
        ("names:\n  1: nut\n  0: bolt\n  7: unused", ["bolt", "nut"]),
        ("names: {'0': bolt, \"1\": 'nut, large'}", ["bolt", "nut, large"]),
        ("names: [no, 007]", ["no", "007"]),
        ("names: {0: 1.50, 1: true}", ["1.50", "true"]),
        ("nc: 2", ["class 0", "class 1"]),
    ] {
        let dataset = export.write("data.yaml", format!("\u{FEFF}train: images\n{names}")).open("").unwrap();
        assert_eq!(dataset.classes(), classes);
    }
    assert_refused(export.write("data.yaml", "train: images\nnames: [bolt]").open(""), "class 1 is not among the 1");
    assert_refused(export.write("data.yaml", "train: images\nnames: {0: a, 0: b}").open(""), "comes twice");
}

#[test]
fn a_validation_set_that_is_absent_or_the_same_is_none() {
    let export = one_photo(&both());
    for (valid, warning) in [("../valid/images", "is missing"), ("./images/", "its val is its train")] {
        export.write("data.yaml", format!("train: images\nval: {valid}\n{NAMES}"));
        let (train, valid) = export.sets("", None).unwrap();
        assert!(valid.is_none());
        assert_warns(&train, &[warning]);
    }
}

#[test]
fn lines_are_read_as_editors_and_predictors_leave_them() {
    for text in [
        both().replace('\n', "\r\n"),
        both().replace('\n', "\r"),
        both().replace(' ', "\t").replace('\n', " \n\n"),
        format!("\u{FEFF}0.0{}", &both()[1..]),
        both().replace('\n', " 0.93\n"),
    ] {
        assert_holds(&one_photo(&text).open("").unwrap(), &[&[("bolt", BOLT), ("nut", NUT)]]);
    }
    let export = one_photo(&(both() + "1 0.5 0.5 0.1 0.1\n"));
    let dataset = export.write("labels/gone.txt", both()).write("labels/classes.txt", "bolt\nnut").open("").unwrap();
    assert_holds(&dataset, &[&[("bolt", BOLT), ("nut", NUT)]]);
    assert_warns(&dataset, &["gone.txt: its photo is missing", "a.txt: it is a box"]);
    assert_eq!(dataset.problems()[1].annotation.as_deref(), Some("on line 3"));
}

#[test]
fn what_is_not_segmentation_is_refused() {
    for (text, cause) in [
        ("0 0.5 0.5 0.1 0.1\n1 0.2 0.2 0.1 0.1 0.9".into(), "only boxes"),
        ("0 0.5 0.5 0.2 0.2 0.4 0.4 2 0.6 0.6 1".into(), "pose set"),
        ("0 7 9 28 9 28 18".into(), "7 is not a fraction"),
        (both() + "0 0.1 0.1 0.5 0.1 0.5 0.5 0.1", "odd number"),
        (both() + "0 0.1 0.1", "too few"),
        (both().replace('.', ","), "`0,100000` is not a number"),
        ("-1 0.1 0.1 0.5 0.1 0.5 0.5".into(), "not a class's number"),
        ("0 nan 0.1 0.5 0.1 0.5 0.5".into(), "`nan` is not a number"),
    ] {
        assert_refused(one_photo(&text).open(""), cause);
    }
    let export = one_photo(&both());
    crate::save_black_photo(&export.path("images/a.jpg"), SIZE);
    assert_refused(export.open(""), "the same labels as a.jpg");
    export.write("data.yaml", format!("train: images\nkpt_shape: [2, 2]\n{NAMES}"));
    ["", "images"].iter().for_each(|data| assert_refused(export.open(data), "kpt_shape"));
}

#[test]
fn a_yaml_file_has_limits() {
    let level = |at: usize| format!("a{}: &a{0} [{}]\n", at + 1, format!("*a{at}, ").repeat(10));
    let aliases = format!("a0: &a0 x\n{}", String::from_iter((0..12).map(level)));
    let nested = format!("a: {}{}\n", "[".repeat(100), "]".repeat(100));
    let export = one_photo(&both());
    for (text, cause) in [(aliases, "budget"), (nested, "budget"), ("#".repeat(17 << 20), "limit of 16 MiB")] {
        assert_refused(export.write("data.yaml", format!("train: images\n{NAMES}{text}")).open(""), cause);
    }
}

#[test]
fn photos_are_turned_upright() {
    let export = one_photo("0 0 0 0.2 0 0.2 0.1 0 0.1");
    std::fs::remove_file(export.path("images/a.png")).unwrap();
    export.turned_photo("images/a.jpg", 6);
    let dataset = export.open("").unwrap();
    assert!(!is_as_stored(&dataset));
    assert_eq!(objects(&dataset, 0)[0].1.window(), [0, 0, 9, 7]);
    assert_warns(&dataset, &[]);
}
