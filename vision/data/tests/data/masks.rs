use ebbtide_vision_data::{Detection, Mask};
use serde_json::Value;

use crate::{SIZE, assert_refused, detection, fixture, parse, rectangle};

fn cases() -> Vec<(Mask, Value)> {
    let draw = |case: &Value| Mask::from_polygons(SIZE, &parse::<Vec<Vec<f64>>>(&case["polygons"])).unwrap();
    fixture::<Vec<Value>>("masks.json").into_iter().map(|case| (draw(&case), case)).collect()
}

fn pixels() -> impl Iterator<Item = (usize, usize)> {
    (0..SIZE[1]).flat_map(|y| (0..SIZE[0]).map(move |x| (x, y)))
}

#[test]
fn polygons_and_run_lengths_match_pycocotools() {
    for (mask, case) in cases() {
        assert_eq!(mask.to_compressed_rle(), case["rle"]);
        assert_eq!(mask.area(), case["area"]);
        assert_eq!(Mask::from_compressed_rle(SIZE, case["rle"].as_str().unwrap()).unwrap(), mask);
        assert_eq!(Mask::from_rle(SIZE, &mask.to_rle()).unwrap(), mask);
    }
}

#[test]
fn flips_and_resizes_match_pytorch() {
    for (mask, case) in cases() {
        assert_eq!(mask.flip().to_compressed_rle(), case["flipped"]);
        assert_eq!(mask.resize(parse(&case["size"])).to_compressed_rle(), case["resized"]);
    }
}

#[test]
fn resizing_picks_single_pixels_at_any_width() {
    let speckled = |x: usize, y: usize| (x * x / 7 + y * 5) % 11 < 6;
    for window in [[0, 0, 70, 45], [3, 2, 64, 9], [37, 40, 32, 5], [69, 0, 1, 45]] {
        let mask = Mask::from_fn(SIZE, window, speckled);
        for size @ [width, height] in (1..=150).map(|width| [width, width / 2 + 1]) {
            let old = |at: usize, axis: usize| (at as f32 * (SIZE[axis] as f32 / size[axis] as f32)) as usize;
            let expected = Mask::from_fn(size, [0, 0, width, height], |x, y| mask.get(old(x, 0), old(y, 1)));
            assert_eq!(mask.resize(size), expected, "{window:?} at {size:?}");
        }
    }
}

#[test]
fn overlap_counts_the_shared_pixels() {
    let cases = cases();
    for ((a, _), (b, _)) in cases.iter().flat_map(|a| cases.iter().map(move |b| (a, b))) {
        assert_eq!(a.overlap(b), pixels().filter(|&(x, y)| a.get(x, y) && b.get(x, y)).count());
    }
}

#[test]
fn bits_are_the_unpadded_rows_of_a_tight_window() {
    let mask = Mask::from_fn(SIZE, [0, 0, 999, 999], |x, y| [(33, 7), (35, 7), (34, 8)].contains(&(x, y)));
    assert_eq!((mask.window(), mask.bbox()), ([33, 7, 3, 2], [33.0, 7.0, 36.0, 9.0]));
    assert_eq!(mask.bits(), [0b010_101]);
}

#[test]
fn empty_and_full_masks_survive_every_operation() {
    for (window, runs) in [([0; 4], vec![70 * 45]), ([0, 0, 70, 45], vec![0, 70 * 45])] {
        let mask = rectangle(SIZE, window);
        assert_eq!((mask.window(), mask.to_rle()), (window, runs.clone()));
        assert_eq!(Mask::from_rle(SIZE, &runs).unwrap(), mask);
        assert_eq!(mask.flip().resize([140, 90]).resize(SIZE), mask);
    }
}

#[test]
fn damaged_outlines_are_refused() {
    assert_refused(Mask::from_polygons(SIZE, &[[1.0, 2.0, 3.0]]), "not x, y pairs");
    for wild in [f64::NAN, f64::INFINITY, -1e7] {
        assert_refused(Mask::from_polygons(SIZE, &[[0.0, 0.0, 9.0, 0.0, wild, 9.0]]), "is not within");
    }
    assert_refused(Mask::from_rle(SIZE, &[5, u32::MAX]), "the runs cover");
    assert_refused(Mask::from_rle([70_000, 1], &[70_000]), "past the limit");
    for text in ["é", "o", "oooooooooooooo0", "O"] {
        assert_refused(Mask::from_compressed_rle(SIZE, text), "damaged");
    }
}

#[test]
fn pasting_matches_torchvision() {
    for case in fixture::<Vec<Value>>("pastes.json") {
        assert_eq!(detection(&case, 1, 1.0).mask().to_compressed_rle(), case["rle"], "{}", case["bbox"]);
    }
}

#[test]
fn a_wild_box_pastes_only_what_lies_in_the_image() {
    let area = |bbox| Detection::new(bbox, 1, 1.0, vec![1.0; 16], SIZE).mask().area();
    assert_eq!(area([-1e8, -1e8, 1e8, 1e8]), 70 * 45);
    for bbox in [[f32::NAN; 4], [100.0, 100.0, 120.0, 120.0], [30.0, 30.0, 10.0, 10.0]] {
        assert_eq!(area(bbox), 0);
    }
}

#[test]
#[should_panic(expected = "5 probabilities make no square")]
fn a_detection_needs_a_square_grid() {
    Detection::new([0.0; 4], 1, 1.0, vec![0.0; 5], SIZE);
}
