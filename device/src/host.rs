//! What a CPU kernel sees. Slices run in memory order, from an array's first element to its last.

use std::{borrow::Cow, ops::Deref};

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{Array, DType, Element};

/// An input of a CPU kernel.
pub struct HostInput<'a> {
    array: Array,
    bytes: &'a [u8],
}

impl<'a> HostInput<'a> {
    #[doc(hidden)]
    pub fn new(array: Array, bytes: &'a [u8]) -> Self {
        Self { array, bytes }
    }

    /// The elements. Panics unless `T` is the array's type.
    #[track_caller]
    pub fn slice<T: Element>(&self) -> &'a [T] {
        assert_eq!(self.dtype, T::DTYPE, "a kernel read an input as the wrong dtype");
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }

    /// The elements as `f32`, converted if they are of another type.
    pub fn to_f32(&self) -> Cow<'a, [f32]> {
        match self.dtype {
            DType::F32 => Cow::Borrowed(self.slice()),
            DType::BF16 => self.slice::<bf16>().to_f32_vec().into(),
            DType::F16 => self.slice::<f16>().to_f32_vec().into(),
            DType::I32 => self.slice::<i32>().iter().map(|&value| value as f32).collect(),
            DType::U8 => self.slice::<u8>().iter().map(|&value| f32::from(value)).collect(),
        }
    }
}

/// An output of a CPU kernel.
pub struct HostOutput<'a> {
    array: Array,
    bytes: &'a mut [u8],
}

impl<'a> HostOutput<'a> {
    #[doc(hidden)]
    pub fn new(array: Array, bytes: &'a mut [u8]) -> Self {
        Self { array, bytes }
    }

    /// The elements. Panics unless `T` is the array's type.
    #[track_caller]
    pub fn slice<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE, "a kernel wrote an output as the wrong dtype");
        if self.bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(self.bytes) }
    }

    /// Lets `edit` read and write a float output as `f32`. A 16-bit output is rounded once, afterwards.
    #[track_caller]
    pub fn with_f32<R>(&mut self, edit: impl FnOnce(&mut [f32]) -> R) -> R {
        match self.dtype {
            DType::BF16 => widened(self.slice::<bf16>(), edit),
            DType::F16 => widened(self.slice::<f16>(), edit),
            _ => edit(self.slice()),
        }
    }
}

fn widened<R>(values: &mut (impl HalfFloatSliceExt + ?Sized), edit: impl FnOnce(&mut [f32]) -> R) -> R {
    let mut wide = values.to_f32_vec();
    let result = edit(&mut wide);
    values.convert_from_f32_slice(&wide);
    result
}

impl Deref for HostInput<'_> {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.array
    }
}

impl Deref for HostOutput<'_> {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.array
    }
}
