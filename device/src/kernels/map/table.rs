//! The one table of elementwise ops.
//!
//! An entry is `Name { settings }(operands) = formula`. A formula is both Rust and CUDA C++: it has operators, decimal
//! numbers, and the functions that `functions.rs` and the CUDA back end's `map.cu` both define. Then come, if it has them:
//! - `exactly formula`, for integers;
//! - `=> Name { settings }(gradient, value: Input or Output) = formula`, its backward op.

use super::{
    Formula, Reads,
    functions::*,
    generate::{each, ops, table},
};

table! {
    Affine { scale, shift }(x) = x * scale + shift;
    /// It keeps a NaN.
    Relu(x) = relu(x) => ReluBackward(dy, y: Output) = select(y > 0.0, dy, 0.0);
    Exp(x) = exp(x) => ExpBackward(dy, y: Output) = dy * y;
    Log(x) = ln(x) => LogBackward(dy, x: Input) = dy / x;
    Sqrt(x) = sqrt(x) => SqrtBackward(dy, y: Output) = dy / y * 0.5;
    Sigmoid(x) = sigmoid(x) => SigmoidBackward(dy, y: Output) = dy * y * (1.0 - y);
    Tanh(x) = tanh(x) => TanhBackward(dy, y: Output) = dy * (1.0 - y * y);
    /// It keeps a NaN.
    Clamp { min, max }(x) = select(x < min, min, select(x > max, max, x))
        => ClampBackward { min, max }(dy, x: Input) = select(min <= x && x <= max, dy, 0.0);
    Gelu(x) = x * normal_cdf(x) => GeluBackward(dy, x: Input) = dy * (normal_cdf(x) + x * normal_density(x));
    GeluTanh(x) = x * gelu_gate(x)
        => GeluTanhBackward(dy, x: Input) = dy * gated_slope(x, gelu_gate(x), gelu_gate_rate(x));
    Silu(x) = x * quick_sigmoid(x) => SiluBackward(dy, x: Input) = dy * gated_slope(x, quick_sigmoid(x), 1.0);
    Hardswish(x) = x * hardsigmoid(x)
        => HardswishBackward(dy, x: Input) = select(x <= -3.0, 0.0, select(x < 3.0, dy * (2.0 * sixth(x) + 0.5), dy));
    Hardsigmoid(x) = hardsigmoid(x) => HardsigmoidBackward(dy, x: Input) = select(abs(x) < 3.0, sixth(dy), 0.0);
    Abs(x) = abs(x), exactly wrapping_abs(x)
        => AbsBackward(dy, x: Input) = dy * select(x > 0.0, 1.0, select(x < 0.0, -1.0, 0.0));
    Sin(x) = sin(x) => SinBackward(dy, x: Input) = dy * cos(x);
    Cos(x) = cos(x) => CosBackward(dy, x: Input) = -dy * sin(x);
    Pow { exponent }(x) = pow(x, exponent)
        => PowBackward { exponent }(dy, x: Input) = select(exponent == 0.0, 0.0, dy * exponent * pow(x, exponent - 1.0));
    Rsqrt(x) = 1.0 / sqrt(x) => RsqrtBackward(dy, y: Output) = -0.5 * dy * y * y * y;
    LeakyRelu { slope }(x) = select(x > 0.0, x, x * slope)
        => LeakyReluBackward { slope }(dy, x: Input) = select(x > 0.0, dy, dy * slope);
    Elu { alpha }(x) = select(x > 0.0, x, alpha * exp_m1(x))
        => EluBackward { alpha }(dy, x: Input) = select(x > 0.0, dy, dy * alpha * exp(x));
    Softplus(x) = select(x > 20.0, x, ln_1p(exp(x))) => SoftplusBackward(dy, x: Input) = dy * sigmoid(x);
    /// It keeps a NaN.
    Sign(x) = sign(x);
    Floor(x) = floor(x);
    Round(x) = round_ties_even(x);

    Add(a, b) = a + b, exactly wrapping_add(a, b);
    Sub(a, b) = a - b, exactly wrapping_sub(a, b);
    Mul { scale }(a, b) = a * b * scale, exactly wrapping_mul(a, b);
    Div(a, b) = a / b, exactly quotient(a, b);
    FloorDiv(a, b) = floor_quotient(a, b), exactly exact_floor_quotient(a, b);
    Remainder(a, b) = floor_remainder(a, b), exactly exact_floor_remainder(a, b);
    Power(a, b) = pow(a, b);
    PowerBaseBackward(dy, a, b) = select(b == 0.0, 0.0, dy * b * pow(a, b - 1.0));
    PowerExponentBackward(dy, a, b) = select(a == 0.0 && b >= 0.0, 0.0, dy * pow(a, b) * ln(a));
    MulAdd(a, b, c) = a * b + c;
    /// NaN if either is.
    Maximum(a, b) = select(a > b || is_nan(a), a, b), exactly select(a > b, a, b);
    /// NaN if either is.
    Minimum(a, b) = select(a < b || is_nan(a), a, b), exactly select(a < b, a, b);
    /// The gradient of `own`.
    MaximumBackward(dy, own, other) = select(own < other, 0.0, select(own == other, 0.5 * dy, dy));

    Equal(a, b) = truth(a == b), exactly truth(a == b);
    NotEqual(a, b) = truth(a != b), exactly truth(a != b);
    Less(a, b) = truth(a < b), exactly truth(a < b);
    LessOrEqual(a, b) = truth(a <= b), exactly truth(a <= b);
    And(a, b) = truth(a != 0.0 && b != 0.0), exactly truth(a != 0 && b != 0);
    Or(a, b) = truth(a != 0.0 || b != 0.0), exactly truth(a != 0 || b != 0);
    Xor(a, b) = truth((a != 0.0) != (b != 0.0)), exactly truth((a != 0) != (b != 0));
    Where(a, b, mask) = select(mask != 0.0, a, b), exactly select(mask != 0, a, b);

    BceWithLogits(logit, target) = relu(logit) - logit * target + ln_1p(exp(-abs(logit)));
    BceWithLogitsBackward(logit, target, dy) = (sigmoid(logit) - target) * dy;
    SmoothL1 { beta }(a, b) = select(abs(a - b) < beta, (a - b) * (a - b) / (2.0 * beta), abs(a - b) - beta / 2.0);
    SmoothL1Backward { beta }(a, b, dy) = select(abs(a - b) < beta, (a - b) / beta, sign(a - b)) * dy;
    LogSoftmaxBackward(dy, y, total) = dy - exp(y) * total;
}
