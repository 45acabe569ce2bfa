//! The arithmetic of each elementwise op, over plain slices so that it vectorises.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ebbtide_device::kernels::MapOp;

use crate::{number::relu, parallel::TRANSCENDENTAL};

/// The standard normal density at 0.
const NORMAL_PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
const GELU_CUBIC: f32 = 0.044715;

/// The work for one element.
pub fn work(op: MapOp) -> usize {
    use MapOp::*;
    match op {
        Exp | Log | Sigmoid | Tanh | Gelu | GeluTanh | Silu | Sin | Cos | Pow { .. } | BceWithLogits => TRANSCENDENTAL,
        GeluBackward | GeluTanhBackward | SiluBackward | SinBackward | CosBackward => TRANSCENDENTAL,
        PowBackward { .. } | LogSoftmaxBackward | BceWithLogitsBackward => TRANSCENDENTAL,
        _ => 1,
    }
}

fn sigmoid(a: f32) -> f32 {
    1.0 / (1.0 + (-a).exp())
}

/// `1 + erf` would lose every digit in the left tail.
fn normal_cdf(a: f32) -> f32 {
    0.5 * libm::erfcf(-a * FRAC_1_SQRT_2)
}

fn gelu_derivative(a: f32) -> f32 {
    normal_cdf(a) + a * NORMAL_PEAK * (-0.5 * a * a).exp()
}

fn gelu_tanh_gate(a: f32) -> f32 {
    sigmoid(4.0 * NORMAL_PEAK * a * (1.0 + GELU_CUBIC * a * a))
}

/// The derivative of `a * gate`, where `gate` is the sigmoid of something whose derivative is `inner`.
fn gated_derivative(a: f32, gate: f32, inner: f32) -> f32 {
    gate + a * gate * (1.0 - gate) * inner
}

fn gelu_tanh_derivative(a: f32) -> f32 {
    gated_derivative(a, gelu_tanh_gate(a), 4.0 * NORMAL_PEAK * (1.0 + 3.0 * GELU_CUBIC * a * a))
}

fn hardsigmoid(a: f32) -> f32 {
    clamp(a + 3.0, 0.0, 6.0) / 6.0
}

fn hardswish_backward(gradient: f32, a: f32) -> f32 {
    match a {
        ..=-3.0 => 0.0,
        ..3.0 => gradient * (a / 3.0 + 0.5),
        _ => gradient,
    }
}

fn maximum_backward(gradient: f32, own: f32, other: f32) -> f32 {
    if own < other { 0.0 } else { gradient * if own == other { 0.5 } else { 1.0 } }
}

/// `f32::clamp` would panic on reversed or NaN bounds.
fn clamp(a: f32, min: f32, max: f32) -> f32 {
    let raised = if a < min { min } else { a };
    if raised > max { max } else { raised }
}

fn smooth_l1(distance: f32, beta: f32) -> f32 {
    if distance < beta { distance * distance / (2.0 * beta) } else { distance - beta / 2.0 }
}

fn smooth_l1_derivative(difference: f32, beta: f32) -> f32 {
    if difference.abs() < beta {
        difference / beta
    } else if difference == 0.0 {
        0.0
    } else {
        difference.signum()
    }
}

/// The operands that `op` takes are as long as `y`.
pub fn apply(op: MapOp, [a, b, c]: [&[f32]; 3], y: &mut [f32]) {
    match op {
        MapOp::Fill(value) => y.fill(value as f32),
        MapOp::Copy => y.copy_from_slice(a),
        MapOp::Affine { scale, shift } => unary(y, a, |a| a * scale + shift),
        MapOp::Relu => unary(y, a, relu),
        MapOp::Exp => unary(y, a, f32::exp),
        MapOp::Log => unary(y, a, f32::ln),
        MapOp::Sqrt => unary(y, a, f32::sqrt),
        MapOp::Sigmoid => unary(y, a, sigmoid),
        MapOp::Tanh => unary(y, a, f32::tanh),
        MapOp::Clamp { min, max } => unary(y, a, |a| clamp(a, min, max)),
        MapOp::Gelu => unary(y, a, |a| a * normal_cdf(a)),
        MapOp::GeluTanh => unary(y, a, |a| a * gelu_tanh_gate(a)),
        MapOp::Silu => unary(y, a, |a| a * sigmoid(a)),
        MapOp::Hardswish => unary(y, a, |a| a * hardsigmoid(a)),
        MapOp::Hardsigmoid => unary(y, a, hardsigmoid),
        MapOp::Abs => unary(y, a, f32::abs),
        MapOp::Sin => unary(y, a, f32::sin),
        MapOp::Cos => unary(y, a, f32::cos),
        MapOp::Pow { exponent } => unary(y, a, |a| a.powf(exponent)),
        MapOp::Add => binary(y, a, b, |a, b| a + b),
        MapOp::Sub => binary(y, a, b, |a, b| a - b),
        MapOp::Mul { scale } => binary(y, a, b, |a, b| a * b * scale),
        MapOp::Div => binary(y, a, b, |a, b| a / b),
        MapOp::AddRelu => binary(y, a, b, |a, b| relu(a + b)),
        MapOp::Maximum => binary(y, a, b, |a, b| if a > b || a.is_nan() { a } else { b }),
        MapOp::Minimum => binary(y, a, b, |a, b| if a < b || a.is_nan() { a } else { b }),
        MapOp::Equal => binary(y, a, b, |a, b| (a == b).into()),
        MapOp::NotEqual => binary(y, a, b, |a, b| (a != b).into()),
        MapOp::Less => binary(y, a, b, |a, b| (a < b).into()),
        MapOp::LessOrEqual => binary(y, a, b, |a, b| (a <= b).into()),
        MapOp::And | MapOp::Or | MapOp::Xor => panic!("{op:?} takes integers"),
        MapOp::GeluBackward => binary(y, a, b, |a, b| a * gelu_derivative(b)),
        MapOp::GeluTanhBackward => binary(y, a, b, |a, b| a * gelu_tanh_derivative(b)),
        MapOp::SiluBackward => binary(y, a, b, |a, b| a * gated_derivative(b, sigmoid(b), 1.0)),
        MapOp::HardswishBackward => binary(y, a, b, hardswish_backward),
        MapOp::HardsigmoidBackward => binary(y, a, b, |a, b| if b.abs() < 3.0 { a / 6.0 } else { 0.0 }),
        MapOp::AbsBackward => binary(y, a, b, |a, b| a * (f32::from(b > 0.0) - f32::from(b < 0.0))),
        MapOp::SinBackward => binary(y, a, b, |a, b| a * b.cos()),
        MapOp::CosBackward => binary(y, a, b, |a, b| -a * b.sin()),
        MapOp::PowBackward { exponent: 0.0 } => y.fill(0.0),
        MapOp::PowBackward { exponent } => binary(y, a, b, |a, b| a * exponent * b.powf(exponent - 1.0)),
        MapOp::ReluBackward => binary(y, a, b, |a, b| if b > 0.0 { a } else { 0.0 }),
        MapOp::SigmoidBackward => binary(y, a, b, |a, b| a * b * (1.0 - b)),
        MapOp::TanhBackward => binary(y, a, b, |a, b| a * (1.0 - b * b)),
        MapOp::ClampBackward { min, max } => binary(y, a, b, |a, b| if min <= b && b <= max { a } else { 0.0 }),
        MapOp::BceWithLogits => binary(y, a, b, |a, b| relu(a) - a * b + (-a.abs()).exp().ln_1p()),
        MapOp::SmoothL1 { beta } => binary(y, a, b, |a, b| smooth_l1((a - b).abs(), beta)),
        MapOp::MulAdd => ternary(y, a, b, c, |a, b, c| a * b + c),
        MapOp::Where => ternary(y, a, b, c, |a, b, c| if c != 0.0 { a } else { b }),
        MapOp::MaximumBackward => ternary(y, a, b, c, maximum_backward),
        MapOp::LogSoftmaxBackward => ternary(y, a, b, c, |a, b, c| a - b.exp() * c),
        MapOp::BceWithLogitsBackward => ternary(y, a, b, c, |a, b, c| (sigmoid(a) - b) * c),
        MapOp::SmoothL1Backward { beta } => ternary(y, a, b, c, |a, b, c| smooth_l1_derivative(a - b, beta) * c),
    }
}

/// Like [`apply`], for the ops that are exact on integers.
pub fn apply_exactly(op: MapOp, [a, b, c]: [&[i32]; 3], y: &mut [i32]) {
    match op {
        MapOp::Abs => unary(y, a, i32::wrapping_abs),
        MapOp::Add => binary(y, a, b, i32::wrapping_add),
        MapOp::Sub => binary(y, a, b, i32::wrapping_sub),
        MapOp::Mul { .. } => binary(y, a, b, i32::wrapping_mul),
        MapOp::Div => binary(y, a, b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        MapOp::Maximum => binary(y, a, b, i32::max),
        MapOp::Minimum => binary(y, a, b, i32::min),
        MapOp::Equal => binary(y, a, b, |a, b| (a == b).into()),
        MapOp::NotEqual => binary(y, a, b, |a, b| (a != b).into()),
        MapOp::Less => binary(y, a, b, |a, b| (a < b).into()),
        MapOp::LessOrEqual => binary(y, a, b, |a, b| (a <= b).into()),
        MapOp::And => binary(y, a, b, |a, b| (a != 0 && b != 0).into()),
        MapOp::Or => binary(y, a, b, |a, b| (a != 0 || b != 0).into()),
        MapOp::Xor => binary(y, a, b, |a, b| ((a != 0) != (b != 0)).into()),
        MapOp::Where => ternary(y, a, b, c, |a, b, c| if c != 0 { a } else { b }),
        _ => panic!("{op:?} is not exact on integers"),
    }
}

fn unary<T: Copy>(y: &mut [T], a: &[T], op: impl Fn(T) -> T) {
    y.iter_mut().zip(a).for_each(|(y, &a)| *y = op(a));
}

fn binary<T: Copy>(y: &mut [T], a: &[T], b: &[T], op: impl Fn(T, T) -> T) {
    y.iter_mut().zip(a).zip(b).for_each(|((y, &a), &b)| *y = op(a, b));
}

fn ternary<T: Copy>(y: &mut [T], a: &[T], b: &[T], c: &[T], op: impl Fn(T, T, T) -> T) {
    y.iter_mut().zip(a).zip(b).zip(c).for_each(|(((y, &a), &b), &c)| *y = op(a, b, c));
}
