//! Recurrent layers.

mod options;
mod stack;

use ebbtide_autograd::Tensor;
use ebbtide_device::kernels::RecurrentCell;
pub use options::RecurrentOptions;
use stack::Stack;

use crate::{Init, Module, Visitor};

/// Long short-term memory. Each step of each layer computes:
///
/// ```text
/// i, f, g, o = x · weight_ihᵀ + bias_ih + h · weight_hhᵀ + bias_hh
/// c = sigmoid(f) * c + sigmoid(i) * tanh(g)
/// h = sigmoid(o) * tanh(c)
/// ```
///
/// Its parameters have PyTorch's names, such as `weight_ih_l0` and `bias_hh_l1_reverse`, and start uniform within
/// `1 / √hidden`. Within a call, `c` is carried in `f32`.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// let lstm = Lstm::new(8, 32, RecurrentOptions::new().layers(3).bidirectional(), init);
/// let (y, (h, c)) = lstm.forward(init.normal([100, 4, 8], 1.0));
/// assert_eq!([y.dims(), h.dims(), c.dims()], [[100, 4, 64], [6, 4, 32], [6, 4, 32]]);
/// ```
#[derive(Debug)]
#[must_use]
pub struct Lstm(Stack);

impl Lstm {
    /// From `inputs` features to `hidden` for each direction.
    #[track_caller]
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions, init: &mut Init) -> Self {
        Self(Stack::new(RecurrentCell::Lstm, inputs, hidden, options, init))
    }

    /// `[T, B, inputs]` to the last layer's `h` at each step, `[T, B, directions × hidden]`, and the final `(h, c)`,
    /// each `[layers × directions, B, hidden]`. The states start as zeros.
    ///
    /// Each layer saves its input. For each element of its output, it saves five of that dtype and one `f32`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> (Tensor, (Tensor, Tensor)) {
        self.forward_with(x, None, None)
    }

    /// [`forward`](Self::forward) from the `state` given, in any float dtype.
    ///
    /// For a batch that is padded at its end, `lengths` is an `i32` tensor `[B]` of each sample's steps, from 0 to `T`
    /// and in any order. A sample's outputs past its length are 0, its final state is that of its own last step, and
    /// the reverse direction starts there. The padding must be finite, and its gradient is zero.
    #[track_caller]
    pub fn forward_with(
        &self,
        x: Tensor,
        state: Option<(Tensor, Tensor)>,
        lengths: Option<Tensor>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let (y, [h, c]) = self.0.forward(x, state.map(|(h, c)| [h, c]), lengths);
        (y, (h, c))
    }
}

/// Gated recurrent units. Each step of each layer computes:
///
/// ```text
/// xr, xz, xn = x · weight_ihᵀ + bias_ih
/// hr, hz, hn = h · weight_hhᵀ + bias_hh
/// r, z = sigmoid(xr + hr), sigmoid(xz + hz)
/// h = (1 - z) * tanh(xn + r * hn) + z * h
/// ```
///
/// Its parameters are named and drawn as an [`Lstm`]'s. Within a call, `h` is carried in `f32`.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// let gru = Gru::new(8, 32, RecurrentOptions::new().batch_first(), init);
/// let (_, h) = gru.forward(init.normal([4, 100, 8], 1.0));
/// let (y, _) = gru.forward_with(init.normal([4, 1, 8], 1.0), Some(h), None);
/// assert_eq!(y.dims(), [4, 1, 32]);
/// ```
#[derive(Debug)]
#[must_use]
pub struct Gru(Stack);

impl Gru {
    /// From `inputs` features to `hidden` for each direction.
    #[track_caller]
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions, init: &mut Init) -> Self {
        Self(Stack::new(RecurrentCell::Gru, inputs, hidden, options, init))
    }

    /// The outputs and the final `h`. The shapes, and what it saves, are those of [`Lstm::forward`].
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> (Tensor, Tensor) {
        self.forward_with(x, None, None)
    }

    /// [`forward`](Self::forward) from a `state` and with `lengths`, as in [`Lstm::forward_with`].
    #[track_caller]
    pub fn forward_with(&self, x: Tensor, state: Option<Tensor>, lengths: Option<Tensor>) -> (Tensor, Tensor) {
        let (y, [h]) = self.0.forward(x, state.map(|h| [h]), lengths);
        (y, h)
    }
}

macro_rules! as_its_stack {
    ($($layer:ty),*) => {$(
        impl Module for $layer {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.0.visit(visitor);
            }

            fn set_training(&mut self, training: bool) {
                self.0.set_training(training);
            }
        }
    )*};
}
as_its_stack!(Lstm, Gru);
