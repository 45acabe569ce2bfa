use std::fs::{self, File};
use std::path::Path;

use ebbtide_vision_data::{CocoDataset, Dataset, Layout, Mask};
use png::BitDepth::{self, Eight, Four, Sixteen};
use png::ColorType::{self, Grayscale, Indexed, Rgb, Rgba};
use tempfile::TempDir;

use crate::{SIZE, assert_refused, rectangle, save_black_photo};

/// The second runs from the foot of one column into the next, and holds the last pixel.
fn objects() -> [Mask; 2] {
    [rectangle(SIZE, [0, 0, 8, 5]), rectangle(SIZE, [60, 0, 10, 45])]
}

fn save(path: &Path, colour: ColorType, depth: BitDepth, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut encoder = png::Encoder::new(File::create(path).unwrap(), SIZE[0] as u32, SIZE[1] as u32);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    if colour == Indexed {
        // Only the indices tell the objects apart. The last colour is Pascal VOC's void.
        let palette = [[9; 255 * 3].as_slice(), &[224, 224, 192]].concat();
        encoder.set_palette(palette[..3 << depth as usize].to_vec());
    }
    encoder.write_header().unwrap().write_image_data(bytes).unwrap();
}

/// The bytes of the background, and of each object.
fn pixels(values: [&[u8]; 3]) -> Vec<u8> {
    let objects = objects();
    let value = |x, y| values[objects.iter().position(|mask| mask.get(x, y)).map_or(0, |at| at + 1)];
    (0..SIZE[0] * SIZE[1]).flat_map(|at| value(at % SIZE[0], at / SIZE[0])).copied().collect()
}

fn folder(photos: &[&str], masks: &[&str]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    photos.iter().for_each(|name| save_black_photo(&root.path().join(name), SIZE));
    masks.iter().for_each(|name| save(&root.path().join(name), Grayscale, Eight, &pixels([&[0], &[1], &[2]])));
    root
}

#[test]
fn every_kind_of_png_gives_its_own_values() {
    let nibbles = pixels([&[0], &[3], &[14]]).chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect();
    let mut with_void = pixels([&[0], &[1], &[2]]);
    with_void[30] = 255;
    for (colour, depth, bytes) in [
        (Grayscale, Eight, pixels([&[0], &[1], &[255]])),
        (Grayscale, Sixteen, pixels([&[0, 0], &[0, 1], &[1, 1]])),
        (Indexed, Eight, with_void),
        (Indexed, Four, nibbles),
        (Rgb, Eight, pixels([&[0, 0, 0], &[0, 0, 9], &[9, 0, 0]])),
        (Rgba, Eight, pixels([&[7, 7, 7, 0], &[0, 0, 9, 255], &[9, 0, 0, 255]])),
    ] {
        let root = folder(&["PNGImages/a.jpg"], &[]);
        save(&root.path().join("PedMasks/a_mask.png"), colour, depth, &bytes);
        let dataset = CocoDataset::open(root.path()).unwrap();
        assert_eq!(dataset.get(0).unwrap().target.masks, objects(), "{colour:?} {depth:?}");
        assert!(dataset.classes() == ["object"] && dataset.problems().is_empty());
    }
}

#[test]
fn folders_of_masks_are_classes_or_splits() {
    let root = folder(&["images/a.png", "images/b.png"], &["masks/nut/a.png", "masks/bolt/a.png", "masks/nut/b.png"]);
    let dataset = CocoDataset::open(root.path()).unwrap();
    assert_eq!(dataset.classes(), ["bolt", "nut"]);
    assert_eq!([0, 1].map(|at| dataset.truth(at).unwrap().objects.labels), [vec![1, 1, 2, 2], vec![2, 2]]);

    let root = folder(&["images/train/a.png", "images/val/b.png"], &["masks/train/a.png", "masks/val/b.png"]);
    let layout = Layout::find(root.path(), None).unwrap();
    assert!(layout.train.path().ends_with("masks/train") && layout.valid.unwrap().path().ends_with("masks/val"));
    let (masks, images) = (root.path().join("masks/val"), root.path().join("images/val"));
    assert_eq!(Layout::find(&masks, Some(&images)).unwrap().train.path(), masks);
}

#[test]
fn splits_are_told_by_the_words_of_their_folders() {
    for [train, valid] in [
        [["images/train2017", "masks/train2017"], ["images/my_val", "masks/my_val"]],
        [["images/myTrain", "masks/myTrain"], ["images/myVal", "masks/myVal"]],
        [["train_images", "train_masks"], ["val_images", "val_masks"]],
        [["TrainSet/raw", "TrainSet/masks"], ["ValSet/raw", "ValSet/masks"]],
    ] {
        let [photos, masks] = [0, 1].map(|kind| [train, valid].map(|split| format!("{}/a.png", split[kind])));
        let root = folder(&[&photos[0], &photos[1]], &[&masks[0], &masks[1]]);
        let layout = Layout::find(root.path(), None).unwrap();
        assert!(layout.train.path().ends_with(train[1]) && layout.valid.unwrap().path().ends_with(valid[1]));
        assert_eq!(CocoDataset::open(root.path()).unwrap().get(0).unwrap().target.masks, objects());
    }
}

#[test]
fn a_mask_finds_its_photo_by_any_spelling_and_a_photo_without_one_is_named() {
    let root = folder(&["images/\u{c9}.png", "images/b.png"], &["masks/e\u{301}_MASK.PNG"]);
    let dataset = CocoDataset::open(root.path()).unwrap();
    let problems: Vec<_> = dataset.problems().iter().map(ToString::to_string).collect();
    assert_eq!(dataset.get(0).unwrap().target.masks, objects());
    assert_eq!(problems, ["b.png: it has no mask file; left out"]);
}

#[test]
fn masks_that_would_train_wrongly_are_refused() {
    let open = |root: &TempDir| CocoDataset::open(root.path());
    assert_refused(open(&folder(&["images/a.png"], &["masks/a.png", "masks/z.png"])), "z.png: its photo is missing");
    assert_refused(open(&folder(&["images/a.png", "images/a.jpg"], &["masks/a.png"])), "the same masks as a.jpg");
    let root = folder(&["images/a.png"], &["masks/a.png"]);
    let (mask, whole) = (root.path().join("masks/a.png"), fs::read(root.path().join("masks/a.png")).unwrap());
    fs::write(&mask, &whole[..whole.len() / 2]).unwrap();
    assert_refused(open(&root), "a.png: not a readable PNG");
    save(&mask, Grayscale, Eight, &Vec::from_iter((0..SIZE[0] * SIZE[1]).map(|at| at as u8)));
    assert_refused(open(&root), "must not be smoothed");
    png::Encoder::new(File::create(&mask).unwrap(), 60_000, 60_000).write_header().unwrap();
    assert_refused(open(&root), "60000x60000 is past the limit");
    fs::write(&mask, whole).unwrap();
    save_black_photo(&root.path().join("images/a.png"), [9, 9]);
    assert_refused(open(&root), "the photo is 9x9, but its labels are for 70x45");
}
