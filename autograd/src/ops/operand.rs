use ebbtide_device::{DType, Device};

use crate::Tensor;

/// A [`Tensor`] or a reference to one, which broadcasts, or a number: an `f32` or an `i32`.
///
/// A number takes the dtype of the tensor that it meets, as in [`Tensor::full`]. With an integer tensor it must be an
/// `i32` that the dtype holds, except in a comparison.
pub trait Operand: Sealed {}

pub trait Sealed {
    fn value(self) -> Value;
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would cost each op an allocation")]
pub enum Value {
    Tensor(Tensor),
    Float(f32),
    Integer(i32),
}

macro_rules! operands {
    ($($type:ty => $variant:ident),*) => {$(
        impl Operand for $type {}
        impl Sealed for $type {
            fn value(self) -> Value {
                Value::$variant(self)
            }
        }
    )*};
}
operands!(Tensor => Tensor, f32 => Float, i32 => Integer);

impl Operand for &Tensor {}
impl Sealed for &Tensor {
    fn value(self) -> Value {
        Value::Tensor(self.clone())
    }
}

impl Value {
    pub(super) fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Float(_) => DType::F32,
            Self::Integer(_) => DType::I32,
        }
    }

    /// A number becomes a scalar of `dtype`. A tensor stays as it is.
    #[track_caller]
    pub(super) fn into_tensor(self, op: &str, dtype: DType, device: &Device) -> Tensor {
        let (number, fits) = match self {
            Self::Tensor(tensor) => return tensor,
            Self::Float(number) => (number.into(), dtype.is_float()),
            Self::Integer(number) => (number.into(), dtype != DType::U8 || u8::try_from(number).is_ok()),
        };
        assert!(fits, "{op}: a tensor of {dtype} cannot take the {} {number}", self.dtype());
        Tensor::full([], number, dtype, device)
    }
}

/// The dtype of two operands, which must share it and broadcast against each other.
#[track_caller]
pub(super) fn shared_dtype(op: &str, a: &Tensor, b: &Tensor) -> DType {
    assert!(a.dtype() == b.dtype(), "{op} needs one dtype, got {a:?} and {b:?}");
    expect_broadcast(op, a, b);
    a.dtype()
}

#[track_caller]
pub(super) fn expect_broadcast(op: &str, a: &Tensor, b: &Tensor) {
    assert!(a.shape().broadcast(&b.shape()).is_some(), "{op}: {a:?} and {b:?} do not broadcast");
}
