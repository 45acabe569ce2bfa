use std::collections::BTreeMap;
use std::fs;

use ebbtide_vision_data::{CocoDataset, Dataset, Photo, Resize};
use image::{DynamicImage, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::{assert_refused, fixture, fixture_path, folder_with, parse};

type Quarters = [[[u8; 3]; 2]; 2];

fn photos() -> BTreeMap<String, ([usize; 2], Quarters)> {
    fixture("photos.json")
}

#[test]
fn formats_colour_spaces_and_orientations_match_pillow() {
    for (name, ([width, height], quarters)) in photos() {
        let photo = Photo::open(fixture_path(&name)).unwrap();
        assert_eq!(photo.size(), [width, height], "{name}");
        for (row, column) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let (x, y) = (width * (1 + 2 * column) / 4, height * (1 + 2 * row) / 4);
            let pixel = &photo.rgb()[(y * width + x) * 3..][..3];
            // JPEG decoders round differently.
            assert!(pixel.iter().zip(quarters[row][column]).all(|(a, b)| a.abs_diff(b) <= 2), "{name}: {pixel:?}");
        }
    }
}

#[test]
fn training_sees_a_photo_as_prediction_does() {
    for name in photos().keys() {
        let object = json!({"image_id": 1, "category_id": 1, "segmentation": [[2, 3, 10, 3, 10, 8]]});
        let images = json!([{"id": 1, "file_name": fixture_path(name)}]);
        let file = json!({"images": images, "annotations": [object], "categories": [{"id": 1, "name": "a"}]});
        let dataset = CocoDataset::open(folder_with(&file, 0).path()).unwrap();
        assert_eq!(dataset.get(0).unwrap().photo, Photo::open(fixture_path(name)).unwrap());
    }
}

#[test]
fn alpha_is_dropped_and_sixteen_bits_become_eight() {
    let folder = tempfile::tempdir().unwrap();
    let grey = DynamicImage::from(RgbImage::from_pixel(3, 2, Rgb([90; 3])));
    for (name, image) in [
        ("rgba.png", grey.to_rgba8().into()),
        ("rgba16.png", grey.to_rgba16().into()),
        ("grey16.png", grey.to_luma16().into()),
        ("grey16.tiff", grey.to_luma16().into()),
        ("rgb16.tiff", grey.to_rgb16().into()),
        ("rgb.bmp", grey.clone()),
    ] {
        DynamicImage::save(&image, folder.path().join(name)).unwrap();
        assert_eq!(Photo::open(folder.path().join(name)).unwrap().rgb(), [90; 18], "{name}");
    }
}

#[test]
fn the_content_tells_the_format() {
    let folder = tempfile::tempdir().unwrap();
    let misnamed = folder.path().join("really a png.jpg");
    fs::copy(fixture_path("palette.png"), &misnamed).unwrap();
    assert_eq!(Photo::open(misnamed).unwrap().rgb(), Photo::open(fixture_path("palette.png")).unwrap().rgb());
}

#[test]
fn damaged_files_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for name in photos().keys() {
        let (bytes, path) = (fs::read(fixture_path(name)).unwrap(), folder.path().join(name));
        assert_refused(Photo::open(&path), name);
        for length in [0, 3, bytes.len() / 2, bytes.len() - 30] {
            fs::write(&path, &bytes[..length]).unwrap();
            assert_refused(Photo::open(&path), name);
        }
    }
}

#[test]
fn sizes_past_the_limits_are_refused_before_decoding() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("huge.jpg");
    let mut bytes = fs::read(fixture_path("grey.jpg")).unwrap();
    let frame = bytes.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap();
    bytes[frame + 5..frame + 9].fill(0xF0);
    fs::write(&path, bytes).unwrap();
    assert_refused(Photo::open(&path), "61680x61680 is past the limit");
    fs::File::create(&path).unwrap().set_len(3 << 30).unwrap();
    assert_refused(Photo::open(&path), "past the limit of 2 GiB");
    assert_refused(Photo::new("flat", 0, 4, vec![]), "no pixels");
    assert_refused(Photo::new("short", 2, 2, vec![0; 11]), "12 bytes, not 11");
}

#[test]
fn a_flip_leaves_clones_alone() {
    let photo = Photo::new("pair", 2, 1, vec![1, 2, 3, 4, 5, 6]).unwrap();
    assert_eq!(photo.clone().flip().rgb(), [4, 5, 6, 1, 2, 3]);
    assert_eq!(photo.rgb(), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn resampling_rounds_what_pytorch_computes() {
    let case: Value = fixture("resized_photos.json");
    let [width, height] = parse(&case["size"]);
    let photo = Photo::new("noise", width, height, parse(&case["rgb"])).unwrap();
    for (size, exact) in parse::<Vec<([usize; 2], Vec<f32>)>>(&case["resized"]) {
        let resized = photo.resize(size);
        assert_eq!(resized.rgb().len(), exact.len());
        assert!(resized.rgb().iter().zip(exact).all(|(&byte, exact)| (f32::from(byte) - exact).abs() <= 0.5));
    }
}

#[test]
fn sizes_match_torchvision() {
    for [width, height, new_width, new_height] in fixture::<Vec<[usize; 4]>>("sizes.json") {
        assert_eq!(Resize::new(800).apply([width, height]), [new_width, new_height], "{width}x{height}");
    }
    assert_eq!(Resize::new(800).apply([60_000, 1]), [1333, 1]);
}
