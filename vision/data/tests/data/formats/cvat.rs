use ebbtide_vision_data::Mask;

use super::{BOLT, Export, NUT, assert_holds, assert_is_ellipse, assert_warns, corners, objects};
use crate::{SIZE, assert_refused};

pub fn polygon(label: &str, corners: &[[f64; 2]], more: &str) -> String {
    let points = Vec::from_iter(corners.iter().map(|[x, y]| format!("{x:.2},{y:.2}"))).join(";");
    format!(r#"<polygon label="{label}" points="{points}" {more}><attribute name="worn">no</attribute></polygon>"#)
}

pub fn painted(label: &str, mask: &Mask) -> String {
    let [left, top, width, height] = mask.window();
    let pixels = Vec::from_iter((0..width * height).map(|at| mask.get(left + at % width, top + at / width)));
    let runs = pixels[0].then_some(0).into_iter().chain(pixels.chunk_by(|a, b| a == b).map(<[_]>::len));
    let rle = Vec::from_iter(runs.map(|run| run.to_string())).join(", ");
    format!(r#"<mask label="{label}" rle="{rle}" left="{left}" top="{top}" width="{width}" height="{height}"/>"#)
}

pub fn image(name: &str, more: &str, shapes: &str) -> String {
    format!(r#"<image id="0" name="{name}" {more} width="{}" height="{}">{shapes}</image>"#, SIZE[0], SIZE[1])
}

pub fn file(images: &str) -> String {
    format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<annotations><version>1.1</version><meta/>{images}</annotations>"
    )
}

fn one_photo(shapes: &str) -> Export {
    let export = Export::with(&["images/a.png"]);
    export.write("annotations.xml", file(&image("a.png", "", shapes)));
    export
}

fn bolt() -> String {
    polygon("bolt", &corners(BOLT), "")
}

#[test]
fn a_project_is_split_by_its_subsets() {
    let subsets = ["Test", "Validation", "Train", "default"];
    let photos = subsets.map(|subset| format!("images/{subset}/a.png"));
    let export = Export::with(&photos.each_ref().map(String::as_str));
    let images =
        subsets.map(|subset| image("a.png", &format!("subset=\"{subset}\""), &polygon(subset, &corners(NUT), "")));
    let (train, valid) = export.write("annotations.xml", file(&images.concat())).sets("", None).unwrap();
    assert_holds(&train, &[&[("Train", NUT)], &[("default", NUT)]]);
    assert_holds(valid.as_ref().unwrap(), &[&[("Validation", NUT)]]);
    assert_eq!(valid.unwrap().path(0), export.path("images/Validation/a.png"));
    let (only, valid) = export.write("annotations.xml", file(&images[1])).sets("annotations.xml", None).unwrap();
    assert_holds(&only, &[&[("Validation", NUT)]]);
    assert!(valid.is_none());
}

#[test]
fn frames_of_a_video_have_no_extension() {
    let export = Export::with(&["frames/frame_000000.PNG", "frames/frame_000001.PNG"]);
    export.write("job/annotations.xml", file(&(image("frame_000000", "", &bolt()) + &image("frame_000001", "", ""))));
    assert_holds(&export.sets("job", Some("frames")).unwrap().0, &[&[("bolt", BOLT)], &[]]);
}

#[test]
fn painted_masks_go_along_rows_and_may_leave_the_photo() {
    let ring = Mask::from_fn(SIZE, [3, 5, 50, 20], |x, y| !(9..44).contains(&x) || !(8..12).contains(&y));
    let over_the_edges = r#"<mask label="a" rle="0, 30" left="-2" top="-1" width="6" height="5"/>
        <mask label="a" rle="0, 100" left="65" top="42" width="10" height="10"/>"#;
    let export = one_photo(&(painted("a", &ring) + over_the_edges));
    let dataset = export.open("").unwrap();
    let masks = [ring, crate::rectangle(SIZE, [0, 0, 4, 4]), crate::rectangle(SIZE, [65, 42, 5, 3])];
    assert_eq!(objects(&dataset, 0), masks.map(|mask| ("a", mask)));
    assert_refused(one_photo(&over_the_edges.replace("0, 30", "0, 29")).open(""), "cover 29 pixels");
    assert_refused(one_photo(&over_the_edges.replace("\"6\"", "\"1e12\"")).open(""), "past the limit");
}

#[test]
fn a_group_of_one_label_is_one_object() {
    let part = |window, group| polygon("a &amp; b", &corners(window), &format!("group_id=\"{group}\""));
    let export =
        one_photo(&[part([7, 9, 9, 9], 3), part(NUT, 0), part([16, 9, 12, 9], 3), part([1, 1, 2, 2], 0)].concat());
    assert_holds(&export.open("").unwrap(), &[&[("a & b", BOLT), ("a & b", NUT), ("a & b", [1, 1, 2, 2])]]);
}

#[test]
fn ellipses_and_turned_boxes_are_outlines() {
    let export = one_photo(r#"<ellipse label="a" cx="35" cy="22" rx="25" ry="9" rotation="30.00"/>"#);
    assert_is_ellipse(&objects(&export.open("").unwrap(), 0)[0].1, [35.0, 22.0], [25.0, 9.0], 30.0);
    let upright = r#"<box label="bolt" xtl="7" ytl="9" xbr="28" ybr="18"/>"#;
    let turned = r#"<box label="bolt" xtl="33" ytl="20" xbr="51" ybr="34" rotation="90"/>"#;
    assert_holds(&one_photo(&[upright, turned].concat()).open("").unwrap(), &[&[("bolt", BOLT), ("bolt", NUT)]]);
    assert_refused(one_photo(upright).open(""), "only boxes");

    let export = one_photo(&[upright, r#"<tag label="day"/><points label="tip" points="1,1"/>"#, &bolt()].concat());
    let dataset = export.open("").unwrap();
    assert_holds(&dataset, &[&[("bolt", BOLT)]]);
    assert_warns(&dataset, &["it is a box", "\"points\""]);
}

#[test]
fn other_xml_is_refused() {
    let entities = (1..10).map(|at| format!("<!ENTITY a{at} \"{}\">", format!("&a{};", at - 1).repeat(10)));
    let entities =
        format!("<!DOCTYPE a [<!ENTITY a0 \"a\">{}]><annotations>&a9;</annotations>", String::from_iter(entities));
    let attributes = String::from_iter((0..1000).map(|at| format!("a{at}='>' ")));
    for (text, cause) in [
        (entities, "DOCTYPE"),
        (file(&("<a>".repeat(100_000) + &"</a>".repeat(100_000))), "nested past the limit"),
        (file(&image("a.png", &attributes, "")), "256 attributes"),
        (file("<track id=\"0\"/>"), "export `CVAT for images`"),
        ("<annotation><object/></annotation>".into(), "starts with <annotation>"),
        (file(&image("a.png", "", &bolt()))[..200].into(), "not well-formed"),
        (file(&image("a.png", "", &bolt().replace("7.00,9", "7,00,9"))), "is not a number"),
        (file(&image("a.png", "", &bolt()).replace("\"70\"", "\"140\"")), "its labels are for 140x45"),
    ] {
        assert_refused(one_photo("").write("annotations.xml", text).open("annotations.xml"), cause);
    }
}

#[test]
fn an_early_mask_states_its_sides_one_short() {
    let [left, top, width, height] = BOLT;
    let sides = format!(r#"width="{}" height="{}""#, width - 1, height - 1);
    let mask = format!(r#"<mask label="bolt" rle="0, {}" left="{left}" top="{top}" {sides}/>"#, width * height);
    assert_holds(&one_photo(&mask).open("").unwrap(), &[&[("bolt", BOLT)]]);
}
