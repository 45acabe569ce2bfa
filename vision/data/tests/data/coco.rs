use std::fs;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Mask, Result, Shapes, Target};
use serde_json::{Value, json};

use crate::{SIZE, assert_refused, fixture_path, folder_with, rectangle, save_black_photo};

pub fn clean() -> Value {
    json!({
        "images": [
            {"id": 5, "file_name": "0.png", "width": 70, "height": 45},
            {"id": 3, "file_name": "1.png", "width": 70, "height": 45},
        ],
        "categories": [{"id": 10, "name": "ant"}, {"id": 9, "name": "bee"}, {"id": 0, "name": "insects"}],
        "annotations": [
            {"id": 71, "image_id": 5, "category_id": 10, "bbox": [2, 3, 8, 5], "segmentation": [[2, 3, 10, 3, 10, 8, 2, 8]]},
            {"id": 72, "image_id": 5, "category_id": 9, "bbox": [20, 9, 4, 6], "segmentation": runs(bee()), "iscrowd": 0},
        ],
    })
}

fn ant() -> Mask {
    rectangle(SIZE, [2, 3, 8, 5])
}

fn bee() -> Mask {
    rectangle(SIZE, [20, 9, 4, 6])
}

fn runs(mask: Mask) -> Value {
    json!({"size": [45, 70], "counts": mask.to_rle()})
}

fn target(objects: &[(u32, Mask)]) -> Target {
    let (labels, masks): (_, Vec<_>) = objects.iter().cloned().unzip();
    Target::new(masks.iter().map(Mask::bbox).collect(), labels, masks)
}

pub fn changed(pointer: &str, value: Value) -> Value {
    let mut file = clean();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    file.pointer_mut(parent).unwrap()[key] = value;
    file
}

/// The photos are gone on return, which leaves everything but `get` working.
fn open(file: &Value) -> Result<CocoDataset> {
    CocoDataset::open(folder_with(file, 2).path())
}

#[track_caller]
pub fn assert_clean(dataset: &CocoDataset) {
    assert_eq!(dataset.classes(), ["bee", "ant"]);
    assert_eq!(dataset.truth(0).unwrap().objects, target(&[(2, ant()), (1, bee())]));
}

#[track_caller]
pub fn assert_one_problem(dataset: &CocoDataset, words: &str) {
    assert!(matches!(dataset.problems(), [problem] if problem.to_string().contains(words)), "{:?}", dataset.problems());
}

#[test]
fn photos_keep_the_order_of_the_file_and_classes_take_that_of_their_ids() {
    let folder = folder_with(&clean(), 2);
    let dataset = CocoDataset::open(folder.path().join("annotations.json")).unwrap();
    assert_clean(&dataset);
    assert_eq!((dataset.len(), dataset.problems().len()), (2, 0));
    let [first, second] = [0, 1].map(|index| dataset.get(index).unwrap());
    assert!(first.photo.name().ends_with("0.png") && first.photo.size() == SIZE);
    assert_eq!([first.target, second.target], [dataset.truth(0).unwrap().objects, Target::default()]);
}

#[test]
fn other_spellings_mean_the_same() {
    for (pointer, value) in [
        ("/images/0/id", json!("5")),
        ("/images/0/width", json!(70.0)),
        ("/images/0/height", json!("45")),
        ("/images/0/height", Value::Null),
        ("/images/0/file_name", json!("C:\\Users\\me\\0.png")),
        ("/images/0/file_name", json!("upload/7/0.png")),
        ("/images/0/file_name", json!("/data/upload/3/9f8e7d6c-0.png")),
        ("/images/0/file_name", json!("/data/local-files/?d=photos%5C0.png")),
        ("/images/0/width", json!(-1)),
        ("/categories/0/name", json!(" ant ")),
        ("/annotations/0/segmentation", json!([[2, 3], [10, 3], [10, 8], [2, 8]])),
        ("/annotations/0/segmentation", json!([["2", "3", "10", "3", "10", "8", "2", "8"], []])),
        ("/annotations/0/attributes", json!({"occluded": false})),
        ("/annotations/1/segmentation/counts", bee().to_rle().into_iter().map(f64::from).collect()),
        ("/annotations/0/id", Value::Null),
        ("/annotations/0/category_id", json!(10.0)),
        ("/annotations/0/iscrowd", json!(false)),
        ("/annotations/0/bbox", json!([])),
        ("/annotations/0/bbox", json!(["2", "3", "8.0", "5"])),
        ("/annotations/0/segmentation", json!([2, 3, 10, 3, 10, 8, 2, 8])),
        ("/annotations/1/segmentation/counts", json!(bee().to_compressed_rle())),
    ] {
        let dataset = open(&changed(pointer, value)).unwrap();
        assert_clean(&dataset);
        assert_eq!(dataset.problems(), [], "{pointer}");
    }
}

#[test]
fn a_box_is_kept_as_stated_unless_it_disagrees_with_its_mask() {
    let near = open(&changed("/annotations/0/bbox", json!([1.5, 3, 9, 5.25]))).unwrap();
    assert_eq!(near.truth(0).unwrap().objects.boxes[0], [1.5, 3.0, 10.5, 8.25]);
    for bbox in [json!([2, 3, 10, 8]), json!([0.1, 0.1, 0.2, 0.2]), json!([2, 3, -8, 5]), json!([2, 3, 8])] {
        let dataset = open(&changed("/annotations/0/bbox", bbox)).unwrap();
        assert_clean(&dataset);
        assert_one_problem(&dataset, "annotation 71 of 0.png: its bbox");
    }
}

#[test]
fn objects_without_pixels_are_left_out_and_named() {
    for segmentation in [Value::Null, json!([]), json!([[]]), json!([[1, 1, 5, 5]]), json!([[80, 0, 90, 0, 90, 9]])] {
        let dataset = open(&changed("/annotations/0/segmentation", segmentation)).unwrap();
        assert_eq!(dataset.classes(), ["bee"]);
        assert_eq!(dataset.truth(0).unwrap().objects, target(&[(1, bee())]));
        assert_one_problem(&dataset, "annotation 71 of 0.png");
    }
}

#[test]
fn crowds_are_scored_against_but_not_trained_on() {
    let mut file = changed("/annotations/1/iscrowd", json!(1));
    file["annotations"][1]["category_id"] = json!(10);
    let folder = folder_with(&file, 2);
    let dataset = CocoDataset::open(folder.path()).unwrap();
    assert_eq!(dataset.get(0).unwrap().target, target(&[(1, ant())]));
    assert_eq!(dataset.truth(0).unwrap().crowds, target(&[(1, bee())]));
    file["annotations"][0]["iscrowd"] = json!("true");
    assert_refused(open(&file), "every object is a crowd");
}

#[test]
fn a_second_data_set_takes_the_labels_of_the_first_by_name() {
    let train = open(&clean()).unwrap();
    let folder = folder_with(&changed("/categories", json!([{"id": 9, "name": "ant"}, {"id": 10, "name": "fly"}])), 2);
    let valid = CocoDataset::open_like(folder.path(), &train).unwrap();
    assert_eq!(valid.classes(), train.classes());
    assert_eq!(valid.get(0).unwrap().target, target(&[(2, bee())]));
    assert_one_problem(&valid, "\"fly\" is not one of the expected classes");
    assert_refused(CocoDataset::open_like(folder.path(), &Shapes::new(1, 16, 0)), "none of the expected");
}

#[test]
fn a_category_without_a_name_goes_by_its_id() {
    assert_eq!(open(&changed("/categories/0/name", json!(" "))).unwrap().classes(), ["bee", "category 10"]);
}

#[test]
fn categories_of_one_name_are_one_class() {
    let dataset = open(&changed("/categories/0/name", json!("bee"))).unwrap();
    assert_eq!(dataset.truth(0).unwrap().objects.labels, [1, 1]);
    assert_one_problem(&dataset, "categories 9 and 10");
}

#[test]
fn what_would_train_on_wrong_labels_is_refused() {
    for (pointer, value, cause) in [
        ("/images/1/file_name", json!("2.png"), "2.png: the photo is missing"),
        ("/images/1/file_name", json!("other/0.png"), "both lead to"),
        ("/images/1/file_name", json!("annotations.json"), "not a readable"),
        ("/images/1/id", json!(5), "share the id 5"),
        ("/images/0/width", json!(140), "0.png: the photo is 70x45, but its labels are for 140x45"),
        ("/images/0/width", json!("wide"), "`wide` is not a number"),
        ("/categories/0/id", json!(9), "share the id 9"),
        ("/annotations", json!([]), "no annotations"),
        ("/annotations", json!([{"image_id": 5, "category_id": 9, "bbox": [1, 1, 5, 5]}]), "no annotation has a mask"),
        ("/annotations/0/category_id", json!(4), "annotation 71 of 0.png: its category_id 4"),
        ("/annotations/0/image_id", json!(4), "its image_id 4 is not among"),
        ("/annotations/0/iscrowd", json!(2), "not 0 or 1"),
        ("/annotations/0/segmentation", json!([[2, 3, 10, 3, 10, 8, 2]]), "71 of 0.png: invalid mask"),
        ("/annotations/0/segmentation", json!([[2, 3, 10, 3, 10, 1e30]]), "is not within"),
        ("/annotations/0/segmentation", json!([[0.1, 0.1, 0.9, 0.1, 0.9, 0.9, 0.1, 0.9]]), "not fractions"),
        ("/annotations/0/segmentation", json!([1, 2, [3, 4]]), "mixes numbers with lists"),
        ("/annotations/0/segmentation", json!(vec![[0, 0, 69, 44].repeat(500_000)]), "past the limit"),
        ("/annotations/0/category_id", Value::Null, "it has no category_id"),
        ("/annotations/1/segmentation/size", json!([70, 45]), "for a 45x70 photo"),
        ("/annotations/1/segmentation/counts", json!([5, 5]), "the runs cover 10 pixels"),
        ("/annotations", json!(vec![json!({"image_id": 5, "category_id": 9}); 100_001]), "past the limit"),
    ] {
        assert_refused(open(&changed(pointer, value)), cause);
    }
}

#[test]
fn the_file_must_be_whole_json() {
    let (folder, text) = (folder_with(&clean(), 2), format!("{:#}", clean()));
    let path = folder.path().join("annotations.json");
    let open = |bytes: &[u8]| fs::write(&path, bytes).map(|()| CocoDataset::open(&path)).unwrap();
    assert_clean(&open(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap());
    assert_refused(open(&text.as_bytes()[..200]), "annotations.json: the JSON is cut short");
    assert_refused(open(b"[{}]"), "holds a list");
    assert_refused(open(b"{}"), "missing field `images`");
    fs::File::create(&path).unwrap().set_len(5 << 30).unwrap();
    assert_refused(CocoDataset::open(&path), "past the limit of 4 GiB");
    fs::remove_file(&path).unwrap();
    assert_refused(CocoDataset::open(folder.path()), "holds no COCO .json file");
}

#[test]
fn a_check_lists_every_problem_at_once() {
    let mut file = changed("/images/1/file_name", json!("gone\u{1b}[2J.png"));
    let square = json!([[2, 3, 10, 3, 10, 8, 2, 8]]);
    file["annotations"].as_array_mut().unwrap().extend([
        json!({"id": 1, "image_id": 5, "category_id": 77, "segmentation": square}),
        json!({"id": 2, "image_id": 5, "category_id": 9, "segmentation": [[1, "x"]]}),
        json!({"id": 3, "image_id": 5, "category_id": 9, "segmentation": square, "bbox": [40, 3, 8, 5]}),
        json!({"image_id": 3, "category_id": 9, "segmentation": [[1, 2, 3, 4, 5, 6, 7]]}),
    ]);
    let folder = folder_with(&file, 2);
    let checked = Layout::find(folder.path(), None).unwrap().train.check(&CheckOptions::default(), |_| ());
    let found: Vec<_> = checked.problems().iter().map(|one| (one.annotation.as_deref(), one.refused)).collect();
    let expected = [(Some("1"), true), (Some("2"), true), (Some("3"), false), (None, true), (Some("number 6"), true)];
    assert_eq!(found, expected);
    assert!(checked.problems()[3].to_string().starts_with("gone\\u{1b}[2J.png: the photo is missing"));
    assert_eq!((checked.is_refused(), checked.usable().len()), (true, 1));
    assert_refused(checked.into_dataset(), "(and 3 more)");
}

#[test]
fn counts_are_by_class_and_crowds_can_be_taken_as_objects() {
    let mut file = changed("/annotations/1/iscrowd", json!(1));
    file["annotations"][1]["category_id"] = json!(10);
    let folder = folder_with(&file, 2);
    for (as_objects, expected) in [(false, (1, 1, 40, 1)), (true, (2, 1, 64, 0))] {
        let options = CheckOptions::default().crowds_as_objects(as_objects);
        let counts = Layout::find(folder.path(), None).unwrap().train.check(&options, |_| ()).usable().counts();
        let [ants] = &counts[..] else { panic!("{counts:?}") };
        assert_eq!((ants.objects, ants.images, ants.mask_pixels, ants.crowds), expected);
    }
}

#[test]
fn labels_without_any_category_are_of_one_class() {
    let mut file = changed("/categories", json!([]));
    (0..2).for_each(|at| file["annotations"][at]["category_id"] = Value::Null);
    let dataset = open(&file).unwrap();
    assert_eq!(dataset.classes(), ["object"]);
    assert_one_problem(&dataset, "no annotation has a category_id");
}

#[test]
fn a_seed_picks_the_photos_to_hold_out_and_every_class_keeps_one() {
    let (mut file, photos) = (clean(), 12);
    file["images"] = (0..photos).map(|id| json!({"id": id, "file_name": format!("{id}.png")})).collect();
    let object = |id| json!({"image_id": id, "category_id": if id == 4 { 10 } else { 9 }, "segmentation": runs(bee())});
    file["annotations"] = (0..6).map(object).collect();
    let folder = folder_with(&file, photos);
    let split = |count, seed| {
        let mut train = CocoDataset::open(folder.path()).unwrap();
        let valid = train.hold_out(count, seed);
        assert!(train.counts().iter().all(|class| class.objects > 0) && valid.counts()[0].objects > 0);
        let names = |set: &CocoDataset| Vec::from_iter((0..set.len()).map(|at| set.truth(at).unwrap().image_name));
        assert!(train.len() + valid.len() == photos && names(&valid).iter().all(|name| !names(&train).contains(name)));
        names(&valid)
    };
    assert!(split(3, 0) == split(3, 0) && split(3, 0) != split(3, 1));
    assert!((0..10).all(|seed| split(1, seed).len() == 1 && split(photos, seed).len() == photos - 2));
    assert!(open(&clean()).unwrap().hold_out(1, 0).is_empty());
}

#[test]
fn the_stated_size_tells_which_way_up_the_labels_are() {
    // As stored, each photo is 64x32 and red at the top left.
    for (name, [width, height], red_corner, problem) in [
        ("exif6.jpg", [32, 64], false, None),
        ("exif6.jpg", [64, 32], true, Some("used as stored")),
        ("exif3.jpg", [64, 32], false, Some("turned upright")),
    ] {
        let image = json!({"id": 3, "file_name": name, "width": width, "height": height});
        let mut file = clean();
        file["images"][1] = image;
        let folder = folder_with(&file, 1);
        fs::copy(fixture_path(name), folder.path().join(name)).unwrap();
        let dataset = CocoDataset::open(folder.path()).unwrap();
        let photo = dataset.get(1).unwrap().photo;
        assert_eq!((photo.size(), matches!(photo.rgb(), [200..=255, 0..=60, ..])), ([width, height], red_corner));
        problem.map_or_else(|| assert!(dataset.problems().is_empty()), |words| assert_one_problem(&dataset, words));
    }
}

#[test]
fn a_photo_that_changes_after_opening_is_an_error() {
    let folder = folder_with(&clean(), 2);
    let dataset = CocoDataset::open(folder.path()).unwrap();
    save_black_photo(&folder.path().join("1.png"), [9, 9]);
    assert_refused(dataset.get(1), "1.png: its size has changed");
}

#[test]
fn a_cut_is_found_from_the_ends_and_damage_in_the_middle_by_decoding() {
    let folder = folder_with(&clean(), 2);
    let (path, source) = (folder.path().join("1.png"), Layout::find(folder.path(), None).unwrap().train);
    let open = |decoded| source.check(&CheckOptions::default().decode_up_to(decoded), |_| ()).into_dataset();
    let mut bytes = fs::read(&path).unwrap();
    let pixels = bytes.windows(4).position(|name| name == b"IDAT").unwrap() + 4;
    bytes[pixels..pixels + 8].fill(0xFF);
    fs::write(&path, &bytes).unwrap();
    assert_clean(&open(1).unwrap());
    assert_refused(open(2), "1.png: cannot be decoded");
    for whole in [bytes, fs::read(fixture_path("grey.jpg")).unwrap()] {
        fs::write(&path, &whole[..whole.len() - 9]).unwrap();
        assert_refused(open(0), "1.png: the file is cut short");
    }
}
