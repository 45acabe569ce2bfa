//! An LSTM or a GRU behind one signature, so that each test covers both.

use ebbtide::{nn::Visitor, prelude::*};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Lstm,
    Gru,
}

pub const KINDS: [Kind; 2] = [Kind::Lstm, Kind::Gru];
pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

impl Kind {
    pub fn build(self, [inputs, hidden]: [usize; 2], options: RecurrentOptions, device: &Device) -> Net {
        let init = &mut Init::new(device, 0);
        match self {
            Self::Lstm => Net::Lstm(Lstm::new(inputs, hidden, options, init)),
            Self::Gru => Net::Gru(Gru::new(inputs, hidden, options, init)),
        }
    }

    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }
}

pub enum Net {
    Lstm(Lstm),
    Gru(Gru),
}

impl Net {
    /// The outputs, and then each final state. `first` is empty, or has each state.
    pub fn run(&self, x: Tensor, first: &[Tensor], lengths: Option<Tensor>) -> Vec<Tensor> {
        let (h, c) = (first.first().cloned(), first.get(1).cloned());
        match self {
            Self::Lstm(lstm) => {
                let (y, (h, c)) = lstm.forward_with(x, h.zip(c), lengths);
                vec![y, h, c]
            }
            Self::Gru(gru) => <[_; 2]>::from(gru.forward_with(x, h, lengths)).into(),
        }
    }

    pub fn weights(&self) -> Vec<Tensor> {
        self.parameters().iter().map(|(_, param)| param.tensor()).collect()
    }
}

impl Module for Net {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Self::Lstm(lstm) => lstm.visit(visitor),
            Self::Gru(gru) => gru.visit(visitor),
        }
    }

    fn set_training(&mut self, training: bool) {
        match self {
            Self::Lstm(lstm) => lstm.set_training(training),
            Self::Gru(gru) => gru.set_training(training),
        }
    }
}

/// A loss that all the results reach.
pub fn loss_of(results: &[Tensor]) -> Tensor {
    results.iter().map(|result| (result.clone().cast(DType::F32) + 0.5).sin().sum_all()).reduce(|a, b| a + b).unwrap()
}

pub fn lengths(values: &[i32], device: &Device) -> Option<Tensor> {
    Some(Tensor::from_slice(values, [values.len()], device))
}
