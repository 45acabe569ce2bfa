//! The labelling tools' own formats.

mod cvat;
mod label_images;
mod labelme;
mod same_objects;
mod via;
mod yolo;

use std::fs;
use std::io::Cursor;
use std::path::PathBuf;

use base64::Engine;
use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Mask, Result};
use image::{DynamicImage, GrayImage, ImageFormat};
use tempfile::TempDir;

use crate::{SIZE, rectangle, save_black_photo};

/// The windows of the objects that most tests label.
const BOLT: [usize; 4] = [7, 9, 21, 9];
const NUT: [usize; 4] = [35, 18, 14, 18];

struct Export(TempDir);

impl Export {
    /// With a photo of `SIZE` under each name.
    fn with(photos: &[&str]) -> Self {
        let export = Self(tempfile::tempdir().unwrap());
        photos.iter().for_each(|name| save_black_photo(&export.path(name), SIZE));
        export
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    /// The training set and the validation set.
    fn sets(&self, data: &str, images: Option<&str>) -> Result<(CocoDataset, Option<CocoDataset>)> {
        let Layout { train, valid, .. } = Layout::find(self.path(data), images.map(|name| self.path(name)).as_deref())?;
        let options = CheckOptions::default().decode_up_to(usize::MAX);
        let valid = valid.map(|valid| valid.check(&options, |_| ()).into_dataset()).transpose()?;
        Ok((train.check(&options, |_| ()).into_dataset()?, valid))
    }

    fn open(&self, data: &str) -> Result<CocoDataset> {
        Ok(self.sets(data, None)?.0)
    }

    /// A photo that is stored as `SIZE`, with a white top left corner and an EXIF orientation.
    fn turned_photo(&self, name: &str, orientation: u8) {
        let jpeg = encoded(grey(SIZE, |x, y| if x < 16 && y < 16 { 255 } else { 0 }), ImageFormat::Jpeg);
        let exif =
            [b"\xFF\xE1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0", &[orientation][..], &[0; 6]];
        self.write(name, [&jpeg[..2], &exif.concat(), &jpeg[2..]].concat());
    }
}

fn grey([width, height]: [usize; 2], value: impl Fn(usize, usize) -> u8) -> GrayImage {
    GrayImage::from_fn(width as u32, height as u32, |x, y| [value(x as usize, y as usize)].into())
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn base64(bytes: &[u8]) -> String {
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

fn corners([left, top, width, height]: [usize; 4]) -> Vec<[f64; 2]> {
    [[0, 0], [width, 0], [width, height], [0, height]].map(|[x, y]| [(left + x) as f64, (top + y) as f64]).into()
}

fn objects(dataset: &CocoDataset, index: usize) -> Vec<(&str, Mask)> {
    let target = dataset.get(index).unwrap().target;
    target.labels.iter().map(|&label| dataset.classes()[label as usize - 1].as_str()).zip(target.masks).collect()
}

fn is_as_stored(dataset: &CocoDataset) -> bool {
    dataset.get(0).unwrap().photo.rgb()[0] > 128
}

/// Each photo's objects fill their windows.
#[track_caller]
fn assert_holds(dataset: &CocoDataset, photos: &[&[(&str, [usize; 4])]]) {
    assert_eq!(dataset.len(), photos.len(), "{:?}", dataset.problems());
    for (index, expected) in photos.iter().enumerate() {
        let expected = Vec::from_iter(expected.iter().map(|&(class, window)| (class, rectangle(SIZE, window))));
        assert_eq!(objects(dataset, index), expected, "{}", dataset.name(index));
    }
}

/// There is one warning for each of these texts, which says it.
#[track_caller]
fn assert_warns(dataset: &CocoDataset, texts: &[&str]) {
    let said = Vec::from_iter(dataset.problems().iter().map(ToString::to_string));
    let all_said = said.len() == texts.len() && said.iter().zip(texts).all(|(said, text)| said.contains(text));
    assert!(all_said, "{said:?} do not say {texts:?}");
}

/// Against the pixels whose centres lie in an ellipse that is turned clockwise.
#[track_caller]
fn assert_is_ellipse(mask: &Mask, centre: [f64; 2], radii: [f64; 2], degrees: f64) {
    let (sin, cos) = degrees.to_radians().sin_cos();
    let exact = Mask::from_fn(SIZE, [0, 0, SIZE[0], SIZE[1]], |x, y| {
        let [x, y] = [x as f64 + 0.5 - centre[0], y as f64 + 0.5 - centre[1]];
        ((x * cos + y * sin) / radii[0]).hypot((y * cos - x * sin) / radii[1]) <= 1.0
    });
    let shared = mask.overlap(&exact) as f64;
    assert!(shared / ((mask.area() + exact.area()) as f64 - shared) > 0.96, "{mask:?} is not {exact:?}");
}
