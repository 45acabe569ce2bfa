//! Seeded programs of random ops in random nested regions, run with their checkpoints and without, and under budgets.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide::{AttentionOptions, DType, Device, Error, Generator, Order, Param, PoolOptions, Result, Tensor, no_grad};
use ebbtide_testing::{Case, assert_values_close, cases};

use crate::{
    kernels::square_and_cube,
    support::{MAP, allocated, assert_same, checkpoint_if, conv, conv_weight, evicted, peak_of, random, within_room},
};

pub fn cases() -> Vec<Case> {
    cases![in_f32, in_bf16, under_budgets_in_f32, under_budgets_in_bf16]
}

const SEEDS: u64 = 200;
const SEEDS_UNDER_BUDGETS: u64 = 40;
const DEEPEST: usize = 4;

struct Program<'a> {
    generator: Generator,
    with_checkpoints: bool,
    /// Two convolution weights, and two vectors.
    params: &'a [Param; 4],
    /// Whatever is here stays alive, across the borders of regions too.
    values: Vec<Tensor>,
    most_values: usize,
}

impl Program<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.generator.next_u64() as usize % end
    }

    /// Half of the time it is the last handle, which an op may overwrite.
    fn operand(&mut self) -> Tensor {
        let (count, reach) = (self.values.len(), [2, usize::MAX][self.below(2)]);
        let index = count - 1 - self.below(count.min(reach));
        if count > 2 && self.below(2) == 0 { self.values.remove(index) } else { self.values[index].clone() }
    }

    fn op(&mut self) -> Tensor {
        let ([first, second, scale, shift], x) = (self.params, self.operand());
        match self.below(27) {
            0 => x.relu(),
            1 => x.tanh(),
            2 => x.clamp(-0.5, 0.5).exp(),
            3 => x * 0.5 + 0.25,
            4 => x + self.operand(),
            5 => x.sigmoid() * self.operand(),
            6 => x / (self.operand().sigmoid() + 1.0),
            7 => conv(x, first),
            8 => conv(x, second).relu(),
            9 => x.max_pool2d(PoolOptions::new(2)).upsample_nearest(4),
            10 => x.dropout(0.25, &mut self.generator),
            11 => x.softmax(1),
            12 => x.transpose(2, 3),
            13 => Tensor::cat([x.narrow(1, 3, 5), self.operand().narrow(1, 0, 3)], 1),
            14 => x.normalize_batch([scale.tensor(), shift.tensor()], 0.1, None, false)[0].clone(),
            15 => x.mean([0, 1]).broadcast_to(MAP),
            16 => x.tanh().matmul(self.operand()) * 0.5,
            17 => {
                let mut outputs = square_and_cube(x.tanh());
                let first = outputs.remove(self.below(2));
                self.values.extend(outputs);
                first
            }
            18 => {
                let residual = (self.below(2) == 0).then(|| self.operand());
                x.normalize_batch([scale.tensor(), shift.tensor()], 0.1, residual, true)[0].clone()
            }
            19 => x.transpose(1, 3).layer_norm(scale.tensor(), Some(shift.tensor()), 0.1).transpose(1, 3),
            20 => x.group_norm(2, scale.tensor(), Some(shift.tensor()), 0.1).gelu(),
            21 => x.attention(self.operand(), self.operand(), AttentionOptions::new().causal()),
            22 => x.clone().gt(0.0).if_else(x, self.operand().silu()),
            23 => x.sort(1, Order::Descending).0,
            24 => x.adaptive_avg_pool2d(3).upsample_bilinear(4, false),
            25 => Tensor::cat(x.chunk(1, 2).into_iter().rev(), 1),
            _ => x * random(MAP, 5, first.tensor().device()).cast(self.values[0].dtype()),
        }
    }

    fn block(&mut self, depth: usize) {
        for _ in 0..2 + self.below(5) {
            match self.below(12) {
                0..4 if depth < DEEPEST => checkpoint_if(self.with_checkpoints, || self.block(depth + 1)),
                4 => {
                    let untracked = no_grad(|| self.op());
                    self.values.push(untracked);
                }
                _ => {
                    let value = self.op();
                    self.values.push(value);
                }
            }
            self.thin_out();
        }
    }

    /// Abandons the oldest values, or folds them into the newest.
    fn thin_out(&mut self) {
        while self.values.len() > self.most_values {
            let oldest = self.values.remove(0);
            if self.below(4) > 0 {
                let newest = self.values.pop().unwrap();
                self.values.push((newest + oldest).tanh());
            }
        }
    }
}

struct Graph {
    seed: u64,
    /// A budget can evict only what the program has let go of.
    most_values: usize,
    params: [Param; 4],
    x: Tensor,
}

/// The loss, the gradients one after another, and likewise the tensors that outlived backward.
type Outcome = [Vec<f32>; 3];

impl Graph {
    fn new(seed: u64, most_values: usize, dtype: DType, device: &Device) -> Self {
        let vector = |seed| Param::new(random([MAP[1]], seed, device));
        let params = [conv_weight(1, device), conv_weight(2, device), vector(3), vector(4)];
        params[1].set_trainable(seed.is_multiple_of(2));
        Self { seed, most_values, params, x: random(MAP, seed, device).cast(dtype).tracked() }
    }

    fn run(&self, with_checkpoints: bool) -> Result<Outcome> {
        let &Self { seed, most_values, ref params, ref x } = self;
        let values = vec![x.clone(), x.clone().detach() * 0.5];
        let mut program = Program { generator: Generator::new(seed), with_checkpoints, params, values, most_values };
        program.block(0);
        checkpoint_if(with_checkpoints, || program.block(1));
        program.block(0);
        // Some values reach the loss, some are dropped before backward, and some outlive it.
        let (mut total, mut kept) = (x.clone(), Vec::new());
        for value in std::mem::take(&mut program.values) {
            match program.below(6) {
                0 => drop(value),
                1 => kept.push(value),
                _ => total = total + value,
            }
        }
        let loss = total.mse(random(MAP, 6, x.device()));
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
        let graph = Graph::new(seed, usize::MAX, dtype, device);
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
        let graph = Graph::new(seed, 3 + seed as usize % 4, dtype, device);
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
