//! Operators. Two tensors broadcast against each other, and must share a dtype.

use std::ops::{Add, Div, Mul, Neg, Sub};

use ebbtide_device::{DType, kernels::MapOp};

use super::{
    map,
    operand::{Value, shared_dtype},
};
use crate::{TapeEntry, Tensor};

const MUL: MapOp = MapOp::Mul { scale: 1.0 };

/// `+`, `-` or `*` of two `u8` tensors. Wrapping around would turn `mask * 2 - 1` into 255 without a word.
#[track_caller]
fn on_bytes(name: &'static str, op: MapOp, operands: [Tensor; 2]) -> Tensor {
    map(op, operands, DType::I32).checked_into_bytes(name)
}

impl Tensor {
    /// `self * scale + shift`.
    #[track_caller]
    pub(crate) fn affine(self, scale: f32, shift: f32) -> Self {
        self.expect_float("arithmetic");
        let (entry, dtype) = (TapeEntry::new([&self]), self.dtype());
        entry.record_differentiable(map(MapOp::Affine { scale, shift }, [self], dtype), move |dy, slots| {
            slots.add(0, if scale == 1.0 { dy } else { dy * scale });
        })
    }

    /// `self / divisor`. A product with the rounded reciprocal would make 41 / 41 less than 1.
    #[track_caller]
    fn over(self, divisor: f32) -> Self {
        self.expect_float("/");
        let (entry, dtype) = (TapeEntry::new([&self]), self.dtype());
        let scalar = Self::full([], divisor.into(), DType::F32, self.device());
        entry.record_differentiable(map(MapOp::Div, [self, scalar], dtype), move |dy, slots| slots.add(0, dy / divisor))
    }

    /// The product of any two floats, rounded once to `dtype`. Saves each if the other's gradient is wanted.
    #[track_caller]
    pub(super) fn mul_as(self, other: Self, dtype: DType) -> Self {
        self.scaled_mul(other, 1.0, dtype)
    }

    /// Like `mul_as`, times `scale`.
    #[track_caller]
    pub(super) fn scaled_mul(self, other: Self, scale: f32, dtype: DType) -> Self {
        let entry = TapeEntry::new([&self, &other]);
        let (for_self, for_other) = (entry.save_for(0, &other), entry.save_for(1, &self));
        let dtypes = [self.dtype(), other.dtype()];
        entry.record_differentiable(map(MapOp::Mul { scale }, [self, other], dtype), move |dy, slots| {
            if let Some(factor) = for_other.filter(|_| slots.wants(1)) {
                slots.add(1, dy.clone().scaled_mul(slots.input(0, factor), scale, dtypes[1]));
            }
            if let Some(factor) = for_self.filter(|_| slots.wants(0)) {
                slots.add(0, dy.scaled_mul(slots.input(1, factor), scale, dtypes[0]));
            }
        })
    }
}

/// Both sides share a dtype, and broadcast. On integers, the operators are exact. An `i32` result wraps around, and a
/// `u8` one outside 0 to 255 is an [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange).
impl Add for Tensor {
    type Output = Self;

    #[track_caller]
    fn add(self, other: Self) -> Self {
        let (dtype, entry) = (shared_dtype("+", &self, &other), TapeEntry::new([&self, &other]));
        if dtype == DType::U8 {
            return on_bytes("+", MapOp::Add, [self, other]);
        }
        entry.record_differentiable(map(MapOp::Add, [self, other], dtype), |dy, slots| {
            slots.add(1, dy.clone());
            slots.add(0, dy);
        })
    }
}

impl Sub for Tensor {
    type Output = Self;

    #[track_caller]
    fn sub(self, other: Self) -> Self {
        let (dtype, entry) = (shared_dtype("-", &self, &other), TapeEntry::new([&self, &other]));
        if dtype == DType::U8 {
            return on_bytes("-", MapOp::Sub, [self, other]);
        }
        entry.record_differentiable(map(MapOp::Sub, [self, other], dtype), |dy, slots| {
            slots.add(0, dy.clone());
            if slots.wants(1) {
                slots.add(1, -dy);
            }
        })
    }
}

/// Saves each factor if the other's gradient is wanted.
impl Mul for Tensor {
    type Output = Self;

    #[track_caller]
    fn mul(self, other: Self) -> Self {
        match shared_dtype("*", &self, &other) {
            DType::U8 => on_bytes("*", MUL, [self, other]),
            dtype => self.mul_as(other, dtype),
        }
    }
}

/// Saves the divisor, and the quotient if the divisor's gradient is wanted.
///
/// On integers it rounds towards zero, and a divisor of 0 is an
/// [`Error::OutOfRange`](ebbtide_device::Error::OutOfRange). For a fraction, `cast` first.
impl Div for Tensor {
    type Output = Self;

    #[track_caller]
    fn div(self, divisor: Self) -> Self {
        let (dtype, entry) = (shared_dtype("/", &self, &divisor), TapeEntry::new([&self, &divisor]));
        let divisor = if dtype.is_float() { divisor } else { divisor.checked_as_divisor("/") };
        let saved = entry.wants_any().then(|| divisor.save());
        let quotient = map(MapOp::Div, [self, divisor], dtype);
        let (Some(divisor), saved) = (saved, entry.save_for(1, &quotient)) else { return quotient };
        entry.record_differentiable(quotient, move |dy, slots| {
            let share = dy / slots.input(1, divisor);
            if let Some(quotient) = saved.filter(|_| slots.wants(1)) {
                slots.add(1, share.clone().scaled_mul(slots.output(quotient), -1.0, dtype));
            }
            slots.add(0, share);
        })
    }
}

/// Saves the quotient.
impl Div<Tensor> for f32 {
    type Output = Tensor;

    #[track_caller]
    fn div(self, divisor: Tensor) -> Tensor {
        divisor.expect_float("/");
        let (entry, dtype) = (TapeEntry::new([&divisor]), divisor.dtype());
        let dividend = Tensor::full([], self.into(), DType::F32, divisor.device());
        let quotient = map(MapOp::Div, [dividend, divisor], dtype);
        let Some(saved) = entry.save_for(0, &quotient) else { return quotient };
        // The slope of y = c / x is -y² / c, and 0 where c is.
        let scale = if self.is_normal() { -self.recip() } else { 0.0 };
        entry.record_differentiable(quotient, move |dy, slots| {
            let quotient = slots.output(saved);
            slots.add(0, dy.scaled_mul(quotient.clone(), scale, dtype).mul_as(quotient, dtype));
        })
    }
}

impl Neg for Tensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        0 - self
    }
}

macro_rules! with_scalar {
    ($($operator:ident::$method:ident($a:ident: $left:ty, $b:ident: $right:ty) = $result:expr;)*) => {$(
        impl $operator<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, $b: $right) -> Tensor {
                let $a = self;
                $result
            }
        }
    )*};
}
with_scalar! {
    Add::add(x: Tensor, c: f32) = x.affine(1.0, c);
    Sub::sub(x: Tensor, c: f32) = x.affine(1.0, -c);
    Mul::mul(x: Tensor, c: f32) = x.affine(c, 0.0);
    Div::div(x: Tensor, c: f32) = x.over(c);
    Add::add(c: f32, x: Tensor) = x.affine(1.0, c);
    Sub::sub(c: f32, x: Tensor) = x.affine(-1.0, c);
    Mul::mul(c: f32, x: Tensor) = x.affine(c, 0.0);
}

impl Tensor {
    /// An `i32` as the other side of an operator.
    #[track_caller]
    fn scalar(&self, op: &str, number: i32) -> Self {
        Value::Integer(number).into_tensor(op, self.dtype(), self.device())
    }
}

macro_rules! with_integer {
    ($($operator:ident::$method:ident = $symbol:tt),*) => {$(
        with_scalar! {
            $operator::$method(x: Tensor, c: i32) = match x.dtype().is_float() {
                true => x $symbol c as f32,
                // The host knows this divisor, so the device need not check it.
                false if stringify!($symbol) == "/" && c != 0 => {
                    let (dtype, c) = (x.dtype(), x.scalar("/", c));
                    map(MapOp::Div, [x, c], dtype)
                }
                false => {
                    let c = x.scalar(stringify!($symbol), c);
                    x $symbol c
                }
            };
            $operator::$method(c: i32, x: Tensor) = match x.dtype().is_float() {
                true => c as f32 $symbol x,
                false => x.scalar(stringify!($symbol), c) $symbol x,
            };
        }
    )*};
}
with_integer!(Add::add = +, Sub::sub = -, Mul::mul = *, Div::div = /);
