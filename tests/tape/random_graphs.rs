//! Random graphs, run with their checkpoints and without, and under budgets.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide::{
    Bytes, DType, Device, DeviceKind, Error, Generator, Param, Result, Tensor, nn::Optimizer, nn::Sgd, plan,
};
use ebbtide_testing::{Case, assert_values_close, cases, new_device_like};

use crate::{
    random_program::RandomGraph,
    support::{MAP, MIB, allocated, assert_same, evicted, peak_of, within_room},
};

pub fn cases() -> Vec<Case> {
    cases![
        in_f32,
        in_bf16,
        under_budgets_in_f32,
        under_budgets_in_bf16,
        while_blocks_move_to_the_host,
        any_budget_from_the_least_on_fits
    ]
}

const SEEDS: u64 = 200;
const SEEDS_UNDER_BUDGETS: u64 = 40;
const SEEDS_OF_LEAST_BUDGETS: u64 = 16;

/// The loss, the gradients one after another, and likewise the tensors that outlived backward.
type Outcome = [Vec<f32>; 3];

impl RandomGraph {
    fn run(&self, with_checkpoints: bool) -> Result<Outcome> {
        let &Self { seed, ref params, ref x, .. } = self;
        let (loss, kept) = self.forward(with_checkpoints);
        let kept_before = read_all(&kept)?;
        let (loss, gradients) = (loss.to_vec()?, loss.backward()?);
        assert!(read_all(&kept)? == kept_before, "seed {seed}: a kept value changed");
        let leaves = params.iter().map(Param::tensor).chain([x.clone()]);
        Ok([loss, read_all(leaves.filter_map(|leaf| gradients.of(&leaf)))?, kept_before])
    }

    fn assert_agree(&self, actual: &Outcome, expected: &Outcome, how: &str) {
        let (dtype, device) = (self.x.dtype(), self.x.device());
        let compare = || {
            assert_same(&actual[0], &expected[0], dtype, device);
            assert_same(&actual[1], &expected[1], dtype, device);
            assert_values_close(&actual[2], &expected[2], 0.0);
        };
        assert!(catch_unwind(AssertUnwindSafe(compare)).is_ok(), "seed {} in {dtype} differs {how}", self.seed);
    }
}

fn read_all<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<f32>> {
    Ok(tensors.into_iter().map(Tensor::to_vec).collect::<Result<Vec<_>>>()?.concat())
}

fn compare(dtype: DType, device: &Device) {
    for seed in 0..SEEDS {
        let graph = RandomGraph::new(seed, usize::MAX, MAP[0], dtype, device);
        let before = allocated(device);
        let [plain, checkpointed] = [false, true].map(|with_checkpoints| graph.run(with_checkpoints).unwrap());
        graph.assert_agree(&checkpointed, &plain, "with checkpoints");
        assert_eq!(allocated(device), before, "seed {seed} leaks");
    }
}

/// Each graph goes down from its own peak, by ever larger strides, until it has failed three times.
fn sweep(dtype: DType, device: &Device) {
    let mut passed_by_evicting = [0; 2];
    for seed in 0..SEEDS_UNDER_BUDGETS {
        let graph = RandomGraph::new(seed, 3 + seed as usize % 4, MAP[0], dtype, device);
        let (plain, map_bytes) = (graph.run(false).unwrap(), graph.x.count() * dtype.size());
        for with_checkpoints in [false, true] {
            let (peak, mut failures) = (peak_of(device, || graph.run(with_checkpoints).unwrap()), 0);
            for room in (0..).map_while(|index| peak.checked_sub(index * (index + 3) / 4 * map_bytes)) {
                let evicted_before = evicted(device);
                if let Some(outcome) = within_room(room, device, || graph.run(with_checkpoints)) {
                    graph.assert_agree(&outcome, &plain, &format!("in {room} of {peak} bytes"));
                    passed_by_evicting[usize::from(with_checkpoints)] += u64::from(evicted(device) > evicted_before);
                } else {
                    assert!(room < peak, "seed {seed} fails at its own peak");
                    failures += 1;
                }
                // An abandoned branch may have failed by itself.
                assert!(matches!(device.sync(), Ok(()) | Err(Error::OutOfMemory(_))));
                if failures == 3 {
                    break;
                }
            }
            graph.assert_agree(&graph.run(with_checkpoints).unwrap(), &plain, "after failures");
        }
    }
    assert!(passed_by_evicting.iter().all(|&runs| runs > 2 * SEEDS_UNDER_BUDGETS), "{passed_by_evicting:?}");
}

fn in_f32(device: &Device) {
    compare(DType::F32, device);
}

fn in_bf16(device: &Device) {
    compare(DType::BF16, device);
}

fn under_budgets_in_f32(device: &Device) {
    sweep(DType::F32, device);
}

fn under_budgets_in_bf16(device: &Device) {
    sweep(DType::BF16, device);
}

/// Each graph runs three times, so that the later runs follow a forecast, and the first that of another graph.
fn while_blocks_move_to_the_host(device: &Device) {
    // Maps of 128 KiB, and on a GPU room for a convolution's workspace.
    const BATCH: usize = 256;
    let (confined, room) = (new_device_like(device), if device.kind() == DeviceKind::Cpu { 2 * MIB } else { 96 * MIB });
    let batch = if device.kind() == DeviceKind::Cpu { BATCH } else { 16 * BATCH };
    confined.set_host_limit(Bytes(1024 * MIB)).and(confined.set_budget(Bytes(room))).unwrap();
    for seed in 0..SEEDS_OF_LEAST_BUDGETS {
        let [plain, graph] = [device, &confined].map(|on| RandomGraph::new(seed, usize::MAX, batch, DType::F32, on));
        let plain = plain.run(false).unwrap();
        for with_checkpoints in [false, false, true] {
            graph.assert_agree(&graph.run(with_checkpoints).unwrap(), &plain, "while offloading");
        }
    }
    let stats = confined.memory_stats();
    assert!(stats.fetched_from_host.0 > 10 * room && stats.evicted.0 > 0 && stats.blocks == 0, "{stats}");
}

/// On the dry device, where the maps can be large enough for a budget's chunks to tell them apart.
fn any_budget_from_the_least_on_fits(_: &Device) {
    const BATCH: usize = 1 << 16;
    const CHUNK: usize = 32 << 20;
    let mut below_the_peak = 0;
    for seed in 0..SEEDS_OF_LEAST_BUDGETS {
        let train = |steps: usize, device: &Device| {
            let mut graph = RandomGraph::new(seed, 3 + seed as usize % 4, BATCH, DType::F32, device);
            let mut optimizer = Sgd::new(0.1).momentum(0.9);
            (0..steps).try_for_each(|_| {
                let (loss, _kept) = graph.forward(seed.is_multiple_of(3));
                // A step must reach some weight.
                let loss = loss + graph.params[3].tensor().sum_all();
                optimizer.step(&mut graph.params, loss.backward()?).map(drop)
            })
        };
        let least = plan::least_budget(|device| train(2, device)).unwrap().0;
        let peak = plan::peak(|device| train(2, device)).unwrap().0;
        let drawn = least + Generator::new(seed).next_u64() as usize % (peak - least + 1);
        let long = [least, drawn].map(|budget| (budget, 100));
        for (budget, steps) in (least..peak).step_by(CHUNK).map(|budget| (budget, 3)).chain(long) {
            let fits = plan::fits(Bytes(budget), plan::Recompute::AsNeeded, |device| train(steps, device)).unwrap();
            assert!(fits, "seed {seed}: {steps} steps fail in {budget} bytes, and the least is {least}");
        }
        below_the_peak += u64::from(least < peak);
    }
    assert!(2 * below_the_peak > SEEDS_OF_LEAST_BUDGETS, "only {below_the_peak} graphs had to evict");
}
