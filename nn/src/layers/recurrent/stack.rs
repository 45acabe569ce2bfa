//! What an LSTM and a GRU share: their weights, and the way through their layers and directions.

use ebbtide_autograd::{Param, RecurrentPass, Tensor};
use ebbtide_device::{DType, kernels::RecurrentCell};

use super::RecurrentOptions;
use crate::{Dropout, Init, Module, Visitor};

/// One direction of one layer.
#[derive(Debug)]
struct Direction {
    weight_ih: Param,
    weight_hh: Param,
    bias_ih: Option<Param>,
    bias_hh: Option<Param>,
}

#[derive(Debug)]
pub(super) struct Stack {
    cell: RecurrentCell,
    inputs: usize,
    units: usize,
    options: RecurrentOptions,
    layers: Vec<Vec<Direction>>,
    dropout: Option<Dropout>,
}

impl Stack {
    #[track_caller]
    pub fn new(cell: RecurrentCell, inputs: usize, units: usize, options: RecurrentOptions, init: &mut Init) -> Self {
        assert!(units > 0, "{} needs at least 1 hidden feature", cell.name());
        let (width, bound, mut layers) = (cell.gates() * units, (units as f32).sqrt().recip(), Vec::new());
        for layer in 0..options.layers {
            let (features, mut directions) = (if layer == 0 { inputs } else { options.directions * units }, Vec::new());
            for _ in 0..options.directions {
                directions.push(Direction {
                    weight_ih: Param::new(init.uniform([width, features], bound)),
                    weight_hh: Param::new(init.uniform([width, units], bound)),
                    bias_ih: if options.bias { Some(Param::new(init.uniform([width], bound))) } else { None },
                    bias_hh: if options.bias { Some(Param::new(init.uniform([width], bound))) } else { None },
                });
            }
            layers.push(directions);
        }
        let dropout = (options.dropout > 0.0).then(|| Dropout::new(options.dropout, init));
        Self { cell, inputs, units, options, layers, dropout }
    }

    /// The outputs and the last states. The `N` states are `h`, and then `c` if the cell has one.
    #[track_caller]
    pub fn forward<const N: usize>(
        &self,
        x: Tensor,
        first: Option<[Tensor; N]>,
        mut lengths: Option<Tensor>,
    ) -> (Tensor, [Tensor; N]) {
        let mut x = self.time_first(x);
        let ([steps, batch, _], dtype, name) = (x.dims(), x.dtype(), self.cell.name());
        let shape = [self.options.layers * self.options.directions, batch, self.units];
        for state in first.iter().flatten() {
            let fits = state.shape() == shape && state.dtype().is_float();
            assert!(fits, "{name} needs float states {shape:?}, as [layers × directions, B, hidden], got {state:?}");
        }
        if let Some(given) = lengths {
            let fits = given.shape() == [batch] && given.dtype() == DType::I32;
            assert!(fits, "{name} needs i32 lengths [{batch}], one for each sample, got {given:?}");
            lengths = Some(RecurrentPass::checked_lengths(self.cell, given, steps));
        }

        let (mut index, mut last) = (0, [(); N].map(|()| Vec::new()));
        for (depth, layer) in self.layers.iter().enumerate() {
            if let Some(dropout) = self.dropout.as_ref().filter(|_| depth > 0) {
                x = dropout.forward(x);
            }
            let mut outputs = Vec::new();
            for (direction, input) in layer.iter().zip(vec![x; layer.len()]) {
                let [hidden, memory] = [0, N - 1].map(|state| match &first {
                    Some(first) => first[state].clone().narrow(0, index, 1).squeeze(0),
                    None => Tensor::zeros([batch, self.units], dtype, input.device()),
                });
                let pass = RecurrentPass {
                    cell: self.cell,
                    reversed: !outputs.is_empty(),
                    projected: input
                        .linear(direction.weight_ih.tensor(), direction.bias_ih.as_ref().map(Param::tensor)),
                    weight: direction.weight_hh.tensor(),
                    bias: direction.bias_hh.as_ref().map(Param::tensor),
                    hidden,
                    memory,
                    lengths: lengths.clone(),
                };
                let [y, states @ ..] = pass.run();
                last.iter_mut().zip(states).for_each(|(last, state)| last.push(state.cast(dtype)));
                outputs.push(y);
                index += 1;
            }
            x = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(outputs, 2) };
        }
        (if self.options.batch_first { x.transpose(0, 1) } else { x }, last.map(|states| Tensor::stack(states, 0)))
    }

    /// The input as a row-major `[T, B, inputs]`, so that both directions read and save one copy.
    #[track_caller]
    fn time_first(&self, x: Tensor) -> Tensor {
        let axes = if self.options.batch_first { "B, T" } else { "T, B" };
        let fits = x.dtype().is_float() && matches!(x.shape()[..], [_, _, features] if features == self.inputs);
        assert!(fits, "{} needs floats [{axes}, {}], got {x:?}", self.cell.name(), self.inputs);
        if self.options.batch_first { x.transpose(0, 1).contiguous() } else { x.contiguous() }
    }
}

impl Module for Stack {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (depth, layer) in self.layers.iter().enumerate() {
            for (direction, suffix) in layer.iter().zip(["", "_reverse"]) {
                visitor.child(&format!("weight_ih_l{depth}{suffix}"), &direction.weight_ih);
                visitor.child(&format!("weight_hh_l{depth}{suffix}"), &direction.weight_hh);
                visitor.child(&format!("bias_ih_l{depth}{suffix}"), &direction.bias_ih);
                visitor.child(&format!("bias_hh_l{depth}{suffix}"), &direction.bias_hh);
            }
        }
        visitor.child("dropout", &self.dropout);
    }

    fn set_training(&mut self, training: bool) {
        self.dropout.set_training(training);
    }
}
