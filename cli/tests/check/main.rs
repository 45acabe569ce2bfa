//! `ebbtide check` and `ebbtide eval`, on a small export of generated shapes.

mod eval;
mod formats;
mod problems;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use ebbtide::vision::data::{Dataset, Shapes, draw::Overlay};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const PHOTOS: usize = 5;
const SIDE: usize = 64;

/// A folder with `export/annotations.json` and `export/images`. Annotations count from 0.
struct Place {
    folder: TempDir,
    labels: Value,
}

struct Run {
    out: String,
    errors: String,
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(self.out.lines().last().unwrap()).unwrap()
    }
}

fn shapes() -> Shapes {
    Shapes::new(PHOTOS, SIDE, 3)
}

impl Place {
    fn new() -> Self {
        let (folder, shapes) = (tempdir().unwrap(), shapes());
        fs::create_dir_all(folder.path().join("export/images")).unwrap();
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for id in 0..PHOTOS {
            let sample = shapes.get(id).unwrap();
            Overlay::new(sample.photo).save(folder.path().join(format!("export/images/{id}.png"))).unwrap();
            images.push(json!({"id": id, "file_name": format!("{id}.png"), "width": SIDE, "height": SIDE}));
            for (mask, label) in sample.target.masks.iter().zip(sample.target.labels) {
                annotations.push(json!({
                    "id": annotations.len(), "image_id": id, "category_id": label, "bbox": mask.window(),
                    "segmentation": {"size": [SIDE, SIDE], "counts": mask.to_compressed_rle()},
                }));
            }
        }
        let categories: Vec<_> =
            (1..).zip(shapes.classes()).map(|(id, name)| json!({"id": id, "name": name})).collect();
        let place =
            Self { folder, labels: json!({"images": images, "annotations": annotations, "categories": categories}) };
        place.write("export/annotations.json", &place.labels);
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, value: &Value) {
        fs::write(self.path(name), value.to_string()).unwrap();
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        let Output { status: actual, stdout, stderr } =
            command.args(arguments.split(' ')).current_dir(&self.folder).output().unwrap();
        let [out, errors] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(actual.code(), Some(status), "{out}{errors}");
        Run { out, errors }
    }
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "`{text}` does not say `{words}`");
}
