//! A convolution, its input's gradient and its weight's gradient are the three derivatives of one sum, which is linear in
//! each of `x`, `w` and `y`. So the gradients of any of them are the other two.

use ebbtide_device::{
    Layout, Shape,
    kernels::{ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad},
};

use crate::{Call, Saved, Slots, TapeEntry, Tensor, tape::Repeatable};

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
        let ((made, shape), device, entry) = (parts[2], operands[0].device(), TapeEntry::new(&operands));
        let (call, order) = match made {
            Role::Y => (
                Call::new(device, ConvForward { settings, bias: false, residual: false, relu: false }),
                [Role::X, Role::W],
            ),
            Role::X => {
                (Call::new(device, ConvDataGrad { settings, accumulate: false, gated: false }), [Role::Y, Role::W])
            }
            Role::W => (Call::new(device, ConvWeightGrad { settings }), [Role::Y, Role::X]),
        };
        let call = call.inputs(order.map(|role| &operands[usize::from(parts[1].0 == role)]));
        let result = call.output_with_layout(Layout::channels_last(shape), operands[0].dtype()).run();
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
