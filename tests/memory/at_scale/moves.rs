//! A full arena opens its gaps without moving much. Each GiB that it moves costs an H100 about 0.8 ms.

use ebbtide::{
    Result,
    language::{Gpt2, Gpt2Config},
    prelude::*,
};
use ebbtide_testing::dry_without_host;

use crate::standard_step::{MIB, PLAIN};

const STEPS: usize = 3;

fn assert_moves_little(device: &Device, budgets_in_mib: [usize; 3], mut step: impl FnMut() -> Result<()>) {
    for budget in budgets_in_mib.map(|mib| Bytes(mib * MIB)) {
        device.set_budget(budget).unwrap();
        step().unwrap();
        let before = device.memory_stats();
        (0..STEPS).try_for_each(|_| step()).unwrap();
        let after = device.memory_stats();
        let moved = Bytes((after.moved.0 - before.moved.0) / STEPS);
        assert!(after.evicted > before.evicted && moved.0 < budget.0 / 2, "{moved} a step within {budget}");
    }
}

#[test]
fn in_gpt2() {
    let device = dry_without_host();
    let (mut model, mut optimizer) = (Gpt2::new(Gpt2Config::small(), &mut Init::new(&device, 0)), AdamW::new(1e-4));
    let tokens = Tensor::zeros([16, 1024], DType::I32, &device);
    assert_moves_little(&device, [4096, 3456, 3072], || {
        let gradients = model.loss(tokens.clone(), tokens.clone(), DType::BF16).backward()?;
        optimizer.step(&mut model, gradients)
    });
}

#[test]
fn in_mask_rcnn() {
    let device = dry_without_host();
    assert_moves_little(&device, [7168, 6144, 5120], PLAIN.prepare(&device));
}
