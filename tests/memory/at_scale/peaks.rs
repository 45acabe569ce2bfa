//! The most that the standard step may reserve.

use ebbtide::{
    plan::{self, Recompute},
    prelude::*,
};

use crate::standard_step::{CHECKPOINTED, CROWDED, GIB, PLAIN, StandardStep};

#[track_caller]
fn assert_within(gib: f64, step: StandardStep) {
    let peak = plan::peak(|device| step.run_twice(device)).unwrap();
    println!("{peak} for {step:?}");
    assert!(peak.gib() <= gib, "{peak} is over {gib} GiB");
}

#[test]
fn bf16_plain() {
    assert_within(7.8, PLAIN);
}

#[test]
fn bf16_plain_evicts_nothing_within_7_and_a_half_gib() {
    let device = Device::dry();
    device.set_budget(Bytes(15 * GIB / 2)).unwrap();
    PLAIN.run_twice(&device).unwrap();
    assert_eq!(device.memory_stats().evicted, Bytes(0));
}

#[test]
fn bf16_checkpointed() {
    assert_within(4.2, CHECKPOINTED);
}

#[test]
fn bf16_checkpointed_and_crowded() {
    assert_within(4.2, StandardStep { mask_rois: CROWDED, ..CHECKPOINTED });
}

#[test]
fn f32_plain() {
    assert_within(15.2, StandardStep { dtype: DType::F32, ..PLAIN });
}

#[test]
fn f32_checkpointed() {
    assert_within(7.8, StandardStep { dtype: DType::F32, ..CHECKPOINTED });
}

#[test]
fn the_whole_batch_fits_5_gib_with_no_checkpoint() {
    assert!(plan::fits(Bytes(5 * GIB), Recompute::AsNeeded, |device| PLAIN.run_twice(device)).unwrap());
}

#[test]
fn micro_batches_fit_2_gib() {
    let step = |device: &Device, micro_batch| StandardStep { micro_batch, ..PLAIN }.run_twice(device);
    let images = plan::micro_batch(Bytes(2 * GIB), 36, step).unwrap();
    assert!((3..36).contains(&images), "{images}");
    assert!(plan::fits(Bytes(2 * GIB), Recompute::AsNeeded, |device| step(device, images)).unwrap());
}
