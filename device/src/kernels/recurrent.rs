//! One direction of one LSTM or GRU layer, over a whole sequence.
//!
//! Both cells carry two states. The *hidden* one has the sequence's dtype, and meets the weight. The *memory* is `f32`:
//! an LSTM's `c`, or a GRU's `h` before it is rounded.
//!
//! For backward, each unit of each step leaves four *sums*, from before their sigmoid or tanh, since a rounded gate
//! near 1 would lose its slope. An LSTM's are those of `i`, `f`, `g` and `o`. A GRU's are those of `r`, `z` and `n`,
//! and then the hidden state's part of `n`, which `r` scales.

use super::{BuiltIn, MATMUL_WORKSPACE};
use crate::{DType, Kernel, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecurrentCell {
    Lstm,
    Gru,
}

impl RecurrentCell {
    pub const fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// Its layer's name, for errors.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Lstm => "Lstm",
            Self::Gru => "Gru",
        }
    }
}

/// The sizes `T`, `B` and `H` of a recurrence, and how it runs. Its cell has `G` gates.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence {
    pub cell: RecurrentCell,
    pub steps: usize,
    pub batch: usize,
    pub units: usize,
    pub dtype: DType,
    /// Whether it starts from the last step.
    pub reversed: bool,
    /// Whether a GPU may round `f32` factors to TF32.
    pub tf32: bool,
}

impl Recurrence {
    pub const SUMS: usize = 4;

    /// The steps in the order in which forward takes them.
    pub fn order(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.steps).map(move |turn| if self.reversed { self.steps - 1 - turn } else { turn })
    }

    /// `G·H`.
    pub fn gate_width(&self) -> usize {
        self.cell.gates() * self.units
    }

    /// `[B, H]`.
    pub fn state_shape(&self) -> [usize; 2] {
        [self.batch, self.units]
    }

    /// `[T, B, parts·H]`.
    pub fn sequence_shape(&self, parts: usize) -> [usize; 3] {
        [self.steps, self.batch, parts * self.units]
    }

    fn operations(&self) -> u64 {
        2 * (self.steps * self.batch) as u64 * (self.gate_width() * self.units) as u64
    }
}

/// `projected [T, B, G·H]`, `weight [G·H, H]`, an `f32` `bias [G·H]`, the first `hidden` and `memory [B, H]`, and
/// `i32` `lengths [B]` if present → `y [T, B, H]`, and the last `hidden` and `memory`.
///
/// With six outputs it also gives `sums [T, B, 4·H]`, and the `memories` and `hiddens [T, B, H]` that each step read.
/// Past its length, a sample keeps its states and its `y` is 0.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentForward(pub Recurrence);

/// `sums`, `memories`, `weight`, `dy`, the `f32` gradients of the last `hidden` and `memory`, and `lengths` if present →
/// the `f32` gradients of the first `hidden` and `memory`, and that of `projected`.
///
/// A GRU also gives the gradient of `hiddens · weightᵀ + bias`. An LSTM's is that of `projected`.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentBackward(pub Recurrence);

// Fails to compile if the list lacks them.
const _: fn(&RecurrentForward) -> BuiltIn<'_> = |kernel| BuiltIn::RecurrentForward(kernel);
const _: fn(&RecurrentBackward) -> BuiltIn<'_> = |kernel| BuiltIn::RecurrentBackward(kernel);

impl Kernel for RecurrentForward {
    fn name(&self) -> &'static str {
        "a recurrence"
    }

    /// One step's product, in `f32`, lies after the workspace that makes it.
    fn workspace_bytes(&self) -> usize {
        MATMUL_WORKSPACE + self.0.batch * self.0.gate_width() * DType::F32.size()
    }

    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        self.0.operations()
    }
}

impl Kernel for RecurrentBackward {
    fn name(&self) -> &'static str {
        "a recurrence's gradient"
    }

    fn workspace_bytes(&self) -> usize {
        MATMUL_WORKSPACE
    }

    fn operations(&self, _: &[Shape], _: &[Shape]) -> u64 {
        self.0.operations()
    }
}
