//! The detection ops. Each runs on the device for a whole batch at once, and none makes the host wait.
//! They are public for their tests, and not part of the stable interface.

pub mod boxes;
pub mod features;
pub mod weights;

use ebbtide_device::DType;

/// How the prelude of CUDA kernels numbers a float dtype.
fn dtype_code(dtype: DType) -> i32 {
    match dtype {
        DType::BF16 => 1,
        DType::F16 => 4,
        _ => 0,
    }
}
