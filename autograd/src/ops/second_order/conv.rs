//! A convolution, its input's gradient and its weight's gradient are the three derivatives of one sum, which is linear in
//! each of `x`, `w` and `y`. So the gradients of any of them are the other two.

use ebbtide_device::{
    Shape,
    kernels::{ConvForward, ConvSettings},
};

use crate::{
    Saved, Slots, TapeEntry, Tensor,
    ops::conv::{data_grad, forward, weight_grad},
    tape::Repeatable,
};

#[derive(Clone, Copy, PartialEq)]
enum Role {
    X,
    W,
    Y,
}

#[derive(Clone, Copy)]
struct Convolution {
    settings: ConvSettings,
    /// Its two operands, and then its result.
    parts: [(Role, Shape); 3],
}

impl Convolution {
    /// On the tape. Saves each operand if the other's gradient is wanted.
    fn run(self, operands: [Tensor; 2]) -> Tensor {
        let (Self { settings, parts }, operands) = (self, operands.map(Tensor::channels_last));
        let ((made, shape), entry) = (parts[2], TapeEntry::new(&operands));
        let operand = |role| &operands[usize::from(parts[1].0 == role)];
        let result = match made {
            Role::Y => {
                let kernel = ConvForward { settings, bias: false, residual: false, relu: false };
                forward(kernel, &[Role::X, Role::W].map(operand).map(Some), shape)
            }
            Role::X => data_grad(settings, [Role::Y, Role::W].map(operand).map(Tensor::clone), None, shape, None),
            Role::W => weight_grad(settings, operand(Role::Y), operand(Role::X), shape),
        };
        let saved = [entry.save_for(0, &operands[1]), entry.save_for(1, &operands[0])];
        entry.record_differentiable(result, move |dy, slots| self.add_gradients(dy, saved, slots))
    }

    /// `saved` has for each operand the other one.
    fn add_gradients(self, dy: Tensor, saved: [Option<Saved>; 2], slots: &mut Slots<'_>) {
        let dy = dy.channels_last();
        for (input, saved) in saved.into_iter().enumerate().rev() {
            let Some(other) = saved.filter(|_| slots.wants(input)) else { continue };
            let parts = [self.parts[2], self.parts[1 - input], self.parts[input]];
            let gradient = Self { parts, ..self }.run([dy.clone(), slots.input(1 - input, other)]);
            slots.add(input, gradient);
        }
    }
}

/// For an entry of the input, the weight, a bias and a residual. The shapes are those of the first two and of the output.
pub(crate) fn conv(
    settings: ConvSettings,
    [x, weight, y]: [Shape; 3],
    saved: [&Option<Saved>; 2],
    has_halved_residual: bool,
) -> impl Repeatable + use<> {
    let parts = [(Role::X, x), (Role::W, weight), (Role::Y, y)];
    let saved = saved.map(Option::clone);
    move |dy: Tensor, slots: &mut Slots<'_>| {
        if has_halved_residual && slots.wants(3) {
            return slots.refuse();
        }
        if slots.wants(2) {
            slots.add(2, dy.clone().sum(Shape::from_iter((0..dy.shape().len()).filter(|&axis| axis != 1))));
        }
        slots.add(3, dy.clone());
        Convolution { settings, parts }.add_gradients(dy, saved, slots);
    }
}

/// For an entry of the input and the weight. The shapes are theirs and the output's.
pub(crate) fn conv_transpose(
    settings: ConvSettings,
    [x, weight, y]: [Shape; 3],
    saved: [&Option<Saved>; 2],
) -> impl Repeatable + use<> {
    let parts = [(Role::Y, x), (Role::W, weight), (Role::X, y)];
    let saved = saved.map(Option::clone);
    move |dy: Tensor, slots: &mut Slots<'_>| Convolution { settings, parts }.add_gradients(dy, saved, slots)
}
