use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 16-bit float with the range of `f32`. Kernels compute on it in `f32`.
    BF16,
    /// 32-bit signed integer, for labels and indices.
    I32,
    /// Byte, for pixels and masks.
    U8,
    /// 16-bit float whose values end at 65,504, for cards without `bf16`. Training in it needs loss scaling.
    F16,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }

    /// Whether tensors of this type can have gradients.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// Its number in the prelude of CUDA kernels.
    #[doc(hidden)]
    pub const fn code(self) -> u64 {
        match self {
            Self::F32 => 0,
            Self::BF16 => 1,
            Self::I32 => 2,
            Self::U8 => 3,
            Self::F16 => 4,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::I32 => "i32",
            Self::U8 => "u8",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, bf16 => BF16, f16 => F16, i32 => I32, u8 => U8);
