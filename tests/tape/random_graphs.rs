//! Seeded programs of random ops in random nested regions, run with their checkpoints and without.

use ebbtide::{DType, Device, Generator, Param, PoolOptions, Tensor, no_grad};
use ebbtide_testing::{Case, cases};

use crate::support::{MAP, allocated, assert_same, checkpoint_if, conv, conv_weight, random, read};

pub fn cases() -> Vec<Case> {
    cases![in_f32, in_bf16]
}

const SEEDS: u64 = 200;
const DEEPEST: usize = 4;

struct Program<'a> {
    generator: Generator,
    with_checkpoints: bool,
    /// Two convolution weights, and two vectors.
    params: &'a [Param; 4],
    /// Whatever is here stays alive, across the borders of regions too.
    values: Vec<Tensor>,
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
        match self.below(18) {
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
            14 => x.normalize_batch(scale.tensor(), shift.tensor(), 0.1).into_iter().next().unwrap(),
            15 => x.mean([0, 1]).broadcast_to(MAP),
            16 => x.tanh().matmul(self.operand()) * 0.5,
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
        }
    }
}

/// The loss, and then each gradient.
fn run(seed: u64, with_checkpoints: bool, dtype: DType, device: &Device) -> Vec<f32> {
    let vector = |seed| Param::new(random([MAP[1]], seed, device));
    let params = [conv_weight(1, device), conv_weight(2, device), vector(3), vector(4)];
    params[1].set_trainable(seed.is_multiple_of(2));
    let x = random(MAP, seed, device).cast(dtype).tracked();
    let values = vec![x.clone(), x.clone().detach() * 0.5];
    let before = allocated(device);

    let mut program = Program { generator: Generator::new(seed), with_checkpoints, params: &params, values };
    program.block(0);
    checkpoint_if(with_checkpoints, || program.block(1));
    program.block(0);
    // Some values reach the loss, some are dropped before backward, and some outlive it.
    let (mut total, mut kept) = (x.clone(), Vec::new());
    for value in std::mem::take(&mut program.values) {
        match program.below(6) {
            0 => drop(value),
            1 => kept.push((read(&value), value)),
            _ => total = total + value,
        }
    }
    let loss = total.mse(random(MAP, 6, device));
    let (mut results, gradients) = (read(&loss), loss.backward().unwrap());
    let leaves = params.iter().map(Param::tensor).chain([x.clone()]);
    results.extend(leaves.flat_map(|leaf| gradients.of(&leaf).map_or(Vec::new(), read)));

    assert!(kept.iter().all(|(values, tensor)| read(tensor) == *values), "seed {seed}: a kept value changed");
    drop((gradients, kept));
    assert_eq!(allocated(device), before - x.count() * dtype.size(), "seed {seed} leaks");
    results
}

fn compare(dtype: DType, device: &Device) {
    for seed in 0..SEEDS {
        let [plain, checkpointed] = [false, true].map(|with_checkpoints| run(seed, with_checkpoints, dtype, device));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            assert_same(&checkpointed[..1], &plain[..1], dtype, device);
            assert_same(&checkpointed[1..], &plain[1..], dtype, device);
        }));
        assert!(outcome.is_ok(), "seed {seed} in {dtype} differs with checkpoints");
    }
}

fn in_f32(device: &Device) {
    compare(DType::F32, device);
}

fn in_bf16(device: &Device) {
    compare(DType::BF16, device);
}
