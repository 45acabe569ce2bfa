//! The card's code for each built-in kernel.

use std::{any::Any, sync::atomic::Ordering};

use ebbtide_device::{Backend, CudaCall, DType, Error, Kernel, Result, kernels::BuiltIn};
use parking_lot::{MappedMutexGuard, Mutex};

use super::{Cuda, started};
use crate::{
    attention::FusedAttention,
    conv::Convolutions,
    kernels::{
        self, adapted, attention_job::Job, conv, cross_entropy, ctc, depthwise, epilogue, gather, group_norm, lookup,
        low_rank, map, norm, optimizer, order, pool, random, resize, row_norm, signs, softmax, sum, tensor_attention,
    },
    matmul::MatMuls,
    nccl::{Collective, Written},
};

impl Cuda {
    pub(super) fn dispatch(&self, kernel: &dyn Kernel, call: &CudaCall<'_>) -> Result<()> {
        let Some(built_in) = BuiltIn::of(kernel) else { return self.dispatch_other(kernel, call) };
        let convolutions = || self.library(&self.convolutions, call, || Convolutions::new(&self.stream));
        let matmuls = || self.library(&self.matmuls, call, || MatMuls::new(&self.stream));
        match built_in {
            BuiltIn::Map(kernel) => map::map(kernel, call),
            BuiltIn::Chain(kernel) => map::chain(kernel, call),
            BuiltIn::Gather(kernel) => gather::gather(kernel, call),
            BuiltIn::ScatterAdd(kernel) => gather::scatter_add(kernel, call),
            BuiltIn::Reduce(kernel) => order::reduce(kernel, call),
            BuiltIn::Sort(kernel) => order::sort(kernel, call),
            BuiltIn::Scan(kernel) => kernels::scan::scan(kernel, call),
            BuiltIn::PackSigns(kernel) => signs::pack(kernel, call),
            BuiltIn::ApplySigns(kernel) => signs::apply(kernel, call),
            BuiltIn::RecurrentForward(kernel) => kernels::recurrent::forward(kernel, call, &mut *matmuls()?),
            BuiltIn::RecurrentBackward(kernel) => kernels::recurrent::backward(kernel, call, &mut *matmuls()?),
            BuiltIn::MatMul(kernel) => adapted::multiply(kernel, call, self.arch)
                .or_else(|| low_rank::multiply(kernel, call, self.arch))
                .unwrap_or_else(|| matmuls()?.multiply(kernel, call)),
            BuiltIn::Sum(kernel) => sum::sum(kernel, call),
            BuiltIn::AttentionForward(kernel) => self.attend(&Job::forward(kernel.0, call), kernel, call),
            BuiltIn::AttentionBackward(kernel) => self.attend(&Job::backward(kernel.0, call), kernel, call),
            BuiltIn::AttentionBiasGrad(kernel) => {
                tensor_attention::bias_grad(&Job::saved(kernel.0, call), call, self.arch)
            }
            BuiltIn::ConvForward(kernel) => conv::forward(kernel, call, self.arch)
                .or_else(|| depthwise::forward(kernel, call))
                .unwrap_or_else(|| convolutions()?.forward(kernel, call)),
            BuiltIn::ConvDataGrad(kernel) => conv::data_grad(kernel, call, self.arch).unwrap_or_else(|| {
                depthwise::data_grad(kernel, call).unwrap_or_else(|| convolutions()?.data_grad(kernel, call))?;
                if kernel.gated { epilogue::gate(&call.outputs[0], call.inputs[2], call) } else { Ok(()) }
            }),
            BuiltIn::ConvWeightGrad(kernel) => {
                depthwise::weight_grad(kernel, call).unwrap_or_else(|| convolutions()?.weight_grad(kernel, call))
            }
            BuiltIn::ChannelMoments(kernel) => norm::moments(kernel, call),
            BuiltIn::RunningMoments(kernel) => norm::running_moments(kernel, call),
            BuiltIn::FoldNorm(kernel) => norm::fold(kernel, call),
            BuiltIn::Normalize(kernel) => norm::normalize(kernel, call),
            BuiltIn::NormParamGrads(kernel) => norm::param_grads(kernel, call),
            BuiltIn::ReluAndNormParamGrads(kernel) => norm::relu_and_param_grads(kernel, call),
            BuiltIn::NormInputGrad(kernel) => norm::input_grad(kernel, call),
            BuiltIn::MaxPool(kernel) => pool::max_pool(kernel, call),
            BuiltIn::MaxPoolBackward(kernel) => pool::max_pool_backward(kernel, call),
            BuiltIn::AvgPool(kernel) => pool::avg_pool(kernel, call),
            BuiltIn::AvgPoolBackward(kernel) => pool::avg_pool_backward(kernel, call),
            BuiltIn::UpsampleNearest(kernel) => pool::upsample(kernel, call),
            BuiltIn::UpsampleNearestBackward(kernel) => pool::upsample_backward(kernel, call),
            BuiltIn::Resize(kernel) => resize::forward(kernel, call),
            BuiltIn::ResizeBackward(kernel) => resize::backward(kernel, call),
            BuiltIn::AdaptiveMaxPool(kernel) => resize::max_pool(kernel, call),
            BuiltIn::AdaptiveMaxPoolBackward(kernel) => resize::max_pool_backward(kernel, call),
            BuiltIn::RowNorm(kernel) => row_norm::forward(kernel, call),
            BuiltIn::RowNormBackward(kernel) => row_norm::backward(kernel, call),
            BuiltIn::RowNormParamGrads(kernel) => row_norm::param_grads(kernel, call),
            BuiltIn::GroupNormFactors(kernel) => group_norm::factors(kernel, call),
            BuiltIn::GroupNormGradFactors(kernel) => group_norm::grad_factors(kernel, call),
            BuiltIn::Softmax(kernel) => softmax::softmax(kernel, call),
            BuiltIn::LogSoftmax(kernel) => softmax::log_softmax(kernel, call),
            BuiltIn::CrossEntropy(kernel) => softmax::cross_entropy(kernel, call),
            BuiltIn::CrossEntropyBackward(kernel) => softmax::cross_entropy_backward(kernel, call),
            BuiltIn::CrossEntropyToGradient(kernel) => softmax::cross_entropy_to_gradient(kernel, call),
            BuiltIn::WeightedCrossEntropy(kernel) => cross_entropy::losses(kernel, call),
            BuiltIn::WeightedCrossEntropyToGradient(kernel) => cross_entropy::to_gradient(kernel, call),
            BuiltIn::CtcPaths(kernel) => ctc::paths(kernel, call),
            BuiltIn::CtcGradient(kernel) => ctc::gradient(kernel, call),
            BuiltIn::SelectRows(kernel) => lookup::select_rows(kernel, call),
            BuiltIn::AddRows(kernel) => lookup::add_rows(kernel, call),
            BuiltIn::FindNotFinite(kernel) => optimizer::find_not_finite(kernel, call),
            BuiltIn::UpdateWeights(kernel) => optimizer::update_weights(kernel, call),
            BuiltIn::UpdateByChain(kernel) => map::chain(&kernel.chain, call),
            BuiltIn::Random(kernel) => random::random(kernel, call),
            BuiltIn::RandomIntegers(kernel) => random::integers(kernel, call),
        }
    }

    /// NCCL's two kernels need the stream, which a `CudaCall` does not give. Any other brings its own code.
    fn dispatch_other(&self, kernel: &dyn Kernel, call: &CudaCall<'_>) -> Result<()> {
        let any: &dyn Any = kernel;
        if let Some(written) = any.downcast_ref::<Written>() {
            written.note(call, &self.stream, self.moves.load(Ordering::Relaxed)).map(drop)
        } else if let Some(collective) = any.downcast_ref::<Collective>() {
            collective.run(call, &self.stream, self.moves.load(Ordering::Relaxed))
        } else {
            kernel.cuda(call)
        }
    }

    fn attend(&self, job: &Job, kernel: &dyn Kernel, call: &CudaCall<'_>) -> Result<()> {
        if !tensor_attention::beats_cudnn(job, self.arch) && FusedAttention::suits(job, self.arch) {
            let mut fused = self.library(&self.attention, call, || FusedAttention::new(&self.stream))?;
            if let Some(done) = fused.run(job, kernel.workspace_bytes(), call, &self.stream).transpose() {
                return done;
            }
        }
        tensor_attention::run(job, call, self.arch)
    }

    /// Locks cuDNN or cuBLASLt for a call that it can serve on this card.
    fn library<'a, T>(
        &self,
        slot: &'a Mutex<Option<T>>,
        call: &CudaCall<'_>,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<MappedMutexGuard<'a, T>> {
        if !self.has_bf16() && call.inputs[0].dtype == DType::BF16 {
            return Err(Error::Unavailable(format!(
                "bf16 convolutions and matrix products need an Ampere card (sm_80) or later, and {} is sm_{}: use f16 or f32",
                self.name, self.arch
            )));
        }
        started(slot, start)
    }
}
