use serde_json::{Value, json};

use super::{BOLT, Export, NUT, assert_holds, assert_is_ellipse, assert_warns, corners, is_as_stored, objects};
use crate::assert_refused;

pub fn outline(name: &str, corners: &[[f64; 2]]) -> Value {
    let [xs, ys] = [0, 1].map(|axis| Vec::from_iter(corners.iter().map(|corner| corner[axis])));
    json!({"name": name, "all_points_x": xs, "all_points_y": ys})
}

pub fn region(shape: Value, attributes: Value) -> Value {
    json!({"shape_attributes": shape, "region_attributes": attributes})
}

pub fn record(photo: &str, regions: Value) -> Value {
    json!({"filename": photo, "size": 1, "regions": regions, "file_attributes": {}})
}

fn both([first, second]: [Value; 2]) -> Value {
    let [x, y, width, height] = NUT;
    let rect = json!({"name": "rect", "x": x, "y": y, "width": width, "height": height});
    json!([region(outline("polygon", &corners(BOLT)), first), region(rect, second)])
}

fn one_photo(regions: Value) -> Export {
    let export = Export::with(&["a.png"]);
    export.write("via_export_json.json", json!({"a.png1": record("a.png", regions)}).to_string());
    export
}

#[test]
fn exports_and_projects_of_both_versions_are_read() {
    let regions = both([json!({"part": "bolt"}), json!({"part": "nut"})]);
    let records = |regions, none| json!({"a.png1": record("a.png", regions), "b.png1": record("b.png", none)});
    let options = json!({"type": "dropdown", "options": {"1": "bolt", "2": "nut"}});
    let project = json!({
        "_via_settings": {"core": {"default_filepath": "C:\\old\\day 1\\"}},
        "_via_img_metadata": records(both([json!({"part": "1"}), json!({"part": "2"})]), json!([])),
        "_via_attributes": {"region": {"part": options}, "file": {}},
    });
    let row = |at: usize| {
        let cell = |key: &str| regions[at][key].to_string().replace('"', "\"\"");
        format!("a.png,1,\"{{}}\",2,{at},\"{}\",\"{}\"\n", cell("shape_attributes"), cell("region_attributes"))
    };
    let header = "#filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes";
    for (name, text, folder) in [
        ("via_region_data.json", records(json!({"0": regions[0], "1": regions[1]}), json!({})).to_string(), "."),
        ("annotations.json", records(regions.clone(), json!([])).to_string(), "images"),
        ("via_project.json", project.to_string(), "day 1"),
        ("via.csv", format!("{header}\n{}{}b.png,1,\"{{}}\",0,0,\"{{}}\",\"{{}}\"", row(0), row(1)), "."),
    ] {
        let export = Export::with(&[&format!("{folder}/a.png"), &format!("{folder}/b.png"), "day 2/other.png"]);
        for data in ["", name] {
            let dataset = export.write(name, &text).open(data).unwrap();
            assert_holds(&dataset, &[&[("bolt", BOLT), ("nut", NUT)], &[]]);
            assert_warns(&dataset, &[]);
        }
    }
}

#[test]
fn the_attribute_that_holds_the_class_is_found() {
    for (attributes, classes) in [
        (json!([{}, {}]), ["object"; 2]),
        (json!([{"name": ""}, null]), ["object"; 2]),
        (json!([{"id": "1", "occluded": "no"}, {"id": "2"}]), ["object"; 2]),
        (json!([{"name": "a", "type": "unknown"}, {"name": "b ", "type": "unknown"}]), ["a", "b"]),
        (json!([{"name": "Tom", "type": "a"}, {"name": "Ann", "type": "b"}]), ["a", "b"]),
        (json!([{"kind": "a", "image_quality": {"good": true}}, {"kind": "b"}]), ["a", "b"]),
        (json!([{"parts": {"a": true}}, {"parts": {"a": false, "b": true}}]), ["a", "b"]),
        (json!([{"class_id": 4, "worn": "no"}, {"class_id": "2"}]), ["4", "2"]),
    ] {
        let export = one_photo(both([0, 1].map(|at| attributes[at].clone())));
        assert_holds(&export.open("").unwrap(), &[&[(classes[0], BOLT), (classes[1], NUT)]]);
    }
    assert_warns(&one_photo(both([json!({"class": "a"}), json!({})])).open("").unwrap(), &["it has no class"]);
    let unclear = json!({"colour": "red", "make": "a"});
    assert_refused(one_photo(both([unclear.clone(), unclear])).open(""), "name the one that holds the class");
    let ticked = json!({"class": {"a": true, "b": true}});
    assert_refused(one_photo(both([ticked.clone(), ticked])).open(""), "several at once");
}

#[test]
fn each_kind_of_shape_is_read() {
    let closing = [corners(NUT), vec![[35.0, 20.0]]].concat();
    let shapes = [
        outline("polyline", &closing),
        outline("polyline", &corners(BOLT)),
        json!({"name": "point", "cx": 1, "cy": 1}),
        json!({"name": "circle", "cx": 20, "cy": 20, "r": 14.5}),
        json!({"name": "ellipse", "cx": 35, "cy": 22, "rx": 25, "ry": 9, "theta": -0.524}),
    ];
    let export = one_photo(json!(shapes.map(|shape| region(shape, json!({})))));
    let dataset = export.open("").unwrap();
    let [(_, line), (_, circle), (_, ellipse)] = &objects(&dataset, 0)[..] else { panic!("not three objects") };
    assert_eq!(*line, crate::rectangle(crate::SIZE, NUT));
    assert_is_ellipse(circle, [20.0; 2], [14.5; 2], 0.0);
    assert_is_ellipse(ellipse, [35.0, 22.0], [25.0, 9.0], -30.0);
    assert_warns(&dataset, &["does not close", "\"point\""]);
    let uneven = json!({"name": "polygon", "all_points_x": [1, 9, 9], "all_points_y": [1, 9]});
    assert_refused(one_photo(json!([region(uneven, json!({}))])).open(""), "two lists of one length");
}

#[test]
fn a_project_of_via_3_is_refused_as_such() {
    let project = json!({"project": {"pid": "1", "pname": "parts"}, "file": {"1": {"fname": "a.png"}}, "metadata": {}});
    let export = Export::with(&["a.png"]);
    for data in ["", "parts.json"] {
        assert_refused(export.write("parts.json", project.to_string()).open(data), "a project of VIA 3");
    }
    // Its labels have been converted.
    let export = Export::with(&["images/a.png"]);
    export.write("parts.json", project.to_string()).write("labels/a.txt", super::yolo::line(0, &corners(BOLT)));
    assert_holds(&export.open("").unwrap(), &[&[("class 0", BOLT)]]);
}

#[test]
fn the_shapes_tell_which_way_up_a_photo_was() {
    let export = Export::with(&[]);
    export.turned_photo("a.jpg", 6);
    let open = |window| {
        let regions = json!([region(outline("polygon", &corners(window)), json!({}))]);
        export.write("via.json", json!({"a": record("a.jpg", regions)}).to_string()).open("")
    };
    for (window, as_stored, warnings) in [([50, 5, 15, 9], true, 1), ([5, 50, 9, 15], false, 0), (BOLT, false, 1)] {
        let dataset = open(window).unwrap();
        assert_eq!((is_as_stored(&dataset), dataset.problems().len()), (as_stored, warnings));
    }
    assert_refused(open([20, 20, 100, 100]), "its labels reach to 120x120");
}

#[test]
fn two_photos_of_one_name_are_refused() {
    let export = Export::with(&["a.png"]);
    let mut records = [(); 2].map(|()| record("a.png", both([json!({}), json!({})])));
    records[0]["size"] = export.path("a.png").metadata().unwrap().len().into();
    export.write("via.json", json!({"a": records[0], "b": records[1]}).to_string());
    assert_refused(export.open(""), "several photos have this name");
}
