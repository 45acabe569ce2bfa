//! The norms differ only in the axes of their statistics. Those depend on the input, so they are taken anew, in `f32`.

use ebbtide_device::{DType, Shape, kernels::RowNorm};

use super::activation::through_relu;
use crate::{Saved, Slots, Tensor, ops::sides::channel_shape, tape::Repeatable};

struct Normalised {
    values: Tensor,
    /// One over the standard deviation.
    factor: Tensor,
    axes: Shape,
    is_centred: bool,
}

impl Normalised {
    fn new(x: Tensor, axes: Shape, is_centred: bool, eps: f32) -> Self {
        let x = if is_centred { centred(x, axes) } else { x.cast(DType::F32) };
        let factor = 1.0 / ((x.clone() * x.clone()).mean_keep_axes(axes) + eps).sqrt();
        Self { values: x * factor.clone(), factor, axes, is_centred }
    }

    /// For an entry that starts with the input, the weight and the bias. The weight broadcasts to the values.
    fn add_gradients(self, dy: Tensor, weight: Tensor, slots: &mut Slots<'_>) {
        let Self { values, factor, axes, is_centred } = self;
        let dy = dy.cast(DType::F32).reshape(values.shape());
        if slots.wants(2) {
            slots.add_reshaped(2, dy.clone().unbroadcast(weight.shape()));
        }
        if slots.wants(1) {
            slots.add_reshaped(1, (dy.clone() * values.clone()).unbroadcast(weight.shape()));
        }
        if slots.wants(0) {
            let weighted = dy * weight;
            let along = (weighted.clone() * values.clone()).mean_keep_axes(axes);
            let weighted = if is_centred { centred(weighted, axes) } else { weighted };
            slots.add_reshaped(0, (weighted - values * along) * factor);
        }
    }
}

fn centred(x: Tensor, axes: Shape) -> Tensor {
    let x = x.cast(DType::F32);
    x.clone() - x.mean_keep_axes(axes)
}

/// It has saved the input as `[rows, C]`, its statistics and the weight.
pub(crate) fn row_norm([x, _, weight]: [Saved; 3], kernel: RowNorm) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let normalised = Normalised::new(slots.input(0, x), [1].into(), kernel.centred, kernel.eps);
        normalised.add_gradients(dy, slots.input(1, weight), slots);
    }
}

/// It has saved the input, its statistics and the weight.
pub(crate) fn group_norm([x, _, weight]: [Saved; 3], groups: usize, eps: f32) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let (x, shape) = (slots.input(0, x), dy.shape());
        let grouped = [shape[0], groups, shape[1] / groups, shape[2..].iter().product()];
        let normalised = Normalised::new(x.reshape(grouped), [2, 3].into(), true, eps);
        normalised.add_gradients(dy, slots.input(1, weight).reshape([groups, grouped[2], 1]), slots);
    }
}

/// Its vectors start with the weight and the bias. A ReLU follows if `relu`, or if the output is saved as `activated`.
pub(crate) fn batch_norm(
    x: Saved,
    [weight, bias, ..]: [Saved; 4],
    activated: Option<Saved>,
    relu: bool,
    eps: f32,
) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let (mut dy, shape) = (activated.into_iter().fold(dy.clone(), through_relu), dy.shape());
        let axes = Shape::from_iter((0..shape.len()).filter(|&axis| axis != 1));
        let per_channel = channel_shape(shape[1], shape.len());
        let normalised = Normalised::new(slots.input(0, x), axes, true, eps);
        let weight = slots.input(1, weight).reshape(per_channel);
        if relu {
            let y = normalised.values.clone().detach() * weight.clone().detach() + bias.take().reshape(per_channel);
            dy = y.gt(0).if_else(dy, 0);
        }
        slots.add(3, dy.clone());
        normalised.add_gradients(dy, weight, slots);
    }
}

/// `kept` is the input's shape with 1 for each reduced axis.
pub(crate) fn variance(x: Saved, kept: Shape, divisor: usize) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let x = slots.input(0, x);
        let axes = Shape::from_iter((0..kept.len()).filter(|&axis| kept[axis] == 1));
        slots.add(0, centred(x, axes).scaled_mul(dy.reshape(kept), 2.0 / divisor as f32, DType::F32));
    }
}
