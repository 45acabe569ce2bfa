//! A full arena opens its gaps without moving much. Each GiB that it moves costs an H100 about 0.8 ms.

use ebbtide::{
    Result,
    language::{Gpt2, Gpt2Config},
    prelude::*,
};
use ebbtide_testing::dry_without_host;

use crate::standard_step::{CHECKPOINTED, CROWDED, GIB, MIB, PLAIN, StandardStep};

/// No step leaves the arena quite as it found it, so one step says little.
const STEPS: usize = 8;

fn most_moved_in_a_step(device: &Device, step: &mut impl FnMut() -> Result<()>) -> Bytes {
    let moved_in_a_step = |_| {
        let before = device.memory_stats().moved;
        step().unwrap();
        Bytes(device.memory_stats().moved.0 - before.0)
    };
    (0..STEPS).map(moved_in_a_step).max().unwrap()
}

/// No step but the first moves more than 1/`divisor` of a budget.
fn assert_moves_little(
    device: &Device,
    budgets_in_mib: &[usize],
    divisor: usize,
    mut step: impl FnMut() -> Result<()>,
) {
    for budget in budgets_in_mib.iter().map(|mib| Bytes(mib * MIB)) {
        device.set_budget(budget).unwrap();
        step().unwrap();
        let evicted = device.memory_stats().evicted;
        let moved = most_moved_in_a_step(device, &mut step);
        assert!(device.memory_stats().evicted > evicted, "nothing was evicted within {budget}");
        assert!(moved.0 < budget.0 / divisor, "{moved} in a step within {budget}");
    }
}

#[test]
fn in_gpt2() {
    let device = dry_without_host();
    let (mut model, mut optimizer) = (Gpt2::new(Gpt2Config::small(), &mut Init::new(&device, 0)), AdamW::new(1e-4));
    let tokens = Tensor::zeros([16, 1024], DType::I32, &device);
    assert_moves_little(&device, &[4096, 3456, 3072], 6, || {
        let gradients = model.loss(tokens.clone(), tokens.clone(), DType::BF16).backward()?;
        optimizer.step(&mut model, gradients)
    });
}

#[test]
fn in_mask_rcnn() {
    let device = dry_without_host();
    assert_moves_little(&device, &[7168, 6144, 5120], 6, PLAIN.prepare(&device));
}

#[test]
fn in_crowded_mask_rcnn() {
    let device = dry_without_host();
    assert_moves_little(&device, &[7168], 3, StandardStep { mask_rois: 3998, ..PLAIN }.prepare(&device));
}

#[test]
fn with_no_budget() {
    for standard in [PLAIN, CHECKPOINTED] {
        for standard in [standard, StandardStep { mask_rois: CROWDED, ..standard }] {
            let device = Device::dry();
            let mut step = standard.prepare(&device);
            // The arena still grows in the second step, which is the first with momentum in memory.
            step().and_then(|()| step()).unwrap();
            let moved = most_moved_in_a_step(&device, &mut step);
            assert!(moved.0 < 3 * GIB / 4, "{moved} in a step of {standard:?}");
        }
    }
}
