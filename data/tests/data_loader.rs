//! `DataLoader`, an epoch at a time.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use ebbtide_data::DataLoader;
use ebbtide_device::Error;

fn wait_for(counter: &AtomicUsize, count: usize) {
    let started = Instant::now();
    while counter.load(SeqCst) < count {
        assert!(started.elapsed() < Duration::from_secs(30), "the count never reached {count}");
        thread::sleep(Duration::from_millis(1));
    }
}

fn indices(len: usize, batch: usize) -> DataLoader<usize> {
    DataLoader::new(len, batch, Ok)
}

fn batches(loader: &DataLoader<usize>, epoch: u64) -> Vec<Vec<usize>> {
    loader.epoch(epoch).unwrap().map(Result::unwrap).collect()
}

/// A loader whose items each take `pause`, and the number that it has begun to load.
fn counted(len: usize, batch: usize, pause: Duration) -> (DataLoader<usize>, Arc<AtomicUsize>) {
    let loaded = Arc::new(AtomicUsize::new(0));
    let counter = loaded.clone();
    let load = move |index| {
        counter.fetch_add(1, SeqCst);
        thread::sleep(pause);
        Ok(index)
    };
    (DataLoader::new(len, batch, load), loaded)
}

#[test]
fn items_come_in_order_and_the_short_batch_is_kept_or_dropped() {
    for (len, batch) in [(0, 3), (2, 3), (9, 3), (23, 4), (5, 1), (5, usize::MAX)] {
        let all: Vec<_> = (0..len).collect();
        assert_eq!(batches(&indices(len, batch), 1), all.chunks(batch).collect::<Vec<_>>());
        assert_eq!(batches(&indices(len, batch).drop_last(true), 1), all.chunks_exact(batch).collect::<Vec<_>>());
    }
}

#[test]
fn the_seed_and_the_epoch_decide_the_order_and_the_threads_do_not() {
    let run = |seed, epoch, threads| {
        let uneven = |index: usize| {
            thread::sleep(Duration::from_micros(index as u64 % 3 * 500));
            Ok(index)
        };
        batches(&DataLoader::new(23, 4, uneven).shuffle(seed).threads(threads), epoch).concat()
    };
    let mut order = run(1, 0, 1);
    assert_eq!(order, run(1, 0, 7));
    assert!(order != run(2, 0, 1) && order != run(1, 1, 1) && run(1, 1, 1) != run(2, 0, 1));
    order.sort();
    assert_eq!(order, (0..23).collect::<Vec<_>>());
}

#[test]
fn the_dropped_items_change_with_the_epoch() {
    let loader = indices(7, 4).shuffle(0).drop_last(true);
    let seen: Vec<_> = (0..20).flat_map(|epoch| batches(&loader, epoch).concat()).collect();
    assert!(seen.len() == 80 && (0..7).all(|index| seen.contains(&index)));
}

#[test]
fn skipping_gives_the_later_batches_and_the_length_follows() {
    let loader = indices(23, 3).shuffle(1);
    let all = batches(&loader, 2);
    for (taken, skipped) in (0..4).flat_map(|taken| [0, 1, 2, 3, 7, 8, usize::MAX].map(|skipped| (taken, skipped))) {
        let mut epoch = loader.epoch(2).unwrap();
        epoch.by_ref().take(taken).for_each(drop);
        assert_eq!(epoch.len(), 8 - taken);
        let rest: Vec<_> = epoch.skip(skipped).map(Result::unwrap).collect();
        assert_eq!(rest, all[taken.saturating_add(skipped).min(8)..]);
    }
}

#[test]
fn a_resumed_epoch_loads_at_most_one_of_the_batches_that_it_skips() {
    let (loader, loaded) = counted(23, 4, Duration::ZERO);
    for batch in loader.epoch(0).unwrap().skip(4) {
        assert!(batch.unwrap()[0] >= 16);
    }
    assert_eq!(loaded.swap(0, SeqCst), 7);
    // To fold, `Skip` asks for the last skipped batch and throws it away.
    loader.epoch(0).unwrap().skip(4).for_each(drop);
    assert!((7..=11).contains(&loaded.load(SeqCst)));
}

#[test]
fn it_stays_two_batches_ahead_and_a_drop_ends_its_threads() {
    let (loader, loaded) = counted(100, 3, Duration::ZERO);
    let mut epoch = loader.epoch(0).unwrap();
    epoch.next().unwrap().unwrap();
    wait_for(&loaded, 9);
    drop((loader, epoch));
    assert_eq!((loaded.load(SeqCst), Arc::strong_count(&loaded)), (9, 1));
}

#[test]
fn a_drop_skips_the_items_that_are_still_waiting() {
    let (loader, loaded) = counted(100, 10, Duration::from_millis(30));
    loader.threads(1).epoch(0).unwrap().next().unwrap().unwrap();
    assert!(loaded.load(SeqCst) < 30);
}

#[test]
fn the_items_of_a_batch_load_at_the_same_time() {
    let begun = AtomicUsize::new(0);
    let load = move |index| {
        begun.fetch_add(1, SeqCst);
        wait_for(&begun, 4);
        Ok(index)
    };
    assert_eq!(batches(&DataLoader::new(4, 4, load).threads(4), 0), [[0, 1, 2, 3]]);
}

#[test]
fn a_bad_item_fails_its_own_batch_only() {
    let loader = DataLoader::new(5, 2, |index| if index == 2 { Err(Error::invalid("torn").into()) } else { Ok(index) });
    let all: Vec<_> = loader.epoch(0).unwrap().map(|batch| batch.map_err(|error| error.to_string())).collect();
    assert_eq!(all, [Ok(vec![0, 1]), Err("torn".into()), Ok(vec![4])]);
}

#[test]
fn own_errors_pass_through_and_others_become_the_source() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing");
    let loader = DataLoader::new(3, 1, move |index| match index {
        0 => Err(Error::NoData)?,
        1 => Err(Error::file(&missing, "it is not there"))?,
        _ => Ok(fs::read(&missing)?.len()),
    });
    let errors: Vec<_> = loader.epoch(0).unwrap().map(Result::unwrap_err).collect();
    assert!(matches!(errors[..], [Error::NoData, Error::File { .. }, Error::Item { index: 2, .. }]), "{errors:?}");
    let source = errors[2].source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::NotFound);
    assert_eq!(errors[2].to_string(), format!("item 2 failed to load: {source}"));
}

#[test]
#[should_panic(expected = "a bug in the data set")]
fn a_panic_reaches_the_consumer() {
    batches(&DataLoader::new(5, 2, |_| panic!("a bug in the data set")), 0);
}

#[test]
fn settings_that_give_no_batch_are_refused() {
    for (loader, cause) in [(indices(5, 0), "at least one item"), (indices(5, 1).threads(0), "at least one thread")] {
        assert!(loader.epoch(0).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn shards_share_out_each_batch_and_have_equal_steps() {
    for (len, drop_last) in [(0, false), (1, false), (12, false), (13, false), (17, false), (17, true)] {
        let loader = || indices(len, 6).shuffle(3).drop_last(drop_last);
        let (whole, shards) = (batches(&loader(), 2), [0, 1, 2].map(|rank| batches(&loader().shard(rank, 3), 2)));
        assert!(shards.iter().all(|shard| shard.len() == whole.len()));
        for (step, batch) in whole.iter().enumerate() {
            assert!(shards.iter().all(|shard| shard[step].len() == batch.len().div_ceil(3)));
            assert_eq!(Vec::from_iter((0..batch.len()).map(|at| shards[at % 3][step][at / 3])), *batch);
        }
    }
    for (rank, ranks, fault) in
        [(0, 4, "does not divide"), (3, 3, "no rank 3"), (0, 0, "no rank"), (0, 12, "too small")]
    {
        assert!(indices(9, 6).shard(rank, ranks).epoch(0).unwrap_err().to_string().contains(fault));
    }
}
