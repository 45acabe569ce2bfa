//! The CPU's code for each built-in kernel.

use ebbtide_device::{HostInput, HostOutput, Kernel, Result, kernels::BuiltIn};

use crate::{
    attention, conv, cross_entropy, ctc, group_norm, map, matmul, norm, number::with_float, optimizer, order, pool,
    random, recurrent, resize, row_norm, rows, signs, softmax, sum,
};

pub fn run(kernel: &dyn Kernel, inputs: &[HostInput], outputs: &mut [HostOutput]) -> Result<()> {
    let Some(built_in) = BuiltIn::of(kernel) else { return kernel.cpu(inputs, outputs) };
    // Runs a function that is generic over the float type of the first input.
    macro_rules! float {
        ($module:ident::$function:ident, $kernel:ident) => {
            with_float!(inputs[0].dtype, T => $module::$function::<T>($kernel, inputs, outputs))
        };
    }
    match built_in {
        BuiltIn::Map(kernel) => map::map(kernel, inputs, outputs),
        BuiltIn::Chain(kernel) => map::chain(kernel, inputs, outputs),
        BuiltIn::Gather(kernel) => map::gather(kernel, inputs, outputs),
        BuiltIn::ScatterAdd(kernel) => map::scatter_add(kernel, inputs, outputs),
        BuiltIn::Reduce(kernel) => order::reduce(kernel, inputs, outputs),
        BuiltIn::Sort(kernel) => order::sort(kernel, inputs, outputs),
        BuiltIn::Scan(kernel) => crate::scan::scan(kernel, inputs, outputs),
        BuiltIn::PackSigns(kernel) => float!(signs::pack, kernel),
        BuiltIn::ApplySigns(kernel) => signs::apply(kernel, inputs, outputs),
        BuiltIn::RecurrentForward(kernel) => float!(recurrent::forward, kernel),
        BuiltIn::RecurrentBackward(kernel) => float!(recurrent::backward, kernel),
        BuiltIn::MatMul(kernel) => matmul::matmul(kernel, inputs, outputs),
        BuiltIn::Sum(kernel) => float!(sum::sum, kernel),
        BuiltIn::AttentionForward(kernel) => float!(attention::forward, kernel),
        BuiltIn::AttentionBackward(kernel) => float!(attention::backward, kernel),
        BuiltIn::AttentionBiasGrad(kernel) => float!(attention::bias_grad, kernel),
        BuiltIn::ConvForward(kernel) => float!(conv::forward, kernel),
        BuiltIn::ConvDataGrad(kernel) => float!(conv::data_grad, kernel),
        BuiltIn::ConvWeightGrad(kernel) => float!(conv::weight_grad, kernel),
        BuiltIn::ChannelMoments(kernel) => float!(norm::moments, kernel),
        BuiltIn::RunningMoments(kernel) => norm::running_moments(kernel, inputs, outputs),
        BuiltIn::FoldNorm(kernel) => norm::fold(kernel, inputs, outputs),
        BuiltIn::Normalize(kernel) => float!(norm::normalize, kernel),
        BuiltIn::NormParamGrads(kernel) => float!(norm::param_grads, kernel),
        BuiltIn::ReluAndNormParamGrads(kernel) => float!(norm::relu_and_param_grads, kernel),
        BuiltIn::NormInputGrad(kernel) => float!(norm::input_grad, kernel),
        BuiltIn::MaxPool(kernel) => float!(pool::max, kernel),
        BuiltIn::MaxPoolBackward(kernel) => float!(pool::max_backward, kernel),
        BuiltIn::AvgPool(kernel) => float!(pool::average, kernel),
        BuiltIn::AvgPoolBackward(kernel) => float!(pool::average_backward, kernel),
        BuiltIn::UpsampleNearest(kernel) => float!(pool::upsample, kernel),
        BuiltIn::UpsampleNearestBackward(kernel) => float!(pool::upsample_backward, kernel),
        BuiltIn::Resize(kernel) => float!(resize::forward, kernel),
        BuiltIn::ResizeBackward(kernel) => float!(resize::backward, kernel),
        BuiltIn::AdaptiveMaxPool(kernel) => float!(resize::max, kernel),
        BuiltIn::AdaptiveMaxPoolBackward(kernel) => float!(resize::max_backward, kernel),
        BuiltIn::RowNorm(kernel) => float!(row_norm::forward, kernel),
        BuiltIn::RowNormBackward(kernel) => float!(row_norm::backward, kernel),
        BuiltIn::RowNormParamGrads(kernel) => float!(row_norm::param_grads, kernel),
        BuiltIn::GroupNormFactors(kernel) => float!(group_norm::factors, kernel),
        BuiltIn::GroupNormGradFactors(kernel) => float!(group_norm::grad_factors, kernel),
        BuiltIn::Softmax(kernel) => float!(softmax::softmax, kernel),
        BuiltIn::LogSoftmax(kernel) => float!(softmax::log_softmax, kernel),
        BuiltIn::CrossEntropy(kernel) => float!(softmax::cross_entropy, kernel),
        BuiltIn::CrossEntropyBackward(kernel) => softmax::cross_entropy_backward(kernel, inputs, outputs),
        BuiltIn::CrossEntropyToGradient(kernel) => softmax::cross_entropy_to_gradient(kernel, inputs, outputs),
        BuiltIn::WeightedCrossEntropy(kernel) => float!(cross_entropy::losses, kernel),
        BuiltIn::WeightedCrossEntropyToGradient(kernel) => cross_entropy::to_gradient(kernel, inputs, outputs),
        BuiltIn::CtcPaths(kernel) => float!(ctc::paths, kernel),
        BuiltIn::CtcGradient(kernel) => float!(ctc::gradient, kernel),
        BuiltIn::SelectRows(kernel) => rows::select(kernel, inputs, outputs),
        BuiltIn::AddRows(kernel) => float!(rows::add, kernel),
        BuiltIn::FindNotFinite(kernel) => optimizer::find_not_finite(kernel, inputs, outputs),
        BuiltIn::UpdateWeights(kernel) => optimizer::update_weights(kernel, inputs, outputs),
        BuiltIn::UpdateByChain(kernel) => map::chain(&kernel.chain, inputs, outputs),
        BuiltIn::Random(kernel) => random::random(kernel, inputs, outputs),
        BuiltIn::RandomIntegers(kernel) => random::integers(kernel, inputs, outputs),
    }
    Ok(())
}
