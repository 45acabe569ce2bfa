/// Operands → output, element by element.
///
/// All have the output's shape, with any dtype, strides and alignment each. Operands may be broadcast, and the output
/// may have gaps, which keep their contents. A float stored as an integer is truncated and saturates.
/// It computes in `f32`, unless [`MapOp::is_exact_on`] its dtypes.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    pub op: MapOp,
    /// The operand that is the output's present contents. It is left out of the inputs.
    pub in_place: Option<usize>,
}

/// A function of the operands `a`, `b` and `c`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MapOp {
    /// No operand. Exact for every `i32`.
    Fill(f64),
    /// `a`, bit for bit where the dtypes are equal.
    Copy,
    /// `a * scale + shift`
    Affine {
        scale: f32,
        shift: f32,
    },
    /// `a < 0 ? 0 : a`, which keeps a NaN.
    Relu,
    Exp,
    Log,
    Sqrt,
    Sigmoid,
    Tanh,
    /// `a` limited to `min..=max`. It keeps a NaN.
    Clamp {
        min: f32,
        max: f32,
    },
    /// `a * Φ(a)`, with the standard normal distribution's `Φ`.
    Gelu,
    /// `a * sigmoid(2 * √(2/π) * (a + 0.044715 * a³))`
    GeluTanh,
    /// `a * sigmoid(a)`
    Silu,
    /// `a * hardsigmoid(a)`
    Hardswish,
    /// `clamp(a + 3, 0, 6) / 6`
    Hardsigmoid,
    Abs,
    Sin,
    Cos,
    Pow {
        exponent: f32,
    },
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b * scale`
    Mul {
        scale: f32,
    },
    /// `a / b`
    Div,
    /// `relu(a + b)`
    AddRelu,
    /// The greater of `a` and `b`, or NaN if either is.
    Maximum,
    /// The lesser of `a` and `b`, or NaN if either is.
    Minimum,
    // These give 1 or 0. To the last three, anything but 0 is true.
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    And,
    Or,
    Xor,
    // These give `a` times the slope at `b`, from the gradient and the input.
    GeluBackward,
    GeluTanhBackward,
    SiluBackward,
    HardswishBackward,
    HardsigmoidBackward,
    AbsBackward,
    SinBackward,
    CosBackward,
    PowBackward {
        exponent: f32,
    },
    /// `b > 0 ? a : 0`, from the gradient and the output.
    ReluBackward,
    /// `a * b * (1 - b)`, from the gradient and the output.
    SigmoidBackward,
    /// `a * (1 - b * b)`, from the gradient and the output.
    TanhBackward,
    /// `min <= b <= max ? a : 0`, from the gradient and the input.
    ClampBackward {
        min: f32,
        max: f32,
    },
    /// `max(a, 0) - a * b + ln(1 + exp(-|a|))`, from the logit and the target.
    BceWithLogits,
    /// With `d = |a - b|`: `d < beta ? d * d / (2 * beta) : d - beta / 2`
    SmoothL1 {
        beta: f32,
    },
    /// `a * b + c`
    MulAdd,
    /// `c != 0 ? a : b`
    Where,
    /// `b < c ? 0 : b == c ? a / 2 : a`, from the gradient and both inputs. It is the gradient of `b`.
    MaximumBackward,
    /// `a - exp(b) * c`, from the gradient, the output and the gradient's sum.
    LogSoftmaxBackward,
    /// `(sigmoid(a) - b) * c`
    BceWithLogitsBackward,
    /// With `d = a - b`: `(|d| < beta ? d / beta : sign(d)) * c`, where `sign(0)` is 0.
    SmoothL1Backward {
        beta: f32,
    },
}

impl MapOp {
    /// The number of operands.
    pub fn arity(self) -> usize {
        use MapOp::*;
        match self {
            Fill(_) => 0,
            Copy | Affine { .. } | Relu | Exp | Log | Sqrt | Sigmoid | Tanh | Clamp { .. } => 1,
            Gelu | GeluTanh | Silu | Hardswish | Hardsigmoid | Abs | Sin | Cos | Pow { .. } => 1,
            Maximum | Minimum | Equal | NotEqual | Less | LessOrEqual | And | Or | Xor => 2,
            GeluBackward | GeluTanhBackward | SiluBackward | HardswishBackward | HardsigmoidBackward => 2,
            AbsBackward | SinBackward | CosBackward | PowBackward { .. } => 2,
            Add | Sub | Mul { .. } | Div | AddRelu | BceWithLogits | SmoothL1 { .. } => 2,
            ReluBackward | SigmoidBackward | TanhBackward | ClampBackward { .. } => 2,
            Where | MaximumBackward | LogSoftmaxBackward => 3,
            MulAdd | BceWithLogitsBackward | SmoothL1Backward { .. } => 3,
        }
    }

    /// Whether it computes in `i32` when its operands and output have these dtypes. Results then wrap around, and a
    /// division rounds towards zero, and gives 0 for a divisor of 0.
    pub fn is_exact_on(self, dtypes: impl IntoIterator<Item = crate::DType>) -> bool {
        use MapOp::*;
        let is_arithmetic = matches!(self, Abs | Add | Sub | Mul { scale: 1.0 } | Div | Maximum | Minimum);
        let is_logic = matches!(self, Equal | NotEqual | Less | LessOrEqual | And | Or | Xor | Where);
        (is_arithmetic || is_logic) && dtypes.into_iter().all(|dtype| !dtype.is_float())
    }
}

impl crate::Kernel for Map {
    fn name(&self) -> &'static str {
        match self.op {
            MapOp::Fill(_) => "a fill",
            MapOp::Copy => "a copy or cast",
            MapOp::ReluBackward => "ReLU's gradient",
            _ => "an elementwise op",
        }
    }
}
