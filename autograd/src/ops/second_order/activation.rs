//! Functions of one operand, whose backward op is `dy * slope(value)`. The value is the input or the output.

use ebbtide_device::{
    DType,
    kernels::{GELU_CUBIC, MapOp, NORMAL_PEAK, Reads},
};

use crate::{Saved, Slots, TapeEntry, Tensor, ops::map, tape::Repeatable};

/// The derivative of a backward op's slope by its value.
enum Curvature {
    Zero,
    Of(Box<dyn Fn(Tensor) -> Tensor>),
}

fn curvature(backward: MapOp) -> Option<Curvature> {
    fn of(formula: impl Fn(Tensor) -> Tensor + 'static) -> Curvature {
        Curvature::Of(Box::new(formula))
    }
    Some(match backward {
        MapOp::ReluBackward
        | MapOp::LeakyReluBackward { .. }
        | MapOp::ClampBackward { .. }
        | MapOp::AbsBackward
        | MapOp::HardsigmoidBackward => Curvature::Zero,
        MapOp::PowBackward { exponent } if exponent == 0.0 || exponent == 1.0 => Curvature::Zero,
        MapOp::PowBackward { exponent } => of(move |x| x.powf(exponent - 2.0) * (exponent * (exponent - 1.0))),
        MapOp::ExpBackward => of(|y| Tensor::ones([], DType::F32, y.device())),
        MapOp::LogBackward => of(|x| -1.0 / square(x)),
        MapOp::SqrtBackward => of(|y| -0.5 / square(y)),
        MapOp::RsqrtBackward => of(|y| square(y) * -1.5),
        MapOp::EluBackward { alpha } => of(move |x| x.clone().masked_fill(x.gt(0), f32::NEG_INFINITY).exp() * alpha),
        MapOp::SoftplusBackward => of(|x| x.clone().sigmoid() * (-x).sigmoid()),
        MapOp::SigmoidBackward => of(|y| y.affine(-2.0, 1.0)),
        MapOp::TanhBackward => of(|y| y * -2.0),
        MapOp::SinBackward => of(|x| -x.sin()),
        MapOp::CosBackward => of(|x| -x.cos()),
        MapOp::HardswishBackward => of(|x| x.abs().lt(3).cast(DType::F32) / 3.0),
        MapOp::GeluBackward => {
            of(|x| (square(x.clone()) * -0.5).exp() * square(x).affine(-NORMAL_PEAK, 2.0 * NORMAL_PEAK))
        }
        MapOp::SiluBackward => of(|x| gated(x, 1.0, 0.0)),
        MapOp::GeluTanhBackward => of(|x| gated(x, 4.0 * NORMAL_PEAK, 4.0 * NORMAL_PEAK * GELU_CUBIC)),
        _ => return None,
    })
}

fn square(x: Tensor) -> Tensor {
    x.clone() * x
}

/// The second derivative of `x * sigmoid(linear * x + cubic * x³)`.
fn gated(x: Tensor, linear: f32, cubic: f32) -> Tensor {
    let squared = square(x.clone());
    let gate = (x.clone() * squared.clone().affine(cubic, linear)).sigmoid();
    let rate = squared.clone().affine(3.0 * cubic, linear);
    let bend = squared.affine(12.0 * cubic, 2.0 * linear) + x * gate.clone().affine(-2.0, 1.0) * square(rate);
    gate.clone() * (1.0 - gate) * bend
}

pub(crate) fn activation(backward: MapOp, reads: Reads, saved: Saved) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let value = match (curvature(backward), reads) {
            (None, _) => return slots.refuse(),
            (Some(Curvature::Zero), _) => saved.take(),
            (_, Reads::Input) => slots.input(0, saved),
            (_, Reads::Output) => slots.output(saved),
        };
        slots.add(0, through_slope(backward, dy, value));
    }
}

/// The gradient from before a ReLU whose whole output is saved, on the tape.
pub(super) fn through_relu(dy: Tensor, output: Saved) -> Tensor {
    through_slope(MapOp::ReluBackward, dy, output.take())
}

/// A backward op, on the tape. Saves the value, and `dy` if the value's gradient is wanted.
pub(crate) fn through_slope(backward: MapOp, dy: Tensor, value: Tensor) -> Tensor {
    let (entry, dtype) = (TapeEntry::new([&dy, &value]), dy.dtype());
    let (for_both, for_value) = (entry.wants_any().then(|| value.save()), entry.save_for(1, &dy));
    let dx = map(backward, [dy, value], dtype);
    let Some(value) = for_both else { return dx };
    entry.record_differentiable(dx, move |gradient, slots| {
        let value = slots.input(1, value);
        if let (Some(dy), Some(Curvature::Of(curvature))) = (for_value.filter(|_| slots.wants(1)), curvature(backward))
        {
            let both = gradient.clone().mul_as(slots.input(0, dy), DType::F32);
            slots.add(1, both * curvature(value.clone().cast(DType::F32)));
        }
        if slots.wants(0) {
            slots.add(0, through_slope(backward, gradient, value));
        }
    })
}

/// The part of a maximum's gradient that goes to `own`, on the tape. It is linear in `dy`, and flat in the operands.
pub(crate) fn share_of_maximum(dy: Tensor, own: Tensor, other: Tensor) -> Tensor {
    let (entry, dtype) = (TapeEntry::new([&dy]), own.dtype());
    let saved = entry.wants_any().then(|| [own.save(), other.save()]);
    let share = map(MapOp::MaximumBackward, [dy, own, other], dtype);
    let Some([own, other]) = saved else { return share };
    entry.record_differentiable(share, move |gradient, slots| {
        slots.add(0, share_of_maximum(gradient, own.take(), other.take()))
    })
}
