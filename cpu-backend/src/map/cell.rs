//! A *cell* holds one element of any dtype in 32 bits. A `bf16` lies in the upper half, where it reads as an `f32`.

use bytemuck::{cast_slice, cast_slice_mut};
use ebbtide_device::{DType, bf16, f16};

use crate::number::{Number, with_number};

pub trait InCell: Number {
    fn to_cell(self) -> u32;

    fn from_cell(cell: u32) -> Self;
}

macro_rules! in_cell {
    ($($type:ty: $to:expr, $from:expr;)*) => {$(
        impl InCell for $type {
            #[inline]
            fn to_cell(self) -> u32 {
                $to(self)
            }

            #[inline]
            fn from_cell(cell: u32) -> Self {
                $from(cell)
            }
        }
    )*};
}
in_cell! {
    f32: f32::to_bits, f32::from_bits;
    i32: i32::cast_unsigned, u32::cast_signed;
    u8: u32::from, |cell| cell as u8;
    bf16: |x: bf16| u32::from(x.to_bits()) << 16, |cell| bf16::from_bits((cell >> 16) as u16);
    f16: |x: f16| u32::from(x.to_bits()), |cell| f16::from_bits(cell as u16);
}

/// The cells' values, in `scratch` if they need converting.
pub fn as_floats<'a>(cells: &'a [u32], dtype: DType, scratch: &'a mut [u32]) -> &'a [f32] {
    if matches!(dtype, DType::F32 | DType::BF16) {
        return cast_slice(cells);
    }
    let floats: &mut [f32] = cast_slice_mut(scratch);
    with_number!(dtype, T => floats.iter_mut().zip(cells).for_each(|(x, &cell)| *x = T::from_cell(cell).widen()));
    floats
}

/// Rounds cells of `f32` to `dtype`.
pub fn round(cells: &mut [u32], dtype: DType) {
    with_number!(dtype, T => cells.iter_mut().for_each(|cell| *cell = T::narrow(f32::from_bits(*cell)).to_cell()));
}
