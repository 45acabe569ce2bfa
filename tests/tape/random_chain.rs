//! Seeded programs of elementwise ops, casts and views, on shapes that packs of eight do and do not fit.

use ebbtide::{DType, Device, Generator, Result, Tensor};

use crate::support::{checkpoint_if, random};

pub struct RandomChain {
    seed: u64,
    /// Two of the whole shape, and a row.
    inputs: [Tensor; 3],
}

impl RandomChain {
    pub fn new(seed: u64, device: &Device) -> Self {
        let shape = [[3, 4, 16], [2, 6, 10], [1, 2, 32], [5, 8, 8]][seed as usize % 4];
        let dtype = [DType::F32, DType::BF16, DType::F16][seed as usize % 3];
        let input = |(shape, seed): (&[usize], u64)| random(shape, seed, device).cast(dtype).tracked();
        Self { seed, inputs: [(&shape[..], 1), (&shape[..], 2), (&shape[2..], 3)].map(input) }
    }

    /// The result, a value from on the way, and the inputs' gradients.
    pub fn run(&self, is_checkpointed: bool) -> Result<Vec<Tensor>> {
        let [a, b, row] = self.inputs.clone();
        let mut program = Program { generator: Generator::new(self.seed), values: vec![a.clone(), b.clone()], row };
        let ops = 2 + program.below(12);
        let y = checkpoint_if(is_checkpointed, || {
            for _ in 0..ops {
                let value = program.op();
                program.values.push(value);
            }
            program.values.pop().unwrap() + a
        });
        let kept = program.operand().detach();
        drop(program);
        y.check()?;
        let gradients = y.clone().backward_from(b.detach())?;
        Ok([y, kept].into_iter().chain(self.inputs.iter().filter_map(|input| gradients.of(input).cloned())).collect())
    }
}

struct Program {
    generator: Generator,
    values: Vec<Tensor>,
    row: Tensor,
}

impl Program {
    fn below(&mut self, end: usize) -> usize {
        self.generator.next_u64() as usize % end
    }

    /// Mostly the newest, and mostly its last handle.
    fn operand(&mut self) -> Tensor {
        let (count, reach) = (self.values.len(), [1, usize::MAX][self.below(2)]);
        let index = count - 1 - self.below(count.min(reach));
        if count > 2 && self.below(4) > 0 { self.values.remove(index) } else { self.values[index].clone() }
    }

    fn op(&mut self) -> Tensor {
        let x = self.operand();
        let (shape @ [batch, height, width], dtype) = (x.dims(), x.dtype());
        let other = [DType::F32, DType::BF16, DType::F16][self.below(3)];
        match self.below(20) {
            0 => x.tanh(),
            1 => x.gelu(),
            2 => x.silu() * self.operand(),
            3 => x.clamp(-1.0, 1.0).exp() / 3.0,
            4 => x * 0.3 + 0.1,
            5 => x + self.operand(),
            6 => x.clone() * x.sigmoid() - self.operand(),
            7 => x * self.row.clone() + self.row.clone().cos(),
            8 => x / (self.operand().abs() + 1.0).sqrt(),
            9 => x.cast(other).sin().cast(dtype),
            10 => x.dropout(0.3, &mut self.generator),
            11 => x.clone().gt(self.operand()).if_else(x.relu(), -0.5),
            12 => x.maximum(self.operand()),
            13 => x.transpose(1, 2).contiguous().hardswish().transpose(1, 2),
            14 => (x.reshape([batch, height * width]) * 1.5).reshape(shape),
            15 | 16 => {
                let axis = 1 + self.below(2);
                let [first, second] = x.chunk(axis, 2).try_into().unwrap();
                Tensor::cat([-second, first], axis)
            }
            17 => Tensor::cat([x.clone().slice(2, 3..).gelu_tanh(), x.slice(2, ..3)], 2),
            18 => x.clone().slice(1, 1..2).tanh() * x,
            _ => {
                let places = Tensor::arange(-3..width as i32 - 3, DType::I32, x.device());
                let steps = (x.clone() * 4.0).clamp(-9.0, 9.0).cast(DType::I32) * places.clone() / 2;
                x.masked_fill(steps.lt(places) & self.operand().ne(0.0), 0.25)
            }
        }
    }
}
