//! Random programs with optimiser steps in the middle of forward, under budgets and with allocations that fail.

use ebbtide::{Error, Result, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::{
    kernels::square_and_cube,
    support::{UNIT, allocated, backward_from_ones, checkpoint_if, input, leave_room, random},
};

pub fn cases() -> Vec<Case> {
    cases![random_programs_survive_failures]
}

struct Program<'a> {
    draws: Generator,
    pool: Vec<Tensor>,
    weights: &'a [Param; 2],
    has_checkpoints: bool,
}

impl Program<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.draws.next_u64() as usize % bound
    }

    fn operand(&mut self) -> Tensor {
        let index = self.below(self.pool.len());
        if self.pool.len() > 2 && self.below(4) > 0 { self.pool.remove(index) } else { self.pool[index].clone() }
    }

    fn run(&mut self, ops: usize, depth: usize) {
        for _ in 0..ops {
            let (a, which) = (self.operand(), self.below(2));
            let device = &a.device().clone();
            let result = match self.below(14) {
                0 | 1 => a.tanh(),
                2 => a * 0.7,
                3 => (a + self.operand()) * 0.5,
                4 => (a * self.operand()).sin(),
                5 => (a * self.weights[which].tensor()).tanh(),
                6 => (a + self.weights[which].tensor()).sin(),
                7 => (a + random([[1, UNIT / 4][which]], 5, device)) * 0.5,
                8 => no_grad(|| a.sigmoid()) * self.operand(),
                9 => {
                    let mut both = square_and_cube(a.sin());
                    self.pool.push(both.remove(which));
                    both.remove(0)
                }
                10 => {
                    let places = Tensor::arange(0..(UNIT / 4) as i32, DType::I32, device);
                    a.scatter_add(0, places, self.operand()) * 0.5
                }
                11 => {
                    let mut weight = self.weights[which].clone();
                    let stepped = (weight.tensor() * 0.5).sin();
                    let gradients = backward_from_ones(stepped);
                    // A failed step is told by the weight that it leaves.
                    match gradients.and_then(|gradients| Sgd::new(0.1).step(&mut weight, gradients)) {
                        Ok(_) => a,
                        Err(_) => a + Tensor::full([UNIT / 4], f64::NAN, DType::F32, device),
                    }
                }
                _ if depth < 3 => {
                    self.pool.push(a);
                    checkpoint_if(self.has_checkpoints, || self.run(4, depth + 1));
                    continue;
                }
                _ => a,
            };
            self.pool.push(result);
        }
    }
}

/// The bits of all gradients, or `None` if memory ran out. `before` runs once the inputs exist.
fn run_program(seed: u64, has_checkpoints: bool, device: &Device, before: impl FnOnce()) -> Option<Vec<u32>> {
    let (x, weights) = (input(device).tracked(), [2, 3].map(|seed| Param::new(random([UNIT / 4], seed, device))));
    before();
    let pool = vec![x.clone(), x.clone().sin()];
    let mut program = Program { draws: Generator::new(seed), pool, weights: &weights, has_checkpoints };
    program.run(30, 0);
    let y = program.pool.into_iter().fold(x.clone(), |total, term| (total + term).sin());
    let is_poisoned = y.to_vec::<f32>().is_ok_and(|values| values[0].is_nan());
    let outcome = backward_from_ones(y).and_then(|gradients| {
        let all = weights.iter().filter_map(|weight| gradients.get(weight)).chain(gradients.of(&x));
        all.map(|gradient| gradient.to_vec::<f32>()).collect::<Result<Vec<_>>>()
    });
    drop(device.sync());
    match outcome {
        Ok(values) => (!is_poisoned).then(|| values.concat().into_iter().map(f32::to_bits).collect()),
        Err(Error::OutOfMemory(_)) => None,
        Err(other) => panic!("seed {seed}: {other}"),
    }
}

/// On the CPU, whose kernels take no workspace and give the same bits each time.
fn random_programs_survive_failures(_: &Device) {
    let device = &ebbtide_cpu::device().unwrap();
    let mut counts = [0; 2];
    for seed in 0..30 {
        let (expected, mut draws) = (run_program(seed, false, device, || ()).unwrap(), Generator::new(seed + 1000));
        for trial in 0..12 {
            let mut below = |bound: usize| draws.next_u64() as usize % bound;
            let ballast = leave_room((10 + below(30)) * UNIT, device);
            let start = below(400);
            let failing = start..start + below(4);
            let actual = run_program(seed, trial % 2 == 0, device, || device.fail_allocations(failing));
            device.fail_allocations(0..0);
            device.clear_budget();
            drop(ballast);
            counts[usize::from(actual.is_some())] += 1;
            assert!(actual.is_none_or(|actual| actual == expected), "seed {seed}, trial {trial}: other gradients");
            assert_eq!(allocated(device), 0, "seed {seed}, trial {trial} leaked");
        }
    }
    assert!(counts.iter().all(|&count| count > 30), "{counts:?} failed and passed");
}
