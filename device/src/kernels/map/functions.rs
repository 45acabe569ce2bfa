//! The CPU's side of the functions that formulas call.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The standard normal density at 0.
pub const NORMAL_PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
/// The weight of `x³` in GELU's tanh form.
pub const GELU_CUBIC: f32 = 0.044715;

macro_rules! inline {
    ($($function:item)*) => { $(#[inline] $function)* };
}

inline! {
    pub fn select<T>(condition: bool, then: T, otherwise: T) -> T { if condition { then } else { otherwise } }
    pub fn truth<T: From<bool>>(condition: bool) -> T { condition.into() }

    pub fn is_nan(x: f32) -> bool { x.is_nan() }
    pub fn abs(x: f32) -> f32 { x.abs() }
    pub fn exp(x: f32) -> f32 { x.exp() }
    pub fn exp_m1(x: f32) -> f32 { x.exp_m1() }
    pub fn ln(x: f32) -> f32 { x.ln() }
    pub fn ln_1p(x: f32) -> f32 { x.ln_1p() }
    pub fn sqrt(x: f32) -> f32 { x.sqrt() }
    pub fn tanh(x: f32) -> f32 { x.tanh() }
    pub fn sin(x: f32) -> f32 { x.sin() }
    pub fn cos(x: f32) -> f32 { x.cos() }
    pub fn pow(x: f32, exponent: f32) -> f32 { x.powf(exponent) }
    pub fn floor(x: f32) -> f32 { x.floor() }
    pub fn round_ties_even(x: f32) -> f32 { x.round_ties_even() }
    pub fn relu(x: f32) -> f32 { select(x < 0.0, 0.0, x) }
    /// It keeps a zero and a NaN.
    pub fn sign(x: f32) -> f32 { select(x > 0.0, 1.0, select(x < 0.0, -1.0, x)) }
    pub fn sixth(x: f32) -> f32 { x / 6.0 }
    pub fn hardsigmoid(x: f32) -> f32 { select(x <= -3.0, 0.0, select(x >= 3.0, 1.0, sixth(x + 3.0))) }
    pub fn sigmoid(x: f32) -> f32 { 1.0 / (1.0 + exp(-x)) }
    /// Only a card has a quicker way.
    pub fn quick_sigmoid(x: f32) -> f32 { sigmoid(x) }

    /// `1 + erf` would lose every digit in the left tail.
    pub fn normal_cdf(x: f32) -> f32 { 0.5 * libm::erfcf(-x * FRAC_1_SQRT_2) }
    pub fn normal_density(x: f32) -> f32 { NORMAL_PEAK * exp(-0.5 * x * x) }
    /// The sigmoid of a cubic, which stands for `normal_cdf` in GPT-2.
    pub fn gelu_gate(x: f32) -> f32 { sigmoid(4.0 * NORMAL_PEAK * x * (1.0 + GELU_CUBIC * x * x)) }
    /// The slope of that cubic.
    pub fn gelu_gate_rate(x: f32) -> f32 { 4.0 * NORMAL_PEAK * (1.0 + 3.0 * GELU_CUBIC * x * x) }
    /// The slope of `x * gate`, where `gate` is the sigmoid of something whose slope is `rate`.
    pub fn gated_slope(x: f32, gate: f32, rate: f32) -> f32 { gate + x * gate * (1.0 - gate) * rate }

    /// Whether a quotient that was rounded towards zero, and left this remainder, lies above its floor.
    pub fn is_rounded_up<T: PartialOrd + Default>(rest: T, b: T) -> bool {
        rest != T::default() && (rest < T::default()) != (b < T::default())
    }
    pub fn floor_remainder(a: f32, b: f32) -> f32 { select(is_rounded_up(a % b, b), a % b + b, a % b) }
    /// By way of the exact remainder, since `a / b` may round up to a whole number.
    pub fn floor_quotient(a: f32, b: f32) -> f32 {
        select(b == 0.0, a / b, round_ties_even((a - a % b) / b) - truth::<f32>(is_rounded_up(a % b, b)))
    }

    pub fn wrapping_abs(x: i32) -> i32 { x.wrapping_abs() }
    pub fn wrapping_add(a: i32, b: i32) -> i32 { a.wrapping_add(b) }
    pub fn wrapping_sub(a: i32, b: i32) -> i32 { a.wrapping_sub(b) }
    pub fn wrapping_mul(a: i32, b: i32) -> i32 { a.wrapping_mul(b) }
    pub fn quotient(a: i32, b: i32) -> i32 { if b == 0 { 0 } else { a.wrapping_div(b) } }
    pub fn exact_floor_quotient(a: i32, b: i32) -> i32 {
        quotient(a, b) - truth::<i32>(is_rounded_up(a.checked_rem(b).unwrap_or(0), b))
    }
    pub fn exact_floor_remainder(a: i32, b: i32) -> i32 { wrapping_sub(a, wrapping_mul(exact_floor_quotient(a, b), b)) }
}
