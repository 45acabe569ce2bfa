//! Launchers of the built-in kernels whose source is in `kernels/`. Each checks what makes its launch sound.

/// The `CudaSource` of one file in `kernels/`, after the code that they share and any headers of its own.
macro_rules! source {
    ($header:literal, $($more:literal),+) => {
        source!([include_str!(concat!("../../kernels/", $header))] $($more),+)
    };
    ([$($before:expr),+] $header:literal, $($more:literal),+) => {
        source!([$($before,)+ include_str!(concat!("../../kernels/", $header))] $($more),+)
    };
    ([$($before:expr),+] $file:literal) => {
        source!($file after concat!($($before),+))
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

pub(crate) mod adapted;
mod attention;
pub(crate) mod attention_job;
pub(crate) mod chain_code;
mod check;
pub(crate) mod conv;
pub(crate) mod cross_entropy;
pub(crate) mod ctc;
pub(crate) mod depthwise;
mod divisor;
pub(crate) mod epilogue;
mod factors;
pub(crate) mod gather;
pub(crate) mod group_norm;
pub(crate) mod guesses;
pub(crate) mod lookup;
pub(crate) mod low_rank;
pub(crate) mod map;
mod maps;
pub(crate) mod norm;
pub(crate) mod optimizer;
pub(crate) mod order;
mod pack;
pub(crate) mod pool;
pub(crate) mod random;
pub(crate) mod recurrent;
pub(crate) mod resize;
pub(crate) mod row_norm;
mod row_team;
pub(crate) mod scan;
pub(crate) mod signs;
pub(crate) mod softmax;
pub(crate) mod sum;
pub(crate) mod tensor_attention;
mod tiling;
mod walk;

use ebbtide_device::{CudaArg, CudaSource};

fn is_built_in(source: &CudaSource) -> bool {
    source.code().starts_with(include_str!("../../kernels/common.cuh"))
}

/// Whether `VARIANT` in `common.cuh` made the function. No other built-in one has such a name.
pub(crate) fn is_variant(source: &CudaSource, function: &str) -> bool {
    is_built_in(source) && ["_any", "_single", "_f32", "_bf16", "_f16"].iter().any(|suffix| function.ends_with(suffix))
}

/// What to put before `source` so that, of its variants, only `function` is compiled.
pub(crate) fn only_variant(source: &CudaSource, function: &str) -> String {
    let only = if is_variant(source, function) { function } else { "" };
    if is_built_in(source) { format!("#define ONLY_VARIANT {only:?}\n") } else { String::new() }
}

/// A struct whose fields are all 64 bits wide, so that it has no padding.
fn words(words: &[u64]) -> CudaArg<'_> {
    CudaArg::Struct(bytemuck::cast_slice(words))
}
