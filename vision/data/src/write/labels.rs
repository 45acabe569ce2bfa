//! The text of labelme's and YOLO's files. An object whose mask is empty has no polygon, and is left out.

use serde::Serialize;
use serde_json::{Value, json};

use super::polygons::{Polygon, join, polygons};
use crate::Detection;
use crate::draw::class_name;

const MODEL_LABELLED: &str = "model-labelled";
/// The release of labelme whose keys these are.
const LABELME_VERSION: &str = "5.5.0";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LabelmeFile<'a> {
    version: &'a str,
    flags: Value,
    shapes: Vec<LabelmeShape>,
    image_path: &'a str,
    image_data: (),
    image_height: usize,
    image_width: usize,
}

#[derive(Serialize)]
struct LabelmeShape {
    label: String,
    points: Polygon,
    group_id: Option<usize>,
    description: String,
    shape_type: &'static str,
    flags: Value,
}

/// A labelme file for the photo at `photo_path`, which counts from the file's folder. The pieces of an object share a
/// `group_id`. Label `n` is named `classes[n - 1]`.
pub fn labelme(photo_path: &str, [width, height]: [usize; 2], detections: &[Detection], classes: &[String]) -> String {
    let shapes = detections.iter().zip(1_usize..).flat_map(|(detection @ Detection { label, score, .. }, number)| {
        let pieces = polygons(&detection.mask());
        let group_id = (pieces.len() > 1).then_some(number);
        pieces.into_iter().map(move |points| LabelmeShape {
            label: class_name(classes, *label),
            points,
            group_id,
            description: format!("{MODEL_LABELLED}, score {score:.3}"),
            shape_type: "polygon",
            flags: json!({}),
        })
    });
    let file = LabelmeFile {
        version: LABELME_VERSION,
        flags: json!({MODEL_LABELLED: true}),
        shapes: shapes.collect(),
        image_path: photo_path,
        image_data: (),
        image_height: height,
        image_width: width,
    };
    serde_json::to_string(&file).expect("all its keys are text") + "\n"
}

/// A photo's file of YOLO segmentation labels. An object is one line, so cuts of no width join its pieces.
pub fn yolo_labels(detections: &[Detection]) -> String {
    let line = |detection: &Detection| {
        let (points, [width, height]) = (join(polygons(&detection.mask())), detection.image_size());
        let point = |[x, y]: &[f64; 2]| format!(" {:.6} {:.6}", x / width as f64, y / height as f64);
        let text: String = points.iter().map(point).collect();
        (!points.is_empty()).then(|| format!("{}{text}\n", detection.label.saturating_sub(1)))
    };
    detections.iter().filter_map(line).collect()
}

/// The `data.yaml` of a YOLO set whose photos are in the folder `images`, which counts from the file's folder.
pub fn yolo_data(images: &str, classes: &[String]) -> String {
    let names: String = classes.iter().enumerate().map(|(at, name)| format!("  {at}: {}\n", quoted(name))).collect();
    format!(
        "# These labels are {MODEL_LABELLED}, by ebbtide: check them before you train on them.\n\
         # ultralytics needs `val`. Until that names other photos, its scores are those of the training photos.\n\
         train: {0}\nval: {0}\nnames:\n{names}",
        quoted(images)
    )
}

/// YAML takes a bare `no` or `1` for no text, and refuses or folds some characters even within quotes.
fn quoted(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        ..' ' | '\x7F'..='\u{9F}' | '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}' => {
            format!("\\u{:04X}", u32::from(character))
        }
        _ => character.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}
