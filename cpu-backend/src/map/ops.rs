//! The arithmetic of each elementwise op, over plain slices so that it vectorises.

use ebbtide_device::kernels::MapOp;

use crate::{number::relu, parallel::TRANSCENDENTAL};

/// The work for one element.
pub fn work(op: MapOp) -> usize {
    use MapOp::*;
    if matches!(op, Exp | Log | Sigmoid | Tanh | BceWithLogits | BceWithLogitsBackward) { TRANSCENDENTAL } else { 1 }
}

fn sigmoid(a: f32) -> f32 {
    1.0 / (1.0 + (-a).exp())
}

/// `f32::clamp` would panic on reversed or NaN bounds.
fn clamp(a: f32, min: f32, max: f32) -> f32 {
    let raised = if a < min { min } else { a };
    if raised > max { max } else { raised }
}

fn smooth_l1(distance: f32, beta: f32) -> f32 {
    if distance < beta { distance * distance / (2.0 * beta) } else { distance - beta / 2.0 }
}

fn smooth_l1_slope(difference: f32, beta: f32) -> f32 {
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
        MapOp::Add => binary(y, a, b, |a, b| a + b),
        MapOp::Sub => binary(y, a, b, |a, b| a - b),
        MapOp::Mul { scale } => binary(y, a, b, |a, b| a * b * scale),
        MapOp::Div => binary(y, a, b, |a, b| a / b),
        MapOp::AddRelu => binary(y, a, b, |a, b| relu(a + b)),
        MapOp::Lerp { weight } => binary(y, a, b, |a, b| a + (b - a) * weight),
        MapOp::ReluBackward => binary(y, a, b, |a, b| if b > 0.0 { a } else { 0.0 }),
        MapOp::SigmoidBackward => binary(y, a, b, |a, b| a * b * (1.0 - b)),
        MapOp::TanhBackward => binary(y, a, b, |a, b| a * (1.0 - b * b)),
        MapOp::ClampBackward { min, max } => binary(y, a, b, |a, b| if min <= b && b <= max { a } else { 0.0 }),
        MapOp::BceWithLogits => binary(y, a, b, |a, b| relu(a) - a * b + (-a.abs()).exp().ln_1p()),
        MapOp::SmoothL1 { beta } => binary(y, a, b, |a, b| smooth_l1((a - b).abs(), beta)),
        MapOp::MulAdd => ternary(y, a, b, c, |a, b, c| a * b + c),
        MapOp::BceWithLogitsBackward => ternary(y, a, b, c, |a, b, c| (sigmoid(a) - b) * c),
        MapOp::SmoothL1Backward { beta } => ternary(y, a, b, c, |a, b, c| smooth_l1_slope(a - b, beta) * c),
    }
}

fn unary(y: &mut [f32], a: &[f32], op: impl Fn(f32) -> f32) {
    y.iter_mut().zip(a).for_each(|(y, &a)| *y = op(a));
}

fn binary(y: &mut [f32], a: &[f32], b: &[f32], op: impl Fn(f32, f32) -> f32) {
    y.iter_mut().zip(a).zip(b).for_each(|((y, &a), &b)| *y = op(a, b));
}

fn ternary(y: &mut [f32], a: &[f32], b: &[f32], c: &[f32], op: impl Fn(f32, f32, f32) -> f32) {
    y.iter_mut().zip(a).zip(b).zip(c).for_each(|(((y, &a), &b), &c)| *y = op(a, b, c));
}
