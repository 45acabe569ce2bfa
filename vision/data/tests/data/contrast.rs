use std::path::Path;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Contrast, Dataset, Layout, Photo};
use image::{DynamicImage, ImageBuffer, Luma, Rgb, Rgb32FImage};
use serde_json::json;

use crate::coco::clean;
use crate::{SIZE, folder_with};

fn save_grey(path: &Path, value: impl Fn(u32, u32) -> u32) {
    ImageBuffer::from_fn(SIZE[0] as u32, SIZE[1] as u32, |x, y| Luma([value(x, y) as u16])).save(path).unwrap();
}

/// The levels at the two ends of the bottom row.
fn ends(photo: &Photo) -> [u8; 2] {
    [photo.rgb()[(SIZE[1] - 1) * SIZE[0] * 3], *photo.rgb().last().unwrap()]
}

#[test]
fn a_set_has_one_window_that_keeps_its_photos_comparable() {
    let folder = folder_with(&clean(), 0);
    // The second photo is dimmer, and has a hot pixel.
    save_grey(&folder.path().join("0.png"), |x, _| if x < 30 { 100 } else { 1120 });
    save_grey(&folder.path().join("1.png"), |x, y| if x + y == 0 { 65_535 } else { 140 + x / 35 * 360 });
    let mut dataset = CocoDataset::open(folder.path()).unwrap();
    assert_eq!(dataset.contrast(), Contrast::Window { black: 100.0, white: 1120.0 });
    assert_eq!([0, 1].map(|index| ends(&dataset.get(index).unwrap().photo)), [[0, 255], [10, 100]]);
    let stored = serde_json::from_value(json!(dataset.contrast())).unwrap();
    assert_eq!(Photo::open_with(folder.path().join("1.png"), stored).unwrap(), dataset.get(1).unwrap().photo);
    assert_eq!(dataset.split_off(|index| index == 1).contrast(), stored);
}

#[test]
fn a_saturated_patch_leaves_the_rest_its_contrast() {
    let folder = folder_with(&clean(), 1);
    let window = |value: fn(u32) -> u32| {
        save_grey(&folder.path().join("1.png"), |x, y| if y < 9 { 65_535 } else { value(x) });
        CocoDataset::open(folder.path()).unwrap().contrast()
    };
    assert_eq!(window(|x| x), Contrast::Window { black: 0.0, white: 69.0 });
    assert_eq!(window(|x| x * 900), Contrast::Window { black: 0.0, white: 65_535.0 });
    assert_eq!(window(|_| 5), Contrast::Window { black: 5.0, white: 65_535.0 });
}

#[test]
fn a_second_set_takes_the_contrast_of_the_first_and_names_what_it_flattens() {
    let [train, valid] = [[[0, 235]; 2], [[0, 47], [8999, 9000]]].map(|photos| {
        let folder = folder_with(&clean(), 0);
        for (name, [left, right]) in ["0.png", "1.png"].into_iter().zip(photos) {
            save_grey(&folder.path().join(name), |x, _| if x < 30 { left } else { right });
        }
        folder
    });
    let train_set = CocoDataset::open(train.path()).unwrap();
    let valid_set = CocoDataset::open_like(valid.path(), &train_set).unwrap();
    assert_eq!([&train_set, &valid_set].map(|set| ends(&set.get(0).unwrap().photo)), [[0, 255], [0, 51]]);
    let problems: Vec<_> = valid_set.problems().iter().map(ToString::to_string).collect();
    assert_eq!(problems, ["1.png: its values run from 8999 to 9000, and black to white is 0 to 235; it looks flat"]);
    let options = CheckOptions::default().contrast(Contrast::FullRange);
    let imposed = Layout::find(train.path(), None).unwrap().train.check(&options, |_| ());
    assert_eq!(ends(&imposed.usable().get(0).unwrap().photo), [0, 1]);
}

#[test]
fn a_set_of_eight_bits_lets_a_deep_photo_keep_its_own_contrast() {
    let folder = folder_with(&clean(), 2);
    let (contrast, path) = (CocoDataset::open(folder.path()).unwrap().contrast(), folder.path().join("deep.png"));
    save_grey(&path, |x, _| 300 + x);
    assert_eq!(ends(&Photo::open_with(path, contrast).unwrap()), [0, 255]);
}

#[test]
fn the_window_of_a_large_set_does_not_depend_on_its_order() {
    let (mut file, photos) = (clean(), 100);
    file["images"] = (0..photos).map(|id| json!({"id": id, "file_name": format!("{id}.png")})).collect();
    let [forward, backward] = [(); 2].map(|()| {
        file["images"].as_array_mut().unwrap().reverse();
        let folder = folder_with(&file, 0);
        (0..photos).for_each(|id| save_grey(&folder.path().join(format!("{id}.png")), |x, _| id * x));
        CocoDataset::open(folder.path()).unwrap().contrast()
    });
    assert!(forward == backward && matches!(forward, Contrast::Window { black: 0.0, white: 6000.0.. }), "{forward:?}");
}

#[test]
fn the_full_range_is_that_of_the_image_crate() {
    let folder = tempfile::tempdir().unwrap();
    let every_value = DynamicImage::from(ImageBuffer::from_fn(256, 256, |x, y| Luma([(y * 256 + x) as u16])));
    let floats = Rgb32FImage::from_fn(999, 1, |x, _| Rgb([x as f32 / 998.0, x as f32 / 300.0 - 1.0, f32::NAN]));
    let colours = every_value.to_rgb16().into();
    for (name, image) in
        [("a.png", &every_value), ("a.tif", &every_value), ("b.tif", &colours), ("c.tif", &floats.into())]
    {
        image.save(folder.path().join(name)).unwrap();
        assert!(Photo::open(folder.path().join(name)).unwrap().rgb() == image.to_rgb8().as_raw(), "{name}");
    }
}
