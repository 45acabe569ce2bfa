use ebbtide_device::{Array, DType};

/// The neighbouring elements that one thread handles. A `PACKED_KERNEL` is compiled for each kind.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pack {
    Single,
    EightF32,
    EightBf16,
    EightF16,
}

impl Pack {
    /// The widest that suits `arrays`, which are dense, share a dtype, and are cut into runs of `run` elements.
    pub fn widest(run: usize, arrays: &[&Array]) -> Self {
        let aligned = run.is_multiple_of(8) && arrays.iter().all(|array| array.address.is_multiple_of(16));
        if aligned { Self::eight(arrays[0].dtype) } else { Self::Single }
    }

    /// Integers go one at a time all the same.
    pub fn eight(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::EightF32,
            DType::BF16 => Self::EightBf16,
            DType::F16 => Self::EightF16,
            _ => Self::Single,
        }
    }

    pub fn width(self) -> usize {
        match self {
            Self::Single => 1,
            Self::EightF32 | Self::EightBf16 | Self::EightF16 => 8,
        }
    }
}

/// The function that a `PACKED_KERNEL` of this name has for this pack.
macro_rules! packed {
    ($name:literal, $pack:expr) => {
        match $pack {
            Pack::Single => concat!($name, "_single"),
            Pack::EightF32 => concat!($name, "_f32"),
            Pack::EightBf16 => concat!($name, "_bf16"),
            Pack::EightF16 => concat!($name, "_f16"),
        }
    };
}
pub(super) use packed;
