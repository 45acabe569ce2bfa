//! Colour, turns, copy-paste and crops.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbtide_vision_data::{
    Dataset, Error, Loader, LoaderOptions, Mask, Photo, Result, Sample, Shapes, Target, Tiling, Truth,
};

use crate::{assert_refused, rectangle};

const GREY: [u8; 3] = [124, 116, 104];
const TILING: Tiling = Tiling { scale: 1.0, side: 32, overlap: 8 };

/// Black photos of rectangles, which are red, green and blue by the photo's number. That is also their class.
struct Rectangles {
    count: usize,
    size: [usize; 2],
    windows: Vec<[usize; 4]>,
    classes: [String; 3],
    decoded: AtomicUsize,
    damaged: Option<usize>,
}

fn rectangles(count: usize, size: [usize; 2], windows: &[[usize; 4]]) -> Rectangles {
    let classes = ["red", "green", "blue"].map(String::from);
    Rectangles { count, size, windows: windows.into(), classes, decoded: AtomicUsize::new(0), damaged: None }
}

impl Dataset for Rectangles {
    fn len(&self) -> usize {
        self.count
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.decoded.fetch_add(1, SeqCst);
        if self.damaged == Some(index) {
            return Err(Error::invalid("a damaged photo"));
        }
        let ([width, height], target) = (self.size, self.truth(index)?.objects);
        let is_object = |at: usize| target.masks.iter().any(|mask| mask.get(at % width, at / width));
        let rgb = (0..width * height * 3).map(|at| if at % 3 == index % 3 && is_object(at / 3) { 255 } else { 0 });
        Ok(Sample::new(Photo::new(index.to_string(), width, height, rgb.collect())?, target))
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn truth(&self, index: usize) -> Result<Truth> {
        // They do not touch, so that each pixel has one object.
        let masks = Vec::from_iter(self.windows.iter().map(|&window| rectangle(self.size, window)));
        let labels = vec![index as u32 % 3 + 1; masks.len()];
        let objects = Target::new(masks.iter().map(Mask::bbox).collect(), labels, masks);
        Ok(Truth::new(index.to_string(), self.size, objects))
    }
}

fn samples(dataset: impl Dataset + 'static, options: LoaderOptions, batches: usize) -> Vec<Sample> {
    Loader::new(Arc::new(dataset), options).unwrap().take(batches).flat_map(Result::unwrap).collect()
}

fn pixels(photo: &Photo) -> &[[u8; 3]] {
    photo.rgb().as_chunks().0
}

/// The pixels that have a class's colour.
fn painted(photo: &Photo, label: u32) -> Mask {
    let size @ [width, height] = photo.size();
    Mask::from_fn(size, [0, 0, width, height], |x, y| pixels(photo)[y * width + x][label as usize - 1] > 127)
}

fn everything(options: LoaderOptions) -> LoaderOptions {
    options.vertical_flip(true).quarter_turns(true).color_jitter(0.4).copy_paste(0.5).scale_jitter(0.5, 2.0).seed(3)
}

#[test]
fn batches_depend_on_no_threads_ranks_or_resumes() {
    for options in
        [everything(LoaderOptions::new(4)), everything(LoaderOptions::new(4)).crops(TILING).cache_bytes(40_000)]
    {
        let run = |options, batches| samples(Shapes::new(7, 48, 0), options, batches);
        let all = run(options.clone().threads(1), 16);
        all.iter().for_each(|sample| sample.target.check("", sample.photo.size(), 4).unwrap());
        assert_eq!(run(options.clone().threads(5), 16), all);
        assert_eq!(run(options.clone().first_batch(9), 7), all[36..]);
        assert_eq!(run(options.clone().shard(1, 2), 16), Vec::from_iter(all.iter().skip(1).step_by(2).cloned()));
        assert!(run(options.seed(4), 16).iter().zip(&all).all(|(other, own)| other != own));
        assert_eq!(HashSet::<&[u8]>::from_iter(all.iter().map(|sample| sample.photo.rgb())).len(), all.len());
    }
}

#[test]
fn the_seed_decides_the_flips_and_zooms_of_crops() {
    // A crop is the whole photo, so nothing else can differ.
    let run = |options: LoaderOptions, seed| {
        samples(rectangles(1, [32, 32], &[[2, 5, 9, 7]]), options.crops(TILING).seed(seed), 1)
    };
    for options in [LoaderOptions::new(32), LoaderOptions::new(32).flip(false).scale_jitter(0.5, 1.0)] {
        assert_eq!(run(options.clone(), 1), run(options.clone(), 1));
        assert_ne!(run(options.clone(), 1), run(options, 2));
    }
}

#[test]
fn turns_and_flips_give_the_eight_symmetries_of_a_square() {
    let photos = || rectangles(1, [40, 40], &[[2, 5, 33, 7]]);
    let poses = |options: LoaderOptions| {
        let all = samples(photos(), options, 2);
        for Sample { photo, target, .. } in &all {
            assert_eq!((&target.masks, &target.boxes), (&vec![painted(photo, 1)], &vec![target.masks[0].bbox()]));
        }
        HashSet::<[usize; 4]>::from_iter(all.iter().map(|sample| sample.target.masks[0].window()))
    };
    let options = LoaderOptions::new(50).flip(false);
    assert_eq!(poses(options.clone().vertical_flip(true)), [[2, 5, 33, 7], [2, 28, 33, 7]].into());
    let turns = [[2, 5, 33, 7], [5, 5, 7, 33], [5, 28, 33, 7], [28, 2, 7, 33]];
    assert_eq!(poses(options.clone().quarter_turns(true)), turns.into());
    assert_eq!(poses(options.quarter_turns(true).flip(true)).len(), 8);
}

#[test]
fn a_wide_photo_keeps_its_size_on_its_side() {
    let all = samples(rectangles(1, [70, 40], &[[5, 10, 60, 9]]), LoaderOptions::new(40).quarter_turns(true), 1);
    for Sample { photo, target, .. } in &all {
        assert_eq!((photo.size(), &target.masks), ([70, 40], &vec![painted(photo, 1)]));
        assert_eq!(target.boxes, [target.masks[0].bbox()]);
    }
    assert!((10..30).contains(&all.iter().filter(|sample| pixels(&sample.photo).contains(&GREY)).count()));
}

#[test]
fn samples_turn_and_resize_exactly() {
    let sample = Shapes::new(1, 70, 5).get(0).unwrap();
    for size in [[70, 70], [33, 101], [150, 9], [1, 1]] {
        assert_eq!(sample.clone().resize(size).photo, sample.photo.resize(size));
    }
    let wide = sample.resize([70, 35]);
    assert_eq!(wide.clone().turn().turn(), wide.clone().flip().flip_vertically());
    assert_eq!(pixels(&wide.clone().turn().photo)[0], pixels(&wide.photo)[69]);
}

#[test]
fn colour_jitter_varies_within_its_strength_and_leaves_the_labels() {
    let [plain, tinted] =
        [0.0, 0.3].map(|strength| samples(Shapes::new(4, 32, 0), LoaderOptions::new(200).color_jitter(strength), 1));
    let grey = |photo: &Photo| {
        pixels(photo)
            .iter()
            .map(|&[r, g, b]| 0.299 * f32::from(r) + 0.587 * f32::from(g) + 0.114 * f32::from(b))
            .sum::<f32>()
    };
    let mut factors = Vec::new();
    for (plain, tinted) in plain.iter().zip(&tinted) {
        assert_eq!(plain.target, tinted.target);
        factors.push(grey(&tinted.photo) / grey(&plain.photo));
        // The strongest channel still tells the class.
        for (mask, &label) in tinted.target.masks.iter().zip(&tinted.target.labels) {
            let [left, top, width, height] = mask.window();
            let pixel = pixels(&tinted.photo)[(top + height / 2) * 32 + left + width / 2];
            assert_eq!(pixel.iter().max(), Some(&pixel[label as usize - 1]));
        }
    }
    factors.sort_by(f32::total_cmp);
    assert!((0.6..0.76).contains(&factors[0]) && (1.24..1.45).contains(&factors[199]), "{factors:?}");
}

/// The map is affine, so what a brighter channel gives is never darker in that channel, even where it clips.
#[test]
fn the_strongest_colour_jitter_clips_and_never_wraps() {
    struct Ramps(Sample);
    impl Dataset for Ramps {
        fn len(&self) -> usize {
            1
        }

        fn get(&self, _: usize) -> Result<Sample> {
            Ok(self.0.clone())
        }

        fn classes(&self) -> &[String] {
            &[]
        }
    }
    // Each channel rises in a row of its own, beside the others at 0 and at 255. The last row is grey.
    let ramp = |row: usize, value: u8| {
        [0, 1, 2].map(|at| if row == 6 || at == row % 3 { value } else { 255 * (row / 3) as u8 })
    };
    let rgb = (0..7).flat_map(|row| (0..=255).flat_map(move |value| ramp(row, value))).collect();
    let ramps = Ramps(Sample::new(Photo::new("ramps", 256, 7, rgb).unwrap(), Target::default()));
    for sample in samples(ramps, LoaderOptions::new(500).flip(false).color_jitter(1.0), 1) {
        let rows = Vec::from_iter(pixels(&sample.photo).chunks(256));
        assert!((0..7).all(|row| rows[row].is_sorted_by_key(|pixel| pixel[row % 3])));
        assert!(rows[6].iter().all(|&[red, green, blue]| red.abs_diff(green).max(red.abs_diff(blue)) <= 1));
    }
}

#[test]
fn pasted_objects_bring_their_pixels_and_hide_what_is_under_them() {
    let photos = || rectangles(3, [64, 64], &[[4, 4, 16, 16], [30, 8, 12, 20], [10, 40, 20, 10]]);
    // Without a zoom they land exactly on their twins, which go.
    for Sample { photo, target, .. } in samples(photos(), LoaderOptions::new(30).copy_paste(1.0), 1) {
        assert_eq!(target.masks.len(), 3);
        assert!(
            target
                .masks
                .iter()
                .zip(&target.labels)
                .all(|(mask, &label)| mask.overlap(&painted(&photo, label)) == mask.area())
        );
    }
    let (mut pasted, mut dented) = (0, 0);
    for Sample { photo, target, .. } in
        samples(photos(), LoaderOptions::new(200).copy_paste(0.5).scale_jitter(0.6, 1.0), 1)
    {
        let own = photo.name().parse::<u32>().unwrap() + 1;
        pasted += usize::from(target.labels.iter().any(|&label| label != own));
        for (at, mask) in target.masks.iter().enumerate() {
            assert!(target.masks[..at].iter().all(|other| other.overlap(mask) == 0));
            assert!(mask.bbox().iter().zip(target.boxes[at]).all(|(a, b)| (a - b).abs() <= 1.0));
            let [_, _, width, height] = mask.window();
            dented += usize::from(mask.area() < width * height);
            if target.labels[at] != own {
                assert!(mask.overlap(&painted(&photo, target.labels[at])) * 10 >= mask.area() * 9);
            }
        }
    }
    assert!((70..105).contains(&pasted) && dented > 20, "{pasted} {dented}");
}

#[test]
fn crops_show_sparse_objects_at_the_scale_and_the_background_too() {
    for scale in [0.5, 1.0, 1.6] {
        let options = LoaderOptions::new(200).crops(Tiling { scale, ..TILING });
        let all = samples(rectangles(1, [600, 400], &[[300, 200, 12, 12]]), options, 1);
        let (mut whole, mut cut, mut places) = (0, 0, HashSet::new());
        for Sample { photo, target, .. } in &all {
            let seen = painted(photo, 1);
            assert_eq!(photo.size(), [32, 32]);
            let [mask] = &target.masks[..] else {
                assert_eq!(seen.area(), 0);
                continue;
            };
            // Blending rounds the corners.
            assert!(mask.window() == seen.window() && mask.area() - seen.area() <= 4, "{mask:?} is not {seen:?}");
            assert!(mask.bbox().iter().zip(target.boxes[0]).all(|(a, b)| (a - b).abs() <= 0.5));
            let is_whole = mask.window()[2..].iter().all(|&side| (side as f32 - 12.0 * scale).abs() < 1.0);
            *(if is_whole { &mut whole } else { &mut cut }) += 1;
            places.insert(mask.window());
        }
        assert!((80..125).contains(&(whole + cut)) && whole > 5 && cut > 5 && places.len() > 60, "{whole} {cut}");
    }
}

#[test]
fn crops_reach_the_edges_and_are_padded_beyond_them() {
    let options = LoaderOptions::new(100).flip(false).crops(TILING).crops_on_objects(0.0);
    let all = samples(rectangles(1, [96, 20], &[[0, 0, 1, 20], [95, 0, 1, 20]]), options, 1);
    assert!(all.iter().all(|sample| pixels(&sample.photo).iter().position(|&pixel| pixel == GREY) == Some(32 * 20)));
    for edge in [[0.0, 0.0, 1.0, 20.0], [31.0, 0.0, 32.0, 20.0]] {
        assert!(all.iter().filter(|sample| sample.target.boxes == [edge]).count() >= 8);
    }
}

#[test]
fn an_epoch_of_crops_mixes_photos_and_decodes_each_about_once() {
    let photos = Arc::new(rectangles(60, [160, 128], &[[9, 9, 9, 9]]));
    let options = LoaderOptions::new(12).crops(TILING).copy_paste(0.5).cache_bytes(20 * 160 * 128 * 3).threads(3);
    let batches = Vec::from_iter(Loader::new(photos.clone(), options).unwrap().take(200).map(Result::unwrap));
    for epoch in batches.concat().chunks(1200) {
        let crops = |index: usize| epoch.iter().filter(|crop| crop.photo.name() == index.to_string()).count();
        assert!((0..60).all(|index| crops(index) == 20));
    }
    let mixed = |batch: &Vec<Sample>| HashSet::<&str>::from_iter(batch.iter().map(|crop| crop.photo.name())).len();
    assert!(batches.iter().map(mixed).sum::<usize>() > 5 * batches.len());
    // Two epochs, and what was in use or ahead at either end. With all of them kept it would be 60.
    let decoded = photos.decoded.load(SeqCst);
    assert!((120..=160).contains(&decoded), "{decoded}");
}

#[test]
fn a_damaged_photo_fails_the_batches_of_its_crops() {
    let photos = Rectangles { damaged: Some(1), ..rectangles(3, [64, 32], &[]) };
    let loader = Loader::new(Arc::new(photos), LoaderOptions::new(1).crops(TILING)).unwrap();
    let failed = Vec::from_iter(loader.take(6).filter(Result::is_err));
    assert_eq!(failed.len(), 2);
    failed.into_iter().for_each(|batch| assert_refused(batch, "a damaged photo"));
}

#[test]
fn options_out_of_range_are_refused() {
    let start = |options| Loader::new(Arc::new(rectangles(999, [9000, 9000], &[])), options).map(drop);
    let options = || LoaderOptions::new(1);
    assert_refused(start(options().color_jitter(1.5)), "colour jitter is from 0 to 1, not 1.5");
    assert_refused(start(options().copy_paste(f32::NAN)), "copy-paste is from 0 to 1");
    assert_refused(start(options().crops(Tiling { side: 0, ..TILING })), "a tile's side");
    assert_refused(start(options().crops(TILING)), "crops is past the limit");
}

#[test]
fn tiles_are_chosen_where_they_show_small_objects_larger() {
    let choose = |size, sides: &[usize]| {
        let windows = Vec::from_iter(sides.iter().map(|&side| [0, 0, side, side]));
        Tiling::choose(&rectangles(2, size, &windows), 800).unwrap().map(|tiling| (tiling.scale, tiling.overlap))
    };
    assert_eq!(choose([4000, 7000], &[20]), Some((1.6, 64)));
    assert_eq!(choose([4000, 7000], &[5]), Some((2.0, 64)));
    assert_eq!(choose([4000, 7000], &[30, 30, 100]), Some((1.0, 128)));
    assert_eq!(choose([4000, 7000], &[64]), Some((0.5, 64)));
    // The large objects set the scale, and then leave nothing to gain.
    assert_eq!(choose([4000, 7000], &[20, 20, 800]), Some((0.5, 400)));
    assert_eq!(choose([4000, 7000], &[20, 20, 2000]), None);
    // Large enough, but for a few; enlarged already; nothing to go by.
    assert_eq!(choose([4000, 3000], &[100]), None);
    assert_eq!(choose([640, 480], &[5, 25, 30, 50, 90, 200, 400]), None);
    assert_eq!(choose([256, 256], &[5]), None);
    assert_eq!(choose([4000, 7000], &[]), None);

    let given = Tiling::fit(&rectangles(1, [500, 500], &[[0, 0, 90, 10]]), 512, Some(2.0)).unwrap();
    assert_eq!(given, Tiling { scale: 2.0, side: 512, overlap: 240 });
    assert_eq!([[4000, 7000], [10, 10], [100, 1000]].map(|size| given.crops(size)), [428, 1, 4]);
}
