use std::fs::{self, File};
use std::path::Path;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Mask, Result};
use image::codecs::jpeg::JpegEncoder;
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use serde_json::json;
use tempfile::TempDir;

use crate::{SIZE, assert_refused, folder_with, rectangle, save_black_photo};

/// Far from each other, and in the order of their first columns.
pub const SPOTS: [[usize; 4]; 4] = [[2, 2, 10, 10], [20, 30, 10, 10], [38, 2, 10, 10], [56, 30, 10, 10]];
/// One object that a thin thing cuts through.
pub const HALVES: [[usize; 4]; 2] = [[2, 2, 8, 10], [12, 2, 10, 10]];

pub type Patch = ([usize; 4], u8);

pub fn indices(patches: &[Patch]) -> Vec<u8> {
    let masks: Vec<_> = patches.iter().map(|&(window, value)| (rectangle(SIZE, window), value)).collect();
    let value = |x, y| masks.iter().rfind(|(mask, _)| mask.get(x, y)).map_or(0, |&(_, value)| value);
    (0..SIZE[0] * SIZE[1]).map(|at| value(at % SIZE[0], at / SIZE[0])).collect()
}

/// How a mask's numbers are written.
#[derive(Clone, Copy, Debug)]
pub enum Coding<'a> {
    Grey,
    Colours(&'a [[u8; 3]]),
    Palette(&'a [[u8; 3]]),
}

pub fn save(path: &Path, coding: Coding, indices: Vec<u8>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut encoder = png::Encoder::new(File::create(path).unwrap(), SIZE[0] as u32, SIZE[1] as u32);
    let bytes = match coding {
        Coding::Grey => indices,
        Coding::Colours(colours) => {
            encoder.set_color(png::ColorType::Rgb);
            indices.iter().flat_map(|&index| colours[usize::from(index)]).collect()
        }
        Coding::Palette(colours) => {
            encoder.set_color(png::ColorType::Indexed);
            encoder.set_palette(colours.concat());
            indices
        }
    };
    encoder.write_header().unwrap().write_image_data(&bytes).unwrap();
}

fn set(coding: Coding, masks: &[&[Patch]]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (at, patches) in masks.iter().enumerate() {
        save_black_photo(&root.path().join(format!("images/{at}.png")), SIZE);
        save(&root.path().join(format!("masks/{at}.png")), coding, indices(patches));
    }
    root
}

pub fn open_as_classes(root: &Path) -> Result<CocoDataset> {
    Layout::find(root, None)?.train.check(&CheckOptions::default().masks_as_classes(true), |_| ()).into_dataset()
}

/// The label and the window of each object.
pub fn objects(dataset: &CocoDataset, index: usize) -> Vec<(u32, [usize; 4])> {
    let objects = dataset.truth(index).unwrap().objects;
    objects.labels.into_iter().zip(objects.masks.iter().map(Mask::window)).collect()
}

#[test]
fn each_piece_of_a_two_valued_mask_is_an_object() {
    let (black, white, red) = ([0; 3], [255; 3], [200, 0, 0]);
    for (coding, [first, second]) in [
        (Coding::Grey, [1, 1]),
        (Coding::Grey, [255, 255]),
        (Coding::Grey, [1, 255]),
        (Coding::Colours(&[black, red]), [1, 1]),
        (Coding::Palette(&[black, white]), [1, 1]),
    ] {
        let root = set(coding, &[&SPOTS.map(|spot| (spot, first)), &HALVES.map(|half| (half, second)), &[]]);
        let dataset = CocoDataset::open(root.path()).unwrap();
        assert_eq!(objects(&dataset, 0), SPOTS.map(|spot| (1, spot)), "{coding:?}");
        assert_eq!(objects(&dataset, 1), HALVES.map(|half| (1, half)));
        assert!(dataset.len() == 3 && dataset.classes() == ["object"] && dataset.problems().is_empty());
    }
}

#[test]
fn black_is_the_background_wherever_a_palette_has_it() {
    let root = set(Coding::Palette(&[[255; 3], [0; 3]]), &[&[([0, 0, 70, 45], 1), (SPOTS[0], 0), (SPOTS[1], 0)]]);
    assert_eq!(objects(&CocoDataset::open(root.path()).unwrap(), 0), [(1, SPOTS[0]), (1, SPOTS[1])]);
}

#[test]
fn pieces_join_at_corners_and_round_bends_but_not_across_the_border() {
    let corner = [([0, 0, 3, 3], 1), ([3, 3, 3, 3], 1)];
    let bend = [([10, 5, 9, 2], 1), ([10, 12, 9, 2], 1), ([10, 9, 9, 1], 1), ([18, 5, 2, 9], 1)];
    let foot_and_head = [([30, 40, 1, 5], 1), ([31, 0, 1, 5], 1)];
    let root = set(Coding::Grey, &[&[&corner[..], &bend, &foot_and_head].concat()]);
    let masks = CocoDataset::open(root.path()).unwrap().truth(0).unwrap().objects.masks;
    assert_eq!(Vec::from_iter(masks.iter().map(Mask::area)), [18, 58, 5, 5]);
}

#[test]
fn an_id_in_pieces_stays_one_object() {
    let cut = HALVES.map(|half| (half, 1));
    let far_apart = [(SPOTS[0], 1), (SPOTS[1], 2), (SPOTS[3], 1)];
    let root = set(Coding::Grey, &[&[cut[0], cut[1], (SPOTS[1], 2)], &cut, &far_apart, &SPOTS.map(|spot| (spot, 255))]);
    let dataset = CocoDataset::open(root.path()).unwrap();
    assert_eq!(objects(&dataset, 0), [(1, [2, 2, 20, 10]), (1, SPOTS[1])]);
    assert_eq!([1, 2, 3].map(|index| objects(&dataset, index).len()), [1, 2, 4]);
}

#[test]
fn masks_of_classes_are_refused_unless_they_are_read_as_such() {
    let colours = [[0; 3], [0, 200, 0], [250, 0, 0]];
    let patches = [(SPOTS[0], 2), (SPOTS[1], 1), (SPOTS[2], 2), (SPOTS[3], 1)];
    for (coding, names) in [
        (Coding::Grey, ["class 1", "class 2"]),
        (Coding::Colours(&colours), ["class #00c800", "class #fa0000"]),
        (Coding::Palette(&colours), ["class #00c800", "class #fa0000"]),
    ] {
        let root = set(coding, &[&patches, &patches[..1]]);
        assert_refused(CocoDataset::open(root.path()), "0.png: its value");
        assert_refused(CocoDataset::open(root.path()), "--masks-as-classes");
        let dataset = open_as_classes(root.path()).unwrap();
        assert_eq!(dataset.classes(), names);
        assert_eq!(objects(&dataset, 0), [(1, SPOTS[1]), (1, SPOTS[3]), (2, SPOTS[0]), (2, SPOTS[2])]);
        assert_eq!(objects(&dataset, 1), [(2, SPOTS[0])]);
        fs::rename(root.path().join("masks"), root.path().join("instances")).unwrap();
        assert_eq!(objects(&CocoDataset::open(root.path()).unwrap(), 0).len(), 2);
    }
}

#[test]
fn classes_show_even_where_each_is_in_one_piece() {
    let open = |masks: &[Vec<Patch>]| {
        CocoDataset::open(set(Coding::Grey, &Vec::from_iter(masks.iter().map(Vec::as_slice))).path())
    };
    let masks =
        |values: fn(u8) -> Vec<u8>| Vec::from_iter((0..9).map(|at| SPOTS.into_iter().zip(values(at)).collect()));
    assert_refused(open(&masks(|at| vec![1 + at % 3])), "values that recur");
    assert_eq!(open(&masks(|at| (1..=1 + at % 3).collect())).unwrap().counts()[0].objects, 18);
    assert_eq!(open(&masks(|at| vec![2 * at + 1, 2 * at + 2])).unwrap().counts()[0].objects, 18);
    assert_refused(open(&[vec![([0, 0, 70, 45], 2), (SPOTS[0], 1)]]), "none of its pixels is background");
}

fn open_grey(masks: &[&[Patch]]) -> Result<CocoDataset> {
    CocoDataset::open(set(Coding::Grey, masks).path())
}

#[test]
fn two_masks_can_show_classes() {
    let [a, b, c, _] = SPOTS;
    let greys = [(a, 128), (b, 255), (c, 255)];
    let rows = Vec::from_iter((0..6).map(|at| ([2 + at % 3 * 12, 2 + at / 3 * 28, 10, 10], 1 + at as u8 / 3)));
    let sets: [[&[Patch]; 2]; 4] = [
        [&[(a, 1), (b, 2), (c, 1)], &[(a, 2)]],
        [&greys, &greys],
        [&[(a, 128), (c, 128)], &[(a, 255), (c, 255)]],
        [&rows, &rows],
    ];
    sets.iter().for_each(|masks| assert_refused(open_grey(masks), "--masks-as-classes"));
    let root = set(Coding::Grey, &[&[(a, 1), (b, 2)]]);
    fs::rename(root.path().join("masks"), root.path().join("semantic_masks")).unwrap();
    assert_refused(CocoDataset::open(root.path()), "its folder is named for classes");
}

#[test]
fn masks_that_could_mean_either_are_named() {
    let [a, b, c, _] = SPOTS;
    let sets: [([&[Patch]; 2], _); 3] = [
        ([&[(a, 1), (b, 2), (c, 1)], &[(a, 1), (b, 2)]], "its value 1 lies in 2 separate pieces"),
        ([&[(a, 1), (b, 2)], &[(a, 2)]], "it skips a value"),
        ([&[([0, 0, 70, 45], 255), (a, 0), (b, 0)], &[]], "invert them"),
    ];
    for (masks, cause) in sets {
        let dataset = open_grey(&masks).unwrap();
        assert!(matches!(dataset.problems(), [problem] if problem.cause.contains(cause)), "{cause}");
    }
}

#[test]
fn ids_stay_ids_behind_a_wide_object_and_after_a_deletion() {
    let crossed: &[Patch] = &[([2, 5, 66, 8], 1), ([2, 25, 66, 8], 2), ([15, 0, 40, 45], 3)];
    let dataset = open_grey(&[crossed; 3]).unwrap();
    assert!(dataset.counts()[0].objects == 9 && dataset.problems().is_empty());
    let ids: [&[u8]; 4] = [&[1, 2, 3], &[1, 3, 4], &[1, 2], &[1, 2, 3, 4]];
    let masks = ids.map(|ids| Vec::from_iter(SPOTS.into_iter().zip(ids.iter().copied())));
    assert_eq!(open_grey(&masks.each_ref().map(Vec::as_slice)).unwrap().counts()[0].objects, 12);
}

#[test]
fn a_grey_void_and_a_plotted_zero_are_background() {
    let rims = [([0, 0, 14, 14], 255), ([18, 28, 14, 14], 255)];
    let dataset = open_grey(&[&[rims[0], rims[1], (SPOTS[0], 1), (SPOTS[1], 2)]]).unwrap();
    assert_eq!(objects(&dataset, 0), [(1, SPOTS[0]), (1, SPOTS[1])]);
    let root = set(Coding::Colours(&[[68, 1, 84], [253, 231, 36]]), &[&SPOTS.map(|spot| (spot, 1)), &[]]);
    let dataset = CocoDataset::open(root.path()).unwrap();
    assert_eq!([0, 1].map(|index| objects(&dataset, index).len()), [4, 0]);
}

#[test]
fn literal_labels_are_neither_judged_nor_mended() {
    let open = |root: TempDir| {
        let options = CheckOptions::default().literal_labels(true);
        Layout::find(root.path(), None).unwrap().train.check(&options, |_| ()).into_dataset().unwrap()
    };
    let classes: &[Patch] = &[(SPOTS[0], 2), (SPOTS[1], 1), (SPOTS[2], 2), (SPOTS[3], 1)];
    assert_eq!(objects(&open(set(Coding::Grey, &[classes])), 0), [(1, [20, 30, 46, 10]), (1, [2, 2, 46, 10])]);
    assert_eq!(objects(&open(set(Coding::Grey, &[&SPOTS.map(|spot| (spot, 255))])), 0), [(1, [2, 2, 64, 38])]);
    let plotted = set(Coding::Colours(&[[68, 1, 84], [253, 231, 36]]), &[&[(SPOTS[0], 1)]]);
    assert_eq!(objects(&open(plotted), 0), [(1, [0, 0, 70, 45]), (1, SPOTS[0])]);
    let swapped = set(Coding::Palette(&[[255; 3], [0; 3]]), &[&[(SPOTS[0], 1)]]);
    assert_eq!(objects(&open(swapped), 0), [(1, SPOTS[0])]);
    let object = |class, crowd| json!({"image_id": 0, "category_id": class, "iscrowd": crowd, "segmentation": [[2, 2, 9, 2, 9, 9]]});
    let file = json!({
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "nut"}, {"id": 2, "name": "bolt"}],
        "annotations": [object(1, 0), object(1, 0), object(2, 1)],
    });
    let dataset = open(folder_with(&file, 1));
    assert!(dataset.classes() == ["nut"] && objects(&dataset, 0).len() == 2);
}

#[test]
fn a_file_of_names_marks_and_names_the_classes() {
    let root = set(Coding::Grey, &[&[(SPOTS[0], 2), (SPOTS[1], 1), (SPOTS[2], 255)]]);
    for text in ["_background_\nnut\nbolt\n", "\u{feff}nut\r\nbolt\r\n"] {
        fs::write(root.path().join("classes.txt"), text).unwrap();
        assert_refused(CocoDataset::open(root.path()), "classes.txt names its values");
        let dataset = open_as_classes(root.path()).unwrap();
        assert!(dataset.classes() == ["nut", "bolt"] && objects(&dataset, 0) == [(1, SPOTS[1]), (2, SPOTS[0])]);
    }
    fs::write(root.path().join("classes.txt"), "nut").unwrap();
    assert_refused(open_as_classes(root.path()), "its value 2 is not a class of");
}

#[test]
fn ids_that_were_interpolated_are_refused_and_an_outline_is_not() {
    let rimmed = |[x, y, width, height]: [usize; 4], rim, id| {
        [([x - 1, y - 1, width + 2, height + 2], rim), ([x, y, width, height], id)]
    };
    let root = set(Coding::Grey, &[&[rimmed(SPOTS[0], 1, 2), rimmed(SPOTS[1], 2, 4)].concat()]);
    assert_refused(CocoDataset::open(root.path()), "must not be smoothed");
    let root = set(Coding::Grey, &[&[rimmed(SPOTS[0], 1, 2), rimmed(SPOTS[1], 1, 3)].concat()]);
    assert_eq!(open_as_classes(root.path()).unwrap().classes().len(), 3);
}

#[test]
fn faint_noise_from_a_fine_jpeg_is_no_object() {
    let noise = (0..12).map(|at| ([3 + at * 5, 20, 1, 1], 1 + at as u8 % 2));
    let root =
        set(Coding::Grey, &[&Vec::from_iter(noise.chain([(SPOTS[0], 255), (SPOTS[1], 255), ([5, 5, 1, 1], 254)]))]);
    assert_eq!(objects(&CocoDataset::open(root.path()).unwrap(), 0), [(1, SPOTS[0]), (1, SPOTS[1])]);
}

/// Two discs, drawn large and shrunk.
fn discs(colours: [[u8; 3]; 2]) -> RgbImage {
    let colour = |x: u32, y: u32| {
        let inside = |centre: u32| x.abs_diff(centre).pow(2) + y.abs_diff(90).pow(2) < 48 * 48;
        [70, 200].into_iter().position(inside).map_or([0; 3], |at| colours[at])
    };
    imageops::resize(&RgbImage::from_fn(280, 180, |x, y| Rgb(colour(x, y))), 70, 45, FilterType::Triangle)
}

#[test]
fn smoothed_masks_are_restored_if_they_had_two_values_and_refused_if_more() {
    let savers: [fn(&RgbImage, &Path); 3] = [
        |image, masks| image.save(masks.join("a.png")).unwrap(),
        |image, masks| {
            JpegEncoder::new_with_quality(File::create(masks.join("a.jpg")).unwrap(), 60).encode_image(image).unwrap()
        },
        |image, masks| {
            let mut bytes = Vec::new();
            JpegEncoder::new(&mut bytes).encode_image(image).unwrap();
            image::load_from_memory(&bytes).unwrap().save(masks.join("a.png")).unwrap();
        },
    ];
    for save in savers {
        let open = |colours| {
            let root = tempfile::tempdir().unwrap();
            save_black_photo(&root.path().join("images/a.png"), SIZE);
            fs::create_dir(root.path().join("masks")).unwrap();
            save(&discs(colours), &root.path().join("masks"));
            CocoDataset::open(root.path())
        };
        for colour in [[255; 3], [128, 0, 0]] {
            let dataset = open([colour; 2]).unwrap();
            let areas = Vec::from_iter(dataset.truth(0).unwrap().objects.masks.iter().map(Mask::area));
            // A disc of radius 12 has 452 pixels, and 75 along its edge.
            assert!(matches!(areas[..], [440..=464, 440..=464]), "{areas:?}");
            assert!(matches!(dataset.problems(), [problem] if problem.cause == "its edges are smoothed"));
        }
        assert_refused(open([[255; 3], [120; 3]]), "must not be smoothed");
        assert_refused(open([[255, 0, 0], [0, 255, 0]]), "must not be smoothed");
    }
}
