//! Element types, and their way to `f32` and back.

use std::borrow::Cow;

use ebbtide_device::{DType, Element, bf16, f16};

pub trait Number: Element {
    fn widen(self) -> f32;

    fn narrow(value: f32) -> Self;

    /// The values as `f32`, copied only if they are of another type.
    fn wide(values: &[Self]) -> Cow<'_, [f32]> {
        if Self::DTYPE == DType::F32 {
            bytemuck::cast_slice(values).into()
        } else {
            values.iter().map(|value| value.widen()).collect()
        }
    }

    /// Lets `edit` read and write the values as `f32`, and rounds them once.
    fn edit(values: &mut [Self], edit: impl FnOnce(&mut [f32])) {
        if Self::DTYPE == DType::F32 {
            return edit(bytemuck::cast_slice_mut(values));
        }
        let mut wide = Self::wide(values).into_owned();
        edit(&mut wide);
        values.iter_mut().zip(wide).for_each(|(value, wide)| *value = Self::narrow(wide));
    }
}

macro_rules! by_cast {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline]
            fn widen(self) -> f32 {
                self as f32
            }

            #[inline]
            fn narrow(value: f32) -> Self {
                value as Self
            }
        }
    )*};
}
by_cast!(f32, i32, u8);

impl Number for bf16 {
    // `to_f32` would also test for NaN.
    #[inline]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Number for f16 {
    #[inline]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// Unlike `max`, it keeps a NaN.
#[inline]
pub fn relu(value: f32) -> f32 {
    if value < 0.0 { 0.0 } else { value }
}

#[inline]
pub fn add_to<T: Number>(totals: &mut [f32], values: &[T]) {
    totals.iter_mut().zip(values).for_each(|(total, value)| *total += value.widen());
}

/// Evaluates the body with `$T` as the Rust type of a float dtype.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            ebbtide_device::DType::F32 => {
                type $T = f32;
                $body
            }
            ebbtide_device::DType::BF16 => {
                type $T = ebbtide_device::bf16;
                $body
            }
            ebbtide_device::DType::F16 => {
                type $T = ebbtide_device::f16;
                $body
            }
            other => panic!("a CPU kernel cannot take {other} here"),
        }
    };
}

/// Evaluates the body with `$T` as the Rust type of any dtype.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            ebbtide_device::DType::I32 => {
                type $T = i32;
                $body
            }
            ebbtide_device::DType::U8 => {
                type $T = u8;
                $body
            }
            float => $crate::number::with_float!(float, $T => $body),
        }
    };
}
pub(crate) use {with_float, with_number};
