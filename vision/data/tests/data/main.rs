//! Tests of the public API. `scripts/data_fixtures.py` writes the fixtures.

mod augment;
mod coco;
mod contrast;
mod drawing;
mod exports;
mod formats;
mod layouts;
mod loader;
mod mask_files;
mod mask_meanings;
mod masks;
mod photos;
mod results;
mod samples;
mod scoring;
mod tiff;
mod tiling;
mod voc;
mod writing;

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use ebbtide_vision_data::{Detection, Mask, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

/// The size of the image in the fixtures of masks and detections.
const SIZE: [usize; 2] = [70, 45];

fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn fixture<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixture_path(name)).unwrap()).unwrap()
}

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn detection(case: &Value, label: u32, score: f32) -> Detection {
    let probabilities = parse::<Vec<f32>>(&case["percents"]).iter().map(|percent| percent / 100.0).collect();
    Detection::new(parse(&case["bbox"]), label, score, probabilities, SIZE)
}

fn rectangle(image_size: [usize; 2], window: [usize; 4]) -> Mask {
    Mask::from_fn(image_size, window, |_, _| true)
}

fn save_black_photo(path: &Path, [width, height]: [usize; 2]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    image::RgbImage::new(width as u32, height as u32).save(path).unwrap();
}

/// A folder with `annotations.json`, and photos of `SIZE` named `0.png`, `1.png` and so on.
fn folder_with(annotations: &Value, photos: usize) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("annotations.json"), annotations.to_string()).unwrap();
    (0..photos).for_each(|at| save_black_photo(&folder.path().join(format!("{at}.png")), SIZE));
    folder
}

#[track_caller]
fn assert_refused(result: Result<impl Debug>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}
