use std::fs;
use std::path::Path;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout};
use tempfile::TempDir;

use crate::mask_meanings::{Coding, HALVES, SPOTS, indices, objects, open_as_classes, save};
use crate::{SIZE, assert_refused, save_black_photo};

const PALETTE: [[u8; 3]; 4] = [[0; 3], [128, 0, 0], [0, 128, 0], [128, 128, 0]];
const LABELME_NAMES: (&str, &str) = ("class_names.txt", "_background_\nnut\nbolt");

/// In each photo an object of class 2 is cut in two, and two of class 1 touch.
fn export(stems: &[&str], ending: &str, [objects, classes]: [Coding; 2], texts: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let windows = [HALVES[0], HALVES[1], SPOTS[1], [30, 30, 5, 5]];
    for stem in stems {
        save_black_photo(&root.path().join(format!("JPEGImages/{stem}.jpg")), SIZE);
        for (kind, coding, values) in [("Object", objects, [1, 1, 2, 3]), ("Class", classes, [2, 2, 1, 1])] {
            let patches = Vec::from_iter(windows.into_iter().zip(values));
            save(&root.path().join(format!("Segmentation{kind}{ending}/{stem}.png")), coding, indices(&patches));
            save_black_photo(&root.path().join(format!("Segmentation{kind}Visualization/{stem}.jpg")), SIZE);
        }
    }
    for (name, text) in texts {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), text).unwrap();
    }
    root
}

#[track_caller]
fn assert_whole(root: &Path, classes: [&str; 2]) -> CocoDataset {
    let dataset = CocoDataset::open(root).unwrap();
    assert_eq!(dataset.classes(), classes);
    assert_eq!(objects(&dataset, 0), [(2, [2, 2, 20, 10]), (1, SPOTS[1]), (1, [30, 30, 5, 5])]);
    dataset
}

#[test]
fn labelme_names_the_classes_by_index() {
    for (ending, coding) in [("", Coding::Palette(&PALETTE)), ("PNG", Coding::Palette(&PALETTE)), ("", Coding::Grey)] {
        let arrays = [("SegmentationClass/a.npy", ""), ("SegmentationObject/a.npy", "")];
        let root = export(&["a"], ending, [coding; 2], &[LABELME_NAMES, arrays[0], arrays[1]]);
        assert_eq!(assert_whole(root.path(), ["nut", "bolt"]).problems(), []);
    }
}

#[test]
fn cvat_names_the_classes_by_colour_and_lists_the_splits() {
    let labels = "# label:color_rgb:parts:actions\nbackground:9,9,9::\nhex nut:250,50,83::\nm6: bolt:128,0,0::\n";
    let lists =
        [("ImageSets/Segmentation/Train.txt", "day 1/a.b\nc\n"), ("ImageSets/Segmentation/Validation.txt", "d")];
    let codings = [
        Coding::Colours(&[[0; 3], [0, 0, 128], [0, 128, 0], [128, 0, 0]]),
        Coding::Colours(&[[9; 3], [250, 50, 83], [128, 0, 0]]),
    ];
    let root = export(&["day 1/a.b", "c", "d", "held"], "", codings, &[("labelmap.txt", labels), lists[0], lists[1]]);
    let train = assert_whole(root.path(), ["hex nut", "m6: bolt"]);
    assert!(train.len() == 2 && train.name(1) == "day 1/a.b.jpg" && train.problems().is_empty());
    let valid = Layout::find(root.path(), None).unwrap().valid.unwrap().check(&CheckOptions::default(), |_| ());
    assert!(valid.usable().len() == 1 && valid.usable().name(0) == "d.jpg");
}

#[test]
fn the_default_subset_of_cvat_is_kept_apart_from_the_others() {
    for (other, has_valid) in [("ImageSets/Segmentation/Test.txt", false), ("ImageSets/Segmentation/val.txt", true)] {
        let texts = [LABELME_NAMES, ("ImageSets/Segmentation/default.txt", "a"), (other, "b")];
        let root = export(&["a", "b"], "", [Coding::Grey; 2], &texts);
        assert_eq!(assert_whole(root.path(), ["nut", "bolt"]).len(), 1);
        assert_eq!(Layout::find(root.path(), None).unwrap().valid.is_some(), has_valid);
    }
}

#[test]
fn without_a_file_of_names_the_classes_are_those_of_pascal_voc() {
    let root = export(&["a"], "", [Coding::Palette(&PALETTE), Coding::Colours(&PALETTE)], &[]);
    assert_eq!(
        assert_whole(root.path(), ["aeroplane", "bicycle"]).problems()[0].action,
        "they take Pascal VOC's names"
    );
}

#[test]
fn masks_of_classes_alone_are_read_only_when_asked() {
    let root = export(&["a"], "", [Coding::Palette(&PALETTE); 2], &[LABELME_NAMES]);
    fs::remove_dir_all(root.path().join("SegmentationObject")).unwrap();
    assert_refused(CocoDataset::open(root.path()), "--masks-as-classes");
    let dataset = open_as_classes(root.path()).unwrap();
    assert_eq!(objects(&dataset, 0), [(1, [20, 30, 15, 10]), (2, HALVES[0]), (2, HALVES[1])]);
}

#[test]
fn an_object_whose_class_is_not_known_is_named() {
    let root = export(&["a", "b"], "", [Coding::Grey; 2], &[LABELME_NAMES]);
    let classes = root.path().join("SegmentationClass/b.png");
    save(&classes, Coding::Grey, indices(&[([0, 0, 30, 45], 1)]));
    let problems = Vec::from_iter(CocoDataset::open(root.path()).unwrap().problems().iter().map(ToString::to_string));
    assert!(matches!(&problems[..], [one] if one.starts_with("annotation 3") && one.contains("have no class")));
    save(&classes, Coding::Grey, indices(&[([0, 0, 70, 45], 3)]));
    assert_refused(CocoDataset::open(root.path()), "b.png: its value 3 is not a class of");
    save_black_photo(&classes, [9, 9]);
    assert_refused(CocoDataset::open(root.path()), "b.png is 9x9");
    fs::remove_file(classes).unwrap();
    assert_refused(CocoDataset::open(root.path()), "b.png: its mask of classes is missing");
}
