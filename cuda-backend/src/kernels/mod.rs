//! Launchers of the built-in kernels whose source is in `kernels/`. Each checks what makes its launch sound.

/// The `CudaSource` of one file in `kernels/`, after the code that they share.
macro_rules! source {
    ($file:literal) => {
        ebbtide_device::CudaSource::new(
            $file,
            concat!(
                include_str!("../../kernels/common.cuh"),
                "#line 1\n",
                include_str!(concat!("../../kernels/", $file))
            ),
        )
    };
}

mod check;
mod divisor;
mod lookup;
mod map;
mod norm;
mod optimizer;
mod pack;
mod pool;
mod random;
mod softmax;
mod sum;
mod tiling;
mod walk;

use std::any::Any;

use ebbtide_device::{CudaArg, CudaCall, Kernel, Result};

pub(crate) use self::map::map;

/// Enqueues `kernel` if it is one of those here.
pub(crate) fn launch(kernel: &dyn Kernel, call: &CudaCall) -> Option<Result<()>> {
    let kernel: &dyn Any = kernel;
    // A launcher's first parameter names the type of its kernel.
    macro_rules! first_of {
        ($($launcher:path),* $(,)?) => {
            None$(.or_else(|| kernel.downcast_ref().map(|kernel| $launcher(kernel, call))))*
        };
    }
    first_of!(
        map::elementwise,
        sum::sum,
        norm::moments,
        norm::fold,
        norm::param_grads,
        norm::input_grad,
        pool::max_pool,
        pool::max_pool_backward,
        pool::avg_pool,
        pool::avg_pool_backward,
        pool::upsample,
        pool::upsample_backward,
        softmax::softmax,
        softmax::cross_entropy,
        softmax::cross_entropy_backward,
        lookup::select_rows,
        lookup::add_rows,
        optimizer::sgd,
        optimizer::adamw,
        random::random,
    )
}

/// A struct whose fields are all 64 bits wide, so that it has no padding.
fn words(words: &[u64]) -> CudaArg<'_> {
    CudaArg::Struct(bytemuck::cast_slice(words))
}
