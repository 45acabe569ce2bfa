//! What a card can compute fast.

use std::{env, sync::LazyLock};

use ebbtide_device::DType;

pub(crate) const FIRST_BF16_ARCH: u32 = 80;
const VOLTA: u32 = 70;
const TURING: u32 = 75;
/// Only the name tells a Turing card with tensor cores from one without, such as the GTX 16 series and the T1000.
const TURINGS_WITH_TENSOR_CORES: [&str; 5] = ["RTX", "T4", "T4G", "T10", "T40"];

/// Whether to use the `wgmma` kernels and dependent launches. No card has run them yet, and a mistake in a tile's layout
/// or in their ordering would give wrong numbers and no error. So they must be asked for.
pub(crate) fn wants_hopper_kernels() -> bool {
    static WANTED: LazyLock<bool> = LazyLock::new(|| env::var_os("EBBTIDE_HOPPER_KERNELS").is_some_and(|it| it == "1"));
    *WANTED
}

/// Without tensor cores, `f16` that sums in `f32` is no faster than `f32`, and is less exact.
pub(crate) fn preferred_dtype(name: &str, arch: u32) -> DType {
    match arch {
        FIRST_BF16_ARCH.. => DType::BF16,
        TURING if !name.split([' ', '-']).any(|word| TURINGS_WITH_TENSOR_CORES.contains(&word)) => DType::F32,
        VOLTA.. => DType::F16,
        _ => DType::F32,
    }
}
