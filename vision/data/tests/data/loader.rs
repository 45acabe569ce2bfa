use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_data::{Dataset, Loader, LoaderOptions, Resize, Result, Sample, Shapes};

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
}
