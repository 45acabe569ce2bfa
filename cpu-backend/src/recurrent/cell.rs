//! One step of one unit of an LSTM or a GRU, each way. A GRU leaves the last of each four gates unused.

use ebbtide_device::kernels::RecurrentCell;

#[derive(Clone, Copy, Default)]
pub struct Step {
    pub sums: [f32; 4],
    pub hidden: f32,
    pub memory: f32,
}

/// The gradients of what a step read.
#[derive(Clone, Copy, Default)]
pub struct StepGradients {
    pub projected: [f32; 4],
    pub recurrent: [f32; 4],
    pub memory: f32,
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// `projected` and `recurrent` are the input's and the hidden state's parts of each gate.
pub fn forward(cell: RecurrentCell, projected: [f32; 4], recurrent: [f32; 4], memory: f32) -> Step {
    let mut sums = std::array::from_fn(|gate| projected[gate] + recurrent[gate]);
    match cell {
        RecurrentCell::Lstm => {
            let memory = sigmoid(sums[1]) * memory + sigmoid(sums[0]) * sums[2].tanh();
            Step { sums, hidden: sigmoid(sums[3]) * memory.tanh(), memory }
        }
        RecurrentCell::Gru => {
            (sums[2], sums[3]) = (projected[2] + sigmoid(sums[0]) * recurrent[2], recurrent[2]);
            let z = sigmoid(sums[1]);
            let hidden = (1.0 - z) * sums[2].tanh() + z * memory;
            Step { sums, hidden, memory: hidden }
        }
    }
}

/// `memory` is the one that the step read, and the gradients are those of the states that it gave.
pub fn backward(cell: RecurrentCell, sums: [f32; 4], memory: f32, d_hidden: f32, d_memory: f32) -> StepGradients {
    match cell {
        RecurrentCell::Lstm => {
            let (i, f, g, o) = (sigmoid(sums[0]), sigmoid(sums[1]), sums[2].tanh(), sigmoid(sums[3]));
            let squashed = (f * memory + i * g).tanh();
            let dc = d_memory + d_hidden * o * (1.0 - squashed * squashed);
            let projected = [
                dc * g * i * (1.0 - i),
                dc * memory * f * (1.0 - f),
                dc * i * (1.0 - g * g),
                d_hidden * squashed * o * (1.0 - o),
            ];
            StepGradients { projected, recurrent: projected, memory: dc * f }
        }
        RecurrentCell::Gru => {
            let (r, z, n, dh) = (sigmoid(sums[0]), sigmoid(sums[1]), sums[2].tanh(), d_hidden + d_memory);
            let dn = dh * (1.0 - z) * (1.0 - n * n);
            let (dr, dz) = (dn * sums[3] * r * (1.0 - r), dh * (memory - n) * z * (1.0 - z));
            StepGradients { projected: [dr, dz, dn, 0.0], recurrent: [dr, dz, dn * r, 0.0], memory: dh * z }
        }
    }
}
