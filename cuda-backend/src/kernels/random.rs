use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Distribution, Random, RandomIntegers},
};

use super::check;

static SOURCE: CudaSource = source!("random.cu");

pub(crate) fn random(kernel: &Random, call: &CudaCall) -> Result<()> {
    let [out] = check::exactly(call.outputs);
    check::dense(out);
    let (function, settings): (_, &[f32]) = match kernel.distribution {
        Distribution::Uniform { low, high } => ("uniform", &[low, high]),
        Distribution::Normal { mean, std } => ("normal", &[mean, std]),
        Distribution::Bernoulli(probability) => ("bernoulli", &[probability]),
    };
    let mut arguments = vec![out.into(), out.count().into(), kernel.seed.into()];
    arguments.extend(settings.iter().map(|&setting| CudaArg::F32(setting)));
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
