use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_vision_data::{
    DataLoader, Dataset, Error, Loader, LoaderOptions, Mask, Photo, Resize, Result, Sample, Shapes, Target,
};

use crate::assert_refused;

fn shapes() -> Shapes {
    Shapes::new(10, 32, 0)
}

fn samples(options: LoaderOptions, batches: usize) -> Vec<Sample> {
    Loader::new(Arc::new(shapes()), options).unwrap().take(batches).flat_map(Result::unwrap).collect()
}

/// Shapes that pass through a function, on the loader's threads.
struct Hooked<F>(Shapes, F);

impl<F: Fn(usize, &mut Sample) + Send + Sync> Dataset for Hooked<F> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let mut sample = self.0.get(index)?;
        self.1(index, &mut sample);
        Ok(sample)
    }

    fn classes(&self) -> &[String] {
        self.0.classes()
    }
}

fn hooked(options: LoaderOptions, hook: impl Fn(usize, &mut Sample) + Send + Sync + 'static) -> Loader {
    Loader::new(Arc::new(Hooked(shapes(), hook)), options).unwrap()
}

fn wait_for(counter: &AtomicUsize, count: usize) {
    let started = Instant::now();
    while counter.load(SeqCst) < count {
        assert!(started.elapsed() < Duration::from_secs(30), "the count never reached {count}");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn every_epoch_holds_each_sample_once_in_a_new_order() {
    for batch in [3, 15] {
        let all = samples(LoaderOptions::new(batch).flip(false), 30 / batch);
        assert_eq!(all.len(), 30);
        for epoch in all.chunks(10) {
            assert!((0..10).all(|index| epoch.contains(&shapes().get(index).unwrap())));
        }
        assert_ne!(all[..10], all[10..20]);
    }
}

#[test]
fn the_seed_decides_the_batches_and_the_threads_do_not() {
    let run = |seed, threads| samples(LoaderOptions::new(4).seed(seed).threads(threads), 8);
    assert_eq!(run(1, 1), run(1, 7));
    assert_ne!(run(1, 1), run(2, 1));
}

#[test]
fn a_resumed_loader_goes_on_where_the_first_stopped() {
    let all = samples(LoaderOptions::new(4), 10);
    for first in [1, 5, 7] {
        assert_eq!(samples(LoaderOptions::new(4).first_batch(first as u64), 10 - first), all[4 * first..]);
    }
}

#[test]
fn about_half_of_the_samples_are_mirrored() {
    let [plain, mixed] = [false, true].map(|flip| samples(LoaderOptions::new(10).flip(flip), 20));
    let mirrored: Vec<_> = plain.into_iter().zip(mixed).filter(|(plain, mixed)| plain != mixed).collect();
    assert!((75..=125).contains(&mirrored.len()));
    assert!(mirrored.into_iter().all(|(plain, mixed)| plain.flip() == mixed));
}

#[test]
fn photos_shrink_and_never_grow() {
    let options = LoaderOptions::new(4).flip(false);
    let plain = samples(options.clone(), 1);
    assert_eq!(samples(options.clone().shrink_to(Resize::new(64)), 1), plain);
    let small: Vec<_> = plain.into_iter().map(|sample| sample.resize([20, 20])).collect();
    assert_eq!(samples(options.shrink_to(Resize::new(20)), 1), small);
}

#[test]
fn the_samples_of_a_batch_load_at_the_same_time() {
    let begun = AtomicUsize::new(0);
    let mut loader = hooked(LoaderOptions::new(4).threads(4), move |_, _| {
        begun.fetch_add(1, SeqCst);
        wait_for(&begun, 4);
    });
    assert_eq!(loader.next().unwrap().unwrap().len(), 4);
}

#[test]
fn it_stays_two_batches_ahead_and_a_drop_ends_its_threads() {
    let loaded = Arc::new(AtomicUsize::new(0));
    let counter = loaded.clone();
    let mut loader = hooked(LoaderOptions::new(3), move |_, _| _ = counter.fetch_add(1, SeqCst));
    wait_for(&loaded, 6);
    loader.next().unwrap().unwrap();
    wait_for(&loaded, 9);
    drop(loader);
    assert_eq!((loaded.load(SeqCst), Arc::strong_count(&loaded)), (9, 1));
}

#[test]
fn a_drop_skips_the_samples_that_are_still_waiting() {
    let loaded = Arc::new(AtomicUsize::new(0));
    let counter = loaded.clone();
    drop(hooked(LoaderOptions::new(100).threads(1), move |_, _| {
        counter.fetch_add(1, SeqCst);
        thread::sleep(Duration::from_millis(50));
    }));
    assert!(loaded.load(SeqCst) < 100);
}

#[test]
fn a_bad_sample_fails_its_own_batch_only() {
    let options = LoaderOptions::new(5);
    let loader = hooked(options.clone(), |index, sample| sample.target.labels[0] *= u32::from(index != 7));
    for (batch, sound) in loader.zip(samples(options, 6).chunks(5)) {
        if sound.iter().any(|sample| sample.photo.name() == "shapes 7") {
            assert_refused(batch, "shapes 7: object 0: its label 0");
        } else {
            assert_eq!(batch.unwrap(), sound);
        }
    }
}

#[test]
#[should_panic(expected = "a bug in the data set")]
fn a_panic_reaches_the_consumer() {
    hooked(LoaderOptions::new(2), |_, _| panic!("a bug in the data set")).next();
}

#[test]
fn options_that_give_no_batch_are_refused() {
    let start = |count, options| Loader::new(Arc::new(Shapes::new(count, 16, 0)), options).map(drop);
    assert_refused(start(0, LoaderOptions::new(1)), "no photos");
    assert_refused(start(1, LoaderOptions::new(0)), "not 0");
    assert_refused(start(1, LoaderOptions::new(usize::MAX)), "1 to 65536 samples");
    assert_refused(start(1, LoaderOptions::new(1).threads(0)), "at least one thread");
    assert_refused(start(1, LoaderOptions::new(1).shrink_to(Resize::new(0))), "0 pixels");
    for [least, most] in [[0.0, 1.0], [1.5, 1.0], [1.0, 11.0], [f32::NAN, 1.0]] {
        assert_refused(start(1, LoaderOptions::new(1).scale_jitter(least, most)), "within 0.1 to 10");
    }
}

/// Black photos, each with a white square of 16 pixels as its object.
fn squares(options: LoaderOptions, batches: usize) -> Vec<Sample> {
    let loader = hooked(options, |_, sample| {
        let mask = Mask::from_fn([96, 64], [8, 20, 16, 16], |_, _| true);
        let rgb = (0..96 * 64).flat_map(|at| [255 * u8::from(mask.get(at % 96, at / 96)); 3]).collect();
        let (photo, target) = (Photo::new("square", 96, 64, rgb), Target::new(vec![mask.bbox()], vec![1], vec![mask]));
        *sample = Sample::new(photo.unwrap(), target);
    });
    loader.take(batches).flat_map(Result::unwrap).collect()
}

#[test]
fn jitter_zooms_the_pixels_the_boxes_and_the_masks_alike_within_the_same_frame() {
    let all = squares(LoaderOptions::new(10).scale_jitter(0.5, 2.0), 20);
    let (mut heights, mut cut) = (Vec::new(), 0);
    for Sample { photo, target, .. } in &all {
        assert_eq!(photo.size(), [96, 64]);
        target.check("square", [96, 64], 2).unwrap();
        let white = Mask::from_fn([96, 64], [0, 0, 96, 64], |x, y| photo.rgb()[(y * 96 + x) * 3] > 127);
        let [bbox] = target.boxes[..] else {
            assert_eq!(white.area(), 0);
            continue;
        };
        for edges in [white.bbox(), target.masks[0].bbox()] {
            assert!(edges.iter().zip(bbox).all(|(a, b)| (a - b).abs() <= 1.0), "{edges:?} is not {bbox:?}");
        }
        heights.push(bbox[3] - bbox[1]);
        cut += usize::from(bbox[2] - bbox[0] < bbox[3] - bbox[1] - 2.0);
    }
    heights.sort_by(f32::total_cmp);
    assert!(heights[0] < 10.0 && (28.0..=32.5).contains(&heights[heights.len() - 1]), "{heights:?}");
    assert!(cut > 0 && heights.len() < all.len(), "some squares are cut, and some are out of view");
}

#[test]
fn jitter_keeps_the_order_and_the_shrunk_size() {
    let options = LoaderOptions::new(4).shrink_to(Resize::new(20));
    assert_eq!(samples(options.clone().scale_jitter(1.0, 1.0), 5), samples(options.clone(), 5));
    assert!(samples(options.scale_jitter(0.1, 10.0), 50).iter().all(|sample| sample.photo.size() == [20, 20]));
}

/// 23 photos, of which 9 are upright.
fn mixed(options: LoaderOptions, batches: usize) -> Vec<Vec<Sample>> {
    let stretch = |index: usize, sample: &mut Sample| {
        *sample = sample.clone().resize(if index < 9 { [24, 32] } else { [32, 24] });
    };
    let loader = Loader::new(Arc::new(Hooked(Shapes::new(23, 32, 0), stretch)), options).unwrap();
    loader.take(batches).map(Result::unwrap).collect()
}

#[test]
fn grouping_mixes_at_most_one_batch_an_epoch_of_two_shapes() {
    let count_mixed = |batches: &[Vec<Sample>]| {
        batches.iter().filter(|batch| batch.iter().any(|sample| sample.photo.size() != batch[0].photo.size())).count()
    };
    // Eight epochs.
    let grouped = mixed(LoaderOptions::new(4).group_by_aspect(true), 46);
    assert!(count_mixed(&grouped) <= 8 && count_mixed(&mixed(LoaderOptions::new(4), 46)) > 30);
    for batches in [grouped, mixed(LoaderOptions::new(46).group_by_aspect(true), 2)] {
        for epoch in batches.concat().chunks(23) {
            assert!((0..23).all(|index| epoch.iter().any(|sample| sample.photo.name() == format!("shapes {index}"))));
        }
    }
    assert_eq!(samples(LoaderOptions::new(4).group_by_aspect(true), 8), samples(LoaderOptions::new(4), 8));
}

#[test]
fn a_resumed_loader_keeps_its_groups_and_its_jitter() {
    let options = LoaderOptions::new(4).group_by_aspect(true).scale_jitter(0.5, 2.0);
    let all = mixed(options.clone(), 20);
    for first in [1, 5, 6, 13] {
        assert_eq!(mixed(options.clone().first_batch(first as u64), 20 - first), all[first..]);
    }
}

#[test]
fn shards_together_are_the_batches_of_one_loader() {
    let options = LoaderOptions::new(3).seed(5).first_batch(2);
    let (whole, shard) = (samples(options.clone(), 5), |rank| samples(options.clone().shard(rank, 2), 5));
    assert_eq!(shard(0), Vec::from_iter(whole.chunks(3).flat_map(|batch| [batch[0].clone(), batch[2].clone()])));
    assert_eq!(shard(1), Vec::from_iter(whole.chunks(3).map(|batch| batch[1].clone())));
}

/// A run resumes from its seed and its step alone, so no release may draw otherwise.
#[test]
fn the_order_the_flips_and_the_jitter_are_those_of_the_first_release() {
    let describe = |options| {
        let samples = mixed(options, 3).concat();
        let left = |sample: &Sample| sample.target.boxes.first().map_or(0.0, |bbox| bbox[0].round());
        Vec::from_iter(samples.iter().map(|sample| format!("{}:{}", &sample.photo.name()[7..], left(sample)))).join(" ")
    };
    let plain = LoaderOptions::new(5).seed(3).first_batch(3);
    let varied = plain.clone().group_by_aspect(true).scale_jitter(0.5, 2.0);
    let drawn = [plain, varied.clone(), varied.first_batch(8).shard(1, 2)].map(describe);
    assert_eq!(
        drawn,
        [
            "22:6 9:23 0:7 12:6 1:1 18:0 2:3 4:0 15:0 4:0 7:5 5:14 16:10 3:4 17:18",
            "0:9 1:0 2:3 4:0 10:11 9:24 12:0 18:0 15:0 16:4 17:16 11:4 14:7 18:19 19:12",
            "2:20 1:0 2:12 3:10 9:3 20:0"
        ]
    );
}

#[test]
fn a_missing_photo_reaches_the_loop_as_its_own_error() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing");
    let loader = DataLoader::new(1, 1, move |_| Ok(Photo::open(&missing)?));
    let error = loader.epoch(0).unwrap().next().unwrap().unwrap_err();
    for error in [error.clone(), error] {
        assert!(matches!(&error, Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound), "{error}");
    }
}
