//! Launchers of the built-in kernels whose source is in `kernels/`. Each checks what makes its launch sound.

/// The `CudaSource` of one file in `kernels/`, after the code that they share and any header of its own.
macro_rules! source {
    ($header:literal, $file:literal) => {
        source!($file after include_str!(concat!("../../kernels/", $header)))
    };
    ($file:literal $(after $header:expr)?) => {
        ebbtide_device::CudaSource::new(
            $file,
            concat!(
                include_str!("../../kernels/common.cuh"),
                $($header,)?
                "#line 1\n",
                include_str!(concat!("../../kernels/", $file))
            ),
        )
    };
}

mod attention;
mod check;
mod depthwise;
mod divisor;
mod gather;
mod lookup;
mod map;
mod maps;
mod norm;
mod opcode;
mod optimizer;
mod order;
mod pack;
mod pool;
mod random;
mod resize;
mod row_team;
mod sample_norm;
mod softmax;
mod sum;
mod tiling;
mod walk;

use std::any::Any;

use ebbtide_device::{CudaArg, CudaCall, CudaSource, Kernel, Result};

pub(crate) use self::{attention::attention, depthwise::depthwise, map::map};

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
        gather::gather,
        gather::scatter_add,
        order::reduce,
        order::sort,
        sum::sum,
        norm::moments,
        norm::running_moments,
        norm::fold,
        norm::normalize,
        norm::param_grads,
        norm::input_grad,
        pool::max_pool,
        pool::max_pool_backward,
        pool::avg_pool,
        pool::avg_pool_backward,
        pool::upsample,
        pool::upsample_backward,
        resize::forward,
        resize::backward,
        resize::max_pool,
        resize::max_pool_backward,
        sample_norm::row_norm,
        sample_norm::input_grad,
        sample_norm::param_grads,
        sample_norm::group_sums,
        softmax::softmax,
        softmax::log_softmax,
        softmax::cross_entropy,
        softmax::cross_entropy_backward,
        softmax::cross_entropy_to_gradient,
        lookup::select_rows,
        lookup::add_rows,
        optimizer::find_not_finite,
        optimizer::sgd,
        optimizer::adamw,
        random::random,
        random::integers,
    )
}

/// What to put before `source` so that, of its variants, only `function` is compiled. See `VARIANT` in `common.cuh`.
pub(crate) fn only_variant(source: &CudaSource, function: &str) -> String {
    if !source.code().starts_with(include_str!("../../kernels/common.cuh")) {
        return String::new();
    }
    let is_variant = ["_single", "_f32", "_bf16", "_f16"].iter().any(|suffix| function.ends_with(suffix));
    format!("#define ONLY_VARIANT {:?}\n", if is_variant { function } else { "" })
}

/// A struct whose fields are all 64 bits wide, so that it has no padding.
fn words(words: &[u64]) -> CudaArg<'_> {
    CudaArg::Struct(bytemuck::cast_slice(words))
}
