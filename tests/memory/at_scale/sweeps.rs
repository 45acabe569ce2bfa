//! No budget fails where a smaller one passed.

use ebbtide::{Error, Phase, prelude::*};
use ebbtide_testing::dry_without_host;

use crate::standard_step::{CHECKPOINTED, CROWDED, GIB, MIB, PLAIN, StandardStep};

/// The allocator maps this much at a time, so budgets in between act like the one below.
const CHUNK: usize = 32 * MIB;

/// Tries each chunk up to `fine_until`, where passing begins, and fewer from there to the peak.
fn sweep(standard: StandardStep, from: usize, fine_until: usize) {
    let device = dry_without_host();
    let mut step = standard.prepare(&device);
    let ((), plain) = device.timeline(&mut step).unwrap();
    let (at_rest, mut least) = (device.memory_stats(), None);
    let coarse = (fine_until..at_rest.peak_reserved.0 + 13 * CHUNK).step_by(13 * CHUNK);
    for budget in (from..fine_until).step_by(CHUNK).chain(coarse).map(Bytes) {
        device.set_budget(budget).unwrap();
        device.reset_peak();
        match device.timeline(&mut step) {
            Ok(((), timeline)) => {
                least.get_or_insert(budget);
                let replays = timeline.points.iter().filter(|point| point.phase == Phase::Recompute).count();
                assert!(replays <= plain.points.len(), "{replays} replays within {budget}");
            }
            Err(Error::OutOfMemory(error)) => assert_eq!(least, None, "a smaller budget passed: {error}"),
            Err(other) => panic!("within {budget}: {other}"),
        }
        let after = device.memory_stats();
        assert!(after.peak_reserved <= budget, "{after}");
        assert_eq!((after.allocated, after.blocks), (at_rest.allocated, at_rest.blocks), "a leak within {budget}");
    }
    let least = least.expect("it passes at its peak");
    println!("{least} at least for {standard:?}");
    assert!((from + 1..fine_until).contains(&least.0), "passing begins at {least}");
}

#[test]
fn plain() {
    sweep(PLAIN, 2 * GIB, 5 * GIB);
}

#[test]
fn checkpointed() {
    sweep(CHECKPOINTED, 2 * GIB, 5 * GIB);
}

#[test]
fn in_f32() {
    sweep(StandardStep { dtype: DType::F32, ..PLAIN }, 4 * GIB, 8 * GIB);
}

#[test]
fn crowded() {
    for mask_rois in [CROWDED / 4, CROWDED / 2, CROWDED * 3 / 4, CROWDED] {
        sweep(StandardStep { mask_rois, ..PLAIN }, 2 * GIB, 5 * GIB);
    }
}

#[test]
fn crowded_and_checkpointed() {
    sweep(StandardStep { mask_rois: CROWDED, ..CHECKPOINTED }, 2 * GIB, 6 * GIB);
}

#[test]
fn crowded_in_f32() {
    sweep(StandardStep { mask_rois: CROWDED, dtype: DType::F32, ..PLAIN }, 4 * GIB, 9 * GIB);
}
