use ebbtide_vision_data::{Dataset, Mask};
use image::ImageFormat;
use serde_json::{Value, json};

use super::{
    BOLT, Export, NUT, assert_holds, assert_is_ellipse, assert_warns, base64, corners, encoded, grey, is_as_stored,
    objects,
};
use crate::{SIZE, assert_refused, rectangle};

pub fn shape(label: &str, kind: &str, points: &[[f64; 2]]) -> Value {
    json!({"label": label, "points": points, "group_id": null, "shape_type": kind, "flags": {}, "mask": null})
}

pub fn file(photo: &str, shapes: &[Value]) -> Value {
    json!({
        "version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": photo, "imageData": null,
        "imageHeight": SIZE[1], "imageWidth": SIZE[0],
    })
}

pub fn painted(label: &str, mask: &Mask) -> Value {
    let [left, top, width, height] = mask.window();
    let png = encoded(grey([width, height], |x, y| mask.get(left + x, top + y).into()), ImageFormat::Png);
    let ends = corners([left, top, width - 1, height - 1]);
    with(shape(label, "mask", &[ends[0], ends[2]]), "mask", base64(&png))
}

fn with(mut value: Value, key: &str, new: impl Into<Value>) -> Value {
    value[key] = new.into();
    value
}

fn bolt(photo: &str) -> Value {
    file(photo, &[shape("bolt", "polygon", &corners(BOLT))])
}

fn one_photo(shapes: &[Value]) -> Export {
    let export = Export::with(&["a.png"]);
    export.write("a.json", file("a.png", shapes).to_string());
    export
}

#[test]
fn files_lie_beside_the_photos_or_in_their_own_folder() {
    for (labels, photo, written) in [
        ("a.json", "a.png", "a.png"),
        ("a.json", "a.png", "C:\\Users\\me\\A.PNG"),
        ("a.json", "a.png", "before renaming.png"),
        ("a.json", "a.png", "a.jpg"),
        ("a.json", "images/a.png", "a.png"),
        ("labels/a.json", "images/a.png", "..\\images\\a.png"),
        ("annotations/a.json", "images/a.png", "a.png"),
        ("json/a.json", "a.png", "../old/a.png"),
        ("labels/day 1/a.json", "images/day 1/a.png", "a.png"),
        ("labelled/a.json", "labelled/a.png", "a.png"),
    ] {
        let export = Export::with(&[photo]);
        let dataset = export.write(labels, bolt(written).to_string()).open("").unwrap();
        assert_holds(&dataset, &[&[("bolt", BOLT)]]);
        assert_warns(&dataset, &[]);
    }
    for (labels, photos) in [("#", "#"), ("labels/#", "images/#"), ("#/labels", "#/images")] {
        let name = |folder: &str, split, name| format!("{}/{name}", folder.replace('#', split));
        let export = Export::with(&[&name(photos, "train", "a.png"), &name(photos, "val", "a.png")]);
        export.write(&name(labels, "train", "a.json"), bolt("a.png").to_string());
        export.write(&name(labels, "val", "a.json"), bolt("a.png").to_string());
        let (train, valid) = export.sets("", None).unwrap();
        for (set, split) in [(train, "train"), (valid.unwrap(), "val")] {
            assert_holds(&set, &[&[("bolt", BOLT)]]);
            let photo = export.path(&name(photos, split, "a.png"));
            assert_eq!(set.path(0).canonicalize().unwrap(), photo.canonicalize().unwrap());
        }
    }
}

#[test]
fn only_photos_with_a_file_count() {
    let export = Export::with(&["a.png", "b.png", "c.png"]);
    export.write("a.json", bolt("a.png").to_string()).write("b.json", file("b.png", &[]).to_string());
    let dataset = export.write("settings.json", r#"{"zoom": 2}"#).open("").unwrap();
    assert_holds(&dataset, &[&[("bolt", BOLT)], &[]]);
    assert_warns(&dataset, &["settings.json: it is not a labelme file", "c.png: it has no file of labels"]);
    assert_holds(&export.open("a.json").unwrap(), &[&[("bolt", BOLT)]]);
    assert_refused(export.write("c.json", &bolt("c.png").to_string()[..90]).open(""), "c.json: the JSON is cut short");
    export.write("c.json", bolt("c.png").to_string()).write("d.json", bolt("d.png").to_string());
    assert_refused(export.open(""), "the photo is missing");
    assert_refused(export.write("d.json", "").open(""), "d.json");
}

#[test]
fn two_files_for_one_photo_are_refused() {
    let export = Export::with(&["images/a.png"]);
    export.write("new/1/a.json", bolt("../../images/a.png").to_string());
    assert_refused(export.write("new/2/a.json", bolt("../../images/a.png").to_string()).open(""), "both lead to");
}

#[test]
fn an_embedded_photo_stands_in_for_one_that_is_missing_or_another() {
    let white = encoded(grey(SIZE, |_, _| 255), ImageFormat::Png);
    let export = Export::with(&["b.png", "e.png"]);
    crate::save_black_photo(&export.path("c.png"), [35, 22]);
    for (name, photo) in [("a", "a.png"), ("b", "b.png"), ("c", "c.png"), ("d", "e.png")] {
        export.write(&format!("{name}.json"), with(bolt(photo), "imageData", base64(&white)).to_string());
    }
    let dataset = export.open("").unwrap();
    assert_holds(&dataset, &[&[("bolt", BOLT)][..]; 4]);
    assert_eq!([0, 1, 2, 3].map(|index| dataset.get(index).unwrap().photo.rgb()[0]), [255, 0, 255, 255]);

    let other = Export::with(&[]);
    let mut copy = other.write("z.png", &white).write("z.json", bolt("z.png").to_string()).open("").unwrap();
    assert_eq!(copy.leave_out_photos_of(&dataset).len(), 1);
    export.write("a.json", with(bolt("a.png"), "imageData", "not a photo!").to_string());
    assert_refused(export.open(""), "its imageData is not Base64");
}

#[test]
fn each_kind_of_shape_is_read() {
    let [a, b, c, d] = corners(NUT)[..] else { unreachable!() };
    for nut in [
        shape("nut", "rectangle", &[c, a]),
        shape("nut", "rectangle", &[b, d]),
        shape("nut", "rectangle", &[a, b, c, d]),
        shape("nut", "rectangle", &[a, b, d, c]),
        shape("nut", "rotation", &[b, c, d, a]),
        shape("nut", "linestrip", &[a, b, c, d, a]),
        with(shape("nut", "", &[a, b, c, d]), "shape_type", Value::Null),
        painted("nut", &rectangle(SIZE, NUT)),
    ] {
        let export = one_photo(&[nut, shape("bolt", "polygon", &corners(BOLT))]);
        let dataset = export.open("").unwrap();
        assert_holds(&dataset, &[&[("nut", NUT), ("bolt", BOLT)]]);
        assert_eq!(dataset.classes(), ["bolt", "nut"]);
    }
    let export = one_photo(&[shape("nut", "circle", &[[30.0, 20.0], [39.0, 32.0]])]);
    assert_is_ellipse(&objects(&export.open("").unwrap(), 0)[0].1, [30.0, 20.0], [15.0; 2], 0.0);
    assert_warns(&one_photo(&[shape("nut", "rectangle", &[a, c])]).open("").unwrap(), &["every object is a rectangle"]);
    assert_refused(one_photo(&[shape("nut", "circle", &[a])]).open(""), "a circle cannot have 1 points");
    assert_refused(one_photo(&[shape("nut", "mask", &[a, c])]).open(""), "it has no mask");
    assert_refused(one_photo(&[shape("nut", "spline", &[a, b, c])]).open(""), "\"spline\" is not known");
}

#[test]
fn points_lines_and_ignored_regions_are_no_objects() {
    let export = one_photo(&[
        shape("tip", "point", &[[2.0, 2.0]]),
        shape("__ignore__", "polygon", &corners(NUT)),
        shape("bolt", "polygon", &corners(BOLT)),
        shape("crack", "linestrip", &corners(NUT)),
    ]);
    let dataset = export.open("").unwrap();
    assert_holds(&dataset, &[&[("bolt", BOLT)]]);
    assert_warns(&dataset, &["\"point\"", "__ignore__", "does not close"]);
}

#[test]
fn a_group_of_one_label_is_one_object() {
    let grouped = |shape, id: usize| with(shape, "group_id", id);
    let export = one_photo(&[
        grouped(shape("bolt", "polygon", &corners([7, 9, 12, 9])), 0),
        grouped(shape("nut", "polygon", &corners(NUT)), 0),
        grouped(painted("bolt", &rectangle(SIZE, [15, 9, 13, 9])), 0),
        grouped(shape("bolt", "polygon", &corners([1, 1, 4, 4])), 1),
    ]);
    assert_holds(&export.open("").unwrap(), &[&[("bolt", BOLT), ("nut", NUT), ("bolt", [1, 1, 4, 4])]]);
}

#[test]
fn exif_counts_as_in_the_tool_that_wrote_the_file() {
    let export = Export::with(&[]);
    let of_any_labeling = file("a.jpg", &[with(shape("bolt", "polygon", &corners(BOLT)), "kie_linking", json!([]))]);
    let upright = with(with(bolt("a.jpg"), "imageWidth", SIZE[1]), "imageHeight", SIZE[0]);
    for (orientation, labels, as_stored) in
        [(3, bolt("a.jpg"), false), (3, of_any_labeling, true), (6, upright, false), (6, bolt("a.jpg"), true)]
    {
        export.turned_photo("a.jpg", orientation);
        let dataset = export.write("a.json", labels.to_string()).open("").unwrap();
        assert_eq!((is_as_stored(&dataset), dataset.problems().len()), (as_stored, as_stored.into()));
    }
}

#[test]
fn spellings_of_one_label_are_one_class() {
    let labels = ["Bolt", "bolt", "bolt", "bolt.", "ｂｏｌｔ", "e\u{301}crou", "\u{e9}crou", "A", "a"];
    let shapes = labels.iter().zip(0..).map(|(label, at)| shape(label, "polygon", &corners([at * 5, 0, 4, 4])));
    let dataset = one_photo(&Vec::from_iter(shapes)).open("").unwrap();
    assert_eq!(dataset.classes(), ["A", "a", "bolt", "\u{e9}crou"]);
    assert_warns(&dataset, &["is another spelling of"; 4]);
}
