//! Tiles, and the merging of what a simulated detector finds in them.

use ebbtide_vision_data::{Dataset, Detection, Mask, Photo, Result, Sample, Scorer, Shapes, Target, Tiling, Truth};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{assert_refused, rectangle};

const TILING: Tiling = Tiling { scale: 1.0, side: 256, overlap: 64 };
/// Its tiles start at 0, 192, 384 and 576 across, and at 0, 192 and 384 down.
const SIZE: [usize; 2] = [832, 640];

fn black([width, height]: [usize; 2]) -> Photo {
    Photo::new("black", width, height, vec![0; width * height * 3]).unwrap()
}

fn ellipse(size: [usize; 2], window @ [left, top, width, height]: [usize; 4]) -> Mask {
    let from_centre = |at: usize, side: usize| ((2 * at + 1) as f32 / side as f32 - 1.0).powi(2);
    Mask::from_fn(size, window, |x, y| from_centre(x - left, width) + from_centre(y - top, height) <= 1.0)
}

/// One photo's objects of the first class.
struct Scene {
    masks: Vec<Mask>,
    classes: [String; 2],
}

impl Scene {
    fn new(masks: Vec<Mask>) -> Self {
        Self { masks, classes: ["object", "other"].map(String::from) }
    }

    /// An ellipse somewhere in each cell of a grid.
    fn scattered(size: [usize; 2], cell: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut draw = |at: usize| {
            let [width, height] = [(); 2].map(|()| random.random_range(cell * 2 / 3..cell));
            let [left, top] = [width, height].map(|side| random.random_range(0..=cell - side));
            ellipse(size, [at % (size[0] / cell) * cell + left, at / (size[0] / cell) * cell + top, width, height])
        };
        Self::new((0..(size[0] / cell) * (size[1] / cell)).map(&mut draw).collect())
    }

    /// `look` gets a perfect detection of what a tile sees of an object, and the share of the object that this is.
    fn detect(&self, tiling: Tiling, mut look: impl FnMut(Detection, f32) -> Vec<Detection>) -> Vec<Detection> {
        let size = self.masks[0].image_size();
        let scaled: Vec<_> = self.masks.iter().map(|mask| mask.resize(tiling.scaled(size))).collect();
        let in_tile = |tile @ [left, top, width, height]: [usize; 4]| -> Vec<_> {
            let meets = |mask: &&Mask| {
                let window = mask.window();
                (0..2).all(|at| window[at] < tile[at] + tile[at + 2] && tile[at] < window[at] + window[at + 2])
            };
            let cut = |mask: &Mask| {
                let [x, y, wide, high] = mask.window();
                let window = [x.saturating_sub(left), y.saturating_sub(top), wide, high];
                let part = Mask::from_fn([width, height], window, |x, y| mask.get(left + x, top + y));
                if part.area() == 0 {
                    Vec::new()
                } else {
                    look(perfect(&part), part.area() as f32 / mask.area() as f32)
                }
            };
            scaled.iter().filter(meets).flat_map(cut).collect()
        };
        tiling.merge(size, tiling.tiles(&black(size)).unwrap().into_iter().map(in_tile).collect())
    }

    fn detect_perfectly(&self, tiling: Tiling) -> Vec<Detection> {
        self.detect(tiling, |found, _| vec![found])
    }

    #[track_caller]
    fn assert_found_once_and_whole(&self, found: &[Detection], least_iou: f32) {
        assert_eq!(found.len(), self.masks.len(), "{found:?}");
        let masks: Vec<_> = found.iter().filter(|found| found.label == 1).map(Detection::mask).collect();
        for mask in &self.masks {
            let best = masks.iter().map(|other| iou(mask, other)).fold(0.0, f32::max);
            assert!(best >= least_iou, "{mask:?} has an IoU of {best}");
        }
    }
}

impl Dataset for Scene {
    fn len(&self) -> usize {
        1
    }

    fn get(&self, _: usize) -> Result<Sample> {
        Ok(Sample::new(black(self.masks[0].image_size()), self.truth(0)?.objects))
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn truth(&self, _: usize) -> Result<Truth> {
        let boxes = self.masks.iter().map(Mask::bbox).collect();
        let objects = Target::new(boxes, vec![1; self.masks.len()], self.masks.clone());
        Ok(Truth::new("scene", self.masks[0].image_size(), objects))
    }
}

pub fn iou(a: &Mask, b: &Mask) -> f32 {
    let shared = a.overlap(b);
    shared as f32 / (a.area() + b.area() - shared) as f32
}

/// With the mask sampled on a grid of 28 by 28.
pub fn perfect(mask: &Mask) -> Detection {
    let [left, top, width, height] = mask.window();
    let inside = |x: usize, y: usize| mask.get(left + (2 * x + 1) * width / 56, top + (2 * y + 1) * height / 56);
    let grid = (0..28 * 28).map(|at| f32::from(inside(at % 28, at / 28))).collect();
    Detection::new(mask.bbox(), 1, 0.9, grid, mask.image_size())
}

fn changed(found: &Detection, change: impl FnOnce(&mut Detection)) -> Detection {
    let mut found = found.clone();
    change(&mut found);
    found
}

#[test]
fn tiles_cover_the_photo_with_at_least_their_overlap() {
    for length in [1, 255, 256, 257, 448, 449, 3000] {
        let tiles = TILING.tiles(&black([length, 10])).unwrap();
        assert!(tiles.iter().all(|tile| tile[1..] == [0, length.min(256), 10]));
        assert!(tiles[0][0] == 0 && tiles[tiles.len() - 1][0] + length.min(256) == length);
        assert!(tiles.windows(2).all(|pair| pair[0][0] < pair[1][0] && pair[1][0] + 64 <= pair[0][0] + 256));
        assert!((tiles.len() - 1) * 192 + 64 < length.max(65), "fewer would do for {length}");
    }
    assert_refused(Tiling { scale: 8.0, side: 32, overlap: 16 }.tiles(&black([2100, 2100])), "black: 1100401 tiles");
    assert_refused(Tiling { overlap: 256, ..TILING }.tiles(&black([9, 9])), "overlap by at most 128");
}

#[test]
fn a_tile_has_the_pixels_of_the_resized_photo() {
    let photo = Shapes::new(1, 128, 0).get(0).unwrap().photo.resize([131, 90]);
    for scale in [0.4, 1.0, 1.7] {
        let tiling = Tiling { scale, side: 48, overlap: 8 };
        let whole = photo.resize(tiling.scaled(photo.size()));
        for tile @ [left, top, width, height] in tiling.tiles(&photo).unwrap() {
            let rows = (top..top + height).flat_map(|y| &whole.rgb()[(y * whole.width() + left) * 3..][..width * 3]);
            assert!(tiling.cut(&photo, tile).rgb().iter().eq(rows));
        }
    }
}

#[test]
fn objects_of_every_size_are_found_once_and_whole() {
    for (cell, scale, overlap) in [(32, 1.0, 64), (32, 2.0, 128), (64, 0.5, 16), (100, 1.0, 64), (310, 1.0, 64)] {
        let scene = Scene::scattered(SIZE, cell);
        scene.assert_found_once_and_whole(&scene.detect_perfectly(Tiling { scale, overlap, ..TILING }), 0.82);
    }
    let giants =
        [ellipse(SIZE, [0, 0, 832, 640]), rectangle(SIZE, [0, 0, 832, 640]), rectangle(SIZE, [9, 215, 800, 40])];
    for (giant, overlap) in giants.iter().flat_map(|giant| [0, 8, 64, 128].map(|overlap| (giant, overlap))) {
        let scene = Scene::new(vec![giant.clone()]);
        scene.assert_found_once_and_whole(&scene.detect_perfectly(Tiling { overlap, ..TILING }), 0.93);
    }
}

#[test]
fn neighbours_that_touch_stay_apart_up_to_the_photos_border() {
    for [width, height] in [[16, 16], [32, 32], [208, 20], [26, 320], [416, 320]] {
        let brick =
            |at: usize| rectangle(SIZE, [at % (832 / width) * width, at / (832 / width) * height, width, height]);
        let scene = Scene::new((0..(832 / width) * (640 / height)).map(brick).collect());
        scene.assert_found_once_and_whole(&scene.detect_perfectly(TILING), 0.75);
    }
}

#[test]
fn an_object_within_another_stays() {
    let scene = Scene::new(vec![rectangle(SIZE, [100, 20, 300, 150]), ellipse(SIZE, [180, 60, 90, 50])]);
    scene.assert_found_once_and_whole(&scene.detect_perfectly(TILING), 0.9);
}

#[test]
fn a_part_that_looks_like_another_class_joins_its_object() {
    let scene = Scene::new([[210, 20, 50, 40], [60, 90, 230, 60]].map(|window| ellipse(SIZE, window)).into());
    let mistake = |found: Detection, share| match share {
        ..0.6 => vec![changed(&found, |found| (found.label, found.score) = (2, 0.99))],
        _ => vec![found],
    };
    scene.assert_found_once_and_whole(&scene.detect(TILING, mistake), 0.9);
}

#[test]
fn branches_that_a_tile_sees_apart_join_their_trunk() {
    let size = [448, 256];
    let is_arm = |y: usize| !(70..150).contains(&y);
    let horseshoe = Mask::from_fn(size, [100, 30, 280, 160], |x, y| x >= 330 || is_arm(y));
    let arms = [30, 150].map(|top| perfect(&rectangle([256; 2], [100, top, 156, 40])));
    let trunk = perfect(&Mask::from_fn([256; 2], [0, 0, 256, 256], |x, y| horseshoe.get(x + 192, y)));
    Scene::new(vec![horseshoe]).assert_found_once_and_whole(&TILING.merge(size, vec![arms.into(), vec![trunk]]), 0.9);
}

#[test]
fn what_only_one_tile_finds_counts_if_it_lies_on_that_tiles_side() {
    // The middle of the overlap is at 224.
    let found = [210, 218].map(|left| perfect(&rectangle([256; 2], [left, left - 200, 20, 6])));
    let merged = TILING.merge([448, 256], vec![found.to_vec(), Vec::new()]);
    assert_eq!(Vec::from_iter(merged.iter().map(|one| one.bbox)), [found[0].bbox]);
}

#[test]
fn a_single_tile_gives_what_it_found() {
    let found: Vec<_> =
        [[0, 0, 30, 30], [5, 5, 30, 30], [170, 60, 30, 40]].map(|window| perfect(&ellipse([200, 100], window))).into();
    assert_eq!(TILING.merge([200, 100], vec![found.clone()]), found);
}

#[test]
fn objects_on_seams_score_like_the_rest_among_thousands() {
    let (scene, mut random) = (Scene::scattered([2400, 2400], 30), ChaCha8Rng::seed_from_u64(2));
    // Boxes are off by a pixel or two, parts are sure of themselves, and some objects get a weak second detection.
    let found = scene.detect(TILING, |found, share| {
        let copies = if share < 0.1 { 0 } else { 1 + usize::from(random.random_bool(0.2)) };
        let noisy = |scores: std::ops::Range<f32>| {
            changed(&found, |found| {
                found
                    .bbox
                    .iter_mut()
                    .for_each(|edge| *edge = (*edge + random.random_range(-2.0..2.0)).clamp(0.0, 256.0));
                found.score = random.random_range(scores);
            })
        };
        [0.7..1.0, 0.05..0.2].into_iter().take(copies).map(noisy).collect()
    });
    assert_eq!(found.iter().filter(|found| found.score > 0.5).count(), 6400);

    let starts: Vec<_> = TILING.tiles(&black([2400, 1])).unwrap().iter().map(|tile| tile[0] as f32).collect();
    let lines: Vec<_> =
        starts.windows(2).flat_map(|two| [two[1], two[0] + 256.0, two[1].midpoint(two[0] + 256.0)]).collect();
    let is_on_seam = |bbox: [f32; 4]| lines.iter().any(|&line| (0..2).any(|at| bbox[at] < line && line < bbox[at + 2]));
    let is_of_seam = |found: &Detection| {
        let [column, row] = [0, 1].map(|at| found.bbox[at].midpoint(found.bbox[at + 2]) as usize / 30);
        is_on_seam(scene.masks[row * 80 + column].bbox())
    };
    let [seams, others] = [true, false].map(|wanted| {
        let part = Scene::new(scene.masks.iter().filter(|mask| is_on_seam(mask.bbox()) == wanted).cloned().collect());
        let mut scorer = Scorer::new(&part).most_detections(usize::MAX);
        scorer.add(0, &Vec::from_iter(found.iter().filter(|found| is_of_seam(found) == wanted).cloned())).unwrap();
        assert!(part.masks.len() > 2000);
        scorer.finish()
    });
    assert_eq!([seams.mask_ap50, others.mask_ap50], [1.0; 2]);
    let [seams, others] = [seams, others].map(|scores| scores.mask_stats[2]);
    assert!(seams > 0.8 && (seams - others).abs() < 0.03, "AP75 is {seams} on seams and {others} elsewhere");
}

#[test]
fn the_cap_follows_the_fullest_tile() {
    let corners = [[10, 10], [240, 100], [250, 250], [300, 20], [800, 600]];
    let scene = Scene::new(corners.map(|[left, top]| rectangle(SIZE, [left, top, 20, 20])).into());
    assert_eq!([1.0, 0.25].map(|scale| Tiling { scale, ..TILING }.max_objects(&scene).unwrap()), [3, 5]);
}
