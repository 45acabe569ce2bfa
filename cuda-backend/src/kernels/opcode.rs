//! Elementwise ops as `map.cu` takes them.

use ebbtide_device::{Array, DType, kernels::MapOp};

use super::walk::MAX_ARRAYS;

/// In the order of `Opcode` in `map.cu`.
#[derive(Clone, Copy)]
pub(super) enum Opcode {
    Fill,
    Copy,
    CopyBf16Bits,
    Affine,
    Relu,
    Exp,
    Log,
    Sqrt,
    Sigmoid,
    Tanh,
    Clamp,
    Add,
    Sub,
    Mul,
    Div,
    AddRelu,
    ReluBackward,
    SigmoidBackward,
    TanhBackward,
    ClampBackward,
    Bce,
    SmoothL1,
    MulAdd,
    BceBackward,
    SmoothL1Backward,
    Gelu,
    GeluTanh,
    Silu,
    Hardswish,
    Hardsigmoid,
    Abs,
    Sin,
    Cos,
    Pow,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    And,
    Or,
    Xor,
    GeluBackward,
    GeluTanhBackward,
    SiluBackward,
    HardswishBackward,
    HardsigmoidBackward,
    AbsBackward,
    SinBackward,
    CosBackward,
    PowBackward,
    Where,
    MaximumBackward,
    LogSoftmaxBackward,
}

/// The opcode and its settings. An `i32` would lose digits as a float, so fills and copies pass its bits off as `f32`.
pub(super) fn encode(op: MapOp, [output, first, ..]: &mut [Array; MAX_ARRAYS]) -> (Opcode, [f32; 2]) {
    let plain = |opcode| (opcode, [0.0; 2]);
    match op {
        MapOp::Fill(value) => {
            let value = match output.dtype {
                DType::I32 => {
                    output.dtype = DType::F32;
                    f32::from_bits((value as i32).cast_unsigned())
                }
                DType::U8 => f32::from(value as u8),
                _ => value as f32,
            };
            (Opcode::Fill, [value, 0.0])
        }
        MapOp::Copy => match (first.dtype, output.dtype) {
            (DType::BF16, DType::BF16) | (DType::F16, DType::F16) => {
                (first.dtype, output.dtype) = (DType::BF16, DType::BF16);
                plain(Opcode::CopyBf16Bits)
            }
            (DType::I32, DType::I32) => {
                (first.dtype, output.dtype) = (DType::F32, DType::F32);
                plain(Opcode::Copy)
            }
            _ => plain(Opcode::Copy),
        },
        MapOp::Affine { scale, shift } => (Opcode::Affine, [scale, shift]),
        MapOp::Relu => plain(Opcode::Relu),
        MapOp::Exp => plain(Opcode::Exp),
        MapOp::Log => plain(Opcode::Log),
        MapOp::Sqrt => plain(Opcode::Sqrt),
        MapOp::Sigmoid => plain(Opcode::Sigmoid),
        MapOp::Tanh => plain(Opcode::Tanh),
        MapOp::Clamp { min, max } => (Opcode::Clamp, [min, max]),
        MapOp::Add => plain(Opcode::Add),
        MapOp::Sub => plain(Opcode::Sub),
        MapOp::Mul { scale } => (Opcode::Mul, [scale, 0.0]),
        MapOp::Div => plain(Opcode::Div),
        MapOp::AddRelu => plain(Opcode::AddRelu),
        MapOp::ReluBackward => plain(Opcode::ReluBackward),
        MapOp::SigmoidBackward => plain(Opcode::SigmoidBackward),
        MapOp::TanhBackward => plain(Opcode::TanhBackward),
        MapOp::ClampBackward { min, max } => (Opcode::ClampBackward, [min, max]),
        MapOp::BceWithLogits => plain(Opcode::Bce),
        MapOp::SmoothL1 { beta } => (Opcode::SmoothL1, [beta, 0.0]),
        MapOp::MulAdd => plain(Opcode::MulAdd),
        MapOp::BceWithLogitsBackward => plain(Opcode::BceBackward),
        MapOp::SmoothL1Backward { beta } => (Opcode::SmoothL1Backward, [beta, 0.0]),
        MapOp::Gelu => plain(Opcode::Gelu),
        MapOp::GeluTanh => plain(Opcode::GeluTanh),
        MapOp::Silu => plain(Opcode::Silu),
        MapOp::Hardswish => plain(Opcode::Hardswish),
        MapOp::Hardsigmoid => plain(Opcode::Hardsigmoid),
        MapOp::Abs => plain(Opcode::Abs),
        MapOp::Sin => plain(Opcode::Sin),
        MapOp::Cos => plain(Opcode::Cos),
        MapOp::Pow { exponent } => (Opcode::Pow, [exponent, 0.0]),
        MapOp::Maximum => plain(Opcode::Maximum),
        MapOp::Minimum => plain(Opcode::Minimum),
        MapOp::Equal => plain(Opcode::Equal),
        MapOp::NotEqual => plain(Opcode::NotEqual),
        MapOp::Less => plain(Opcode::Less),
        MapOp::LessOrEqual => plain(Opcode::LessOrEqual),
        MapOp::And => plain(Opcode::And),
        MapOp::Or => plain(Opcode::Or),
        MapOp::Xor => plain(Opcode::Xor),
        MapOp::GeluBackward => plain(Opcode::GeluBackward),
        MapOp::GeluTanhBackward => plain(Opcode::GeluTanhBackward),
        MapOp::SiluBackward => plain(Opcode::SiluBackward),
        MapOp::HardswishBackward => plain(Opcode::HardswishBackward),
        MapOp::HardsigmoidBackward => plain(Opcode::HardsigmoidBackward),
        MapOp::AbsBackward => plain(Opcode::AbsBackward),
        MapOp::SinBackward => plain(Opcode::SinBackward),
        MapOp::CosBackward => plain(Opcode::CosBackward),
        MapOp::PowBackward { exponent } => (Opcode::PowBackward, [exponent, 0.0]),
        MapOp::Where => plain(Opcode::Where),
        MapOp::MaximumBackward => plain(Opcode::MaximumBackward),
        MapOp::LogSoftmaxBackward => plain(Opcode::LogSoftmaxBackward),
    }
}
