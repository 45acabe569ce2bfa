//! One direction of one LSTM or GRU layer. The layers check the shapes, and stack these.

use ebbtide_device::{
    DType,
    kernels::{MatMul, Recurrence, RecurrentBackward, RecurrentCell, RecurrentForward},
};

use super::{as_caller, matmul::multiply};
use crate::{Call, Saved, TapeEntry, Tensor};

/// The operands of a recurrence. `RecurrentForward` gives their shapes. The floats may have any dtype, and the
/// recurrence runs in that of `projected`.
pub struct RecurrentPass {
    /// What each step computes.
    pub cell: RecurrentCell,
    /// Whether it starts from the last step.
    pub reversed: bool,
    /// The input's part of every gate at every step.
    pub projected: Tensor,
    /// It gives the hidden state's part of every gate.
    pub weight: Tensor,
    /// Of that part.
    pub bias: Option<Tensor>,
    /// The state before the first step.
    pub hidden: Tensor,
    /// An LSTM's `c`, or a GRU's `hidden` again.
    pub memory: Tensor,
    /// Each sample's steps, from `checked_lengths`.
    pub lengths: Option<Tensor>,
}

impl RecurrentPass {
    /// These lengths, with a check that each is from 0 to `steps`.
    #[track_caller]
    pub fn checked_lengths(cell: RecurrentCell, lengths: Tensor, steps: usize) -> Tensor {
        let fault = move |length: i32| {
            let fits = usize::try_from(length).is_ok_and(|length| length <= steps);
            (!fits).then(|| format!("the length {length} is not from 0 to the {steps} steps of the input"))
        };
        lengths.contiguous().checked(cell.name(), Tensor::min_all, fault).checked(cell.name(), Tensor::max_all, fault)
    }

    /// Gives each step's hidden state, the last one, and the last memory in `f32`. Saves the weight uncast, and for each
    /// unit of each step four sums, the memory, and the hidden state if the weight's gradient is wanted.
    #[track_caller]
    pub fn run(self) -> [Tensor; 3] {
        let Self { cell, reversed, projected, weight, bias, hidden, memory, lengths } = self;
        let (device, dtype) = (projected.device().clone(), projected.dtype());
        let ([steps, batch, width], [_, units]) = (projected.dims(), weight.dims());
        let sizes = Recurrence { cell, steps, batch, units, dtype, reversed, tf32: device.tf32() };
        let entry = TapeEntry::new([Some(&projected), Some(&weight), bias.as_ref(), Some(&hidden), Some(&memory)]);
        let saved_weight = entry.wants_any().then(|| weight.save());
        // A master weight's gradient is summed in f32 and never rounded.
        let weight_dtype = if weight.dtype() == dtype { dtype } else { DType::F32 };

        let call = as_caller(|| {
            let bias = bias.unwrap_or_else(|| Tensor::zeros([width], DType::F32, &device));
            let operands =
                [(projected, dtype), (weight, dtype), (bias, DType::F32), (hidden, dtype), (memory, DType::F32)];
            let add = |call: Call, (operand, dtype)| call.take_input(dense(operand, dtype));
            operands.into_iter().fold(Call::new(&device, RecurrentForward(sizes)), add).inputs(&lengths)
        });
        let (sequence, state) = (sizes.sequence_shape(1), sizes.state_shape());
        let call = call.output(sequence, dtype).output(state, dtype).output(state, DType::F32);
        let Some(weight) = saved_weight else { return call.run_array() };
        let call = call.output(sizes.sequence_shape(Recurrence::SUMS), dtype);
        let [y, hidden, memory, sums, memories, hiddens] =
            call.output(sequence, DType::F32).output(sequence, dtype).run_array();
        let (kept, hiddens) = ([sums.save(), memories.save()], entry.save_for(1, &hiddens));
        let lengths = lengths.as_ref().map(Tensor::save);

        let outputs = entry.record_many(vec![y, hidden, memory], move |gradients, slots| {
            let mut call = Call::new(&device, RecurrentBackward(sizes)).inputs(&kept.map(Saved::take));
            call = call.take_input(dense(weight.take(), dtype));
            let kinds = [(&sequence[..], dtype), (&state[..], DType::F32), (&state[..], DType::F32)];
            for (gradient, (shape, dtype)) in gradients.into_iter().zip(kinds) {
                call = call.take_input(dense(gradient.unwrap_or_else(|| Tensor::zeros(shape, dtype, &device)), dtype));
            }
            call = call.inputs(&lengths.map(Saved::take)).output(state, DType::F32).output(state, DType::F32);
            call = call.output([steps, batch, width], dtype);
            let [d_hidden, d_memory, d_projected, d_recurrent] = match cell {
                RecurrentCell::Lstm => {
                    let [d_hidden, d_memory, d_gates] = call.run_array();
                    [d_hidden, d_memory, d_gates.clone(), d_gates]
                }
                RecurrentCell::Gru => call.output([steps, batch, width], dtype).run_array(),
            };
            if let Some(hiddens) = hiddens {
                let d_gates = d_recurrent.clone().reshape([1, steps * batch, width]).transpose(1, 2);
                let call =
                    multiply(MatMul::plain(sizes.tf32), d_gates, hiddens.take().reshape([1, steps * batch, units]));
                slots.add(1, call.output([1, width, units], weight_dtype).run().reshape([width, units]));
            }
            for (input, gradient) in [(2, d_recurrent), (0, d_projected), (3, d_hidden), (4, d_memory)] {
                slots.add(input, gradient);
            }
        });
        outputs.try_into().expect("one tensor for each output")
    }
}

/// Row-major in `dtype`, and off the tape.
#[track_caller]
fn dense(x: Tensor, dtype: DType) -> Tensor {
    x.detach().cast(dtype).contiguous()
}
