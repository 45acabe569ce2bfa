//! Seeded programs of random ops in random nested regions.

use ebbtide::{AttentionOptions, DType, Device, Generator, Order, Param, PoolOptions, Shape, Tensor, no_grad};
use ebbtide_autograd::off_the_tape;

use crate::{
    kernels::square_and_cube,
    support::{MAP, checkpoint_if, conv, conv_weight, random},
};

pub struct RandomGraph {
    pub seed: u64,
    /// A budget can evict only what the program has let go of.
    max_values: usize,
    pub params: [Param; 4],
    pub x: Tensor,
}

impl RandomGraph {
    pub fn new(seed: u64, max_values: usize, batch: usize, dtype: DType, device: &Device) -> Self {
        let vector = |seed| Param::new(random([MAP[1]], seed, device));
        let params = [conv_weight(1, device), conv_weight(2, device), vector(3), vector(4)];
        params[1].set_trainable(seed.is_multiple_of(2));
        let x = upload([batch, MAP[1], MAP[2], MAP[3]].into(), seed, device).cast(dtype).tracked();
        Self { seed, max_values, params, x }
    }

    /// The loss, and some tensors that are to outlive backward.
    pub fn forward(&self, with_checkpoints: bool) -> (Tensor, Vec<Tensor>) {
        let &Self { seed, max_values, ref params, ref x } = self;
        let values = vec![x.clone(), x.clone().detach() * 0.5];
        let mut program = Program { generator: Generator::new(seed), with_checkpoints, params, values, max_values };
        program.block(0);
        checkpoint_if(with_checkpoints, || program.block(1));
        program.block(0);
        let (mut total, mut kept) = (x.clone(), Vec::new());
        for value in std::mem::take(&mut program.values) {
            match program.below(6) {
                0 => drop(value),
                1 => kept.push(value),
                _ => total = total + value,
            }
        }
        (total.mse(upload(x.shape(), 6, x.device())), kept)
    }
}

/// Random values that cannot be made again, like those from the host. They cost a dry device nothing.
fn upload(shape: Shape, seed: u64, device: &Device) -> Tensor {
    off_the_tape(|| Tensor::uniform(shape, -1.0, 1.0, &mut Generator::new(seed), device))
}

const MAX_DEPTH: usize = 4;

struct Program<'a> {
    generator: Generator,
    with_checkpoints: bool,
    /// Two convolution weights, and two vectors.
    params: &'a [Param; 4],
    /// Whatever is here stays alive, across the borders of regions too.
    values: Vec<Tensor>,
    max_values: usize,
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
        let shape = x.shape();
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
            15 => x.mean([0, 1]).broadcast_to(shape),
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
            _ => x * upload(shape, 5, first.tensor().device()).cast(self.values[0].dtype()),
        }
    }

    fn block(&mut self, depth: usize) {
        for _ in 0..2 + self.below(5) {
            match self.below(12) {
                0..4 if depth < MAX_DEPTH => checkpoint_if(self.with_checkpoints, || self.block(depth + 1)),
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
        while self.values.len() > self.max_values {
            let oldest = self.values.remove(0);
            if self.below(4) > 0 {
                let newest = self.values.pop().unwrap();
                self.values.push((newest + oldest).tanh());
            }
        }
    }
}
