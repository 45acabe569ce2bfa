//! What a card can compute fast.

use ebbtide_device::DType;

use crate::libraries;

pub(crate) const FIRST_BF16_ARCH: u32 = 80;
const VOLTA: u32 = 70;
const TURING: u32 = 75;
const HOPPER: u32 = 90;
/// Earlier compilers know the instruction, but are untried with it.
const FIRST_WGMMA_NVRTC: [i32; 2] = [12, 3];
/// Only the name tells a Turing card with tensor cores from one without, such as the GTX 16 series and the T1000.
const TURINGS_WITH_TENSOR_CORES: [&str; 5] = ["RTX", "T4", "T4G", "T10", "T40"];

/// Whether our kernels use Hopper's own tensor-core instruction.
pub(crate) fn has_wgmma(arch: u32) -> bool {
    arch == HOPPER && libraries::nvrtc().is_ok_and(|version| version >= FIRST_WGMMA_NVRTC)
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
