use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Distribution, Random, RandomIntegers},
};

use super::check;

static SOURCE: CudaSource = source!("random.cu");

pub(crate) fn random(kernel: &Random, call: &CudaCall) -> Result<()> {
    let [out] = check::exactly(call.outputs);
    check::dense(out);
    let (function, [first, second]) = match kernel.distribution {
        Distribution::Uniform { low, high } => ("uniform", [low, high]),
        Distribution::Normal { mean, std } => ("normal", [mean, std]),
    };
    let arguments = [out.into(), out.count().into(), kernel.seed.into(), first.into(), second.into()];
    // SAFETY: the output is `count` elements without gaps.
    unsafe { call.launch(&SOURCE, function, CudaGrid::covering(out.count()), &arguments) }
}

pub(crate) fn integers(&RandomIntegers { seed, low, span }: &RandomIntegers, call: &CudaCall) -> Result<()> {
    let [out] = check::exactly(call.outputs);
    check::row_major(out, DType::I32, &out.shape);
    let arguments = [out.address.into(), out.count().into(), seed.into(), low.into(), u64::from(span).into()];
    // SAFETY: the output is `count` integers without gaps.
    unsafe { call.launch(&SOURCE, "integers", CudaGrid::covering(out.count()), &arguments) }
}
