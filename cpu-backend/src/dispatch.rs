//! Finds a kernel's code by its type.

use std::any::Any;

use ebbtide_device::{HostInput, HostOutput, Kernel, Result};

use crate::{
    attention, conv, map, matmul, norm, number::with_float, optimizer, order, pool, random, resize, rows, sample_norm,
    softmax, sum,
};

pub fn run(kernel: &dyn Kernel, inputs: &[HostInput], outputs: &mut [HostOutput]) -> Result<()> {
    let any: &dyn Any = kernel;
    // Each function names its kernel's type in its first parameter. `T` is the float type of the first input.
    macro_rules! try_each {
        ($($function:expr),* $(,)?) => {$(
            if let Some(kernel) = any.downcast_ref() {
                $function(kernel, inputs, outputs);
                return Ok(());
            }
        )*};
    }
    macro_rules! float {
        ($module:ident::$function:ident) => {
            |settings, inputs: &[HostInput], outputs: &mut [HostOutput]| {
                with_float!(inputs[0].dtype, T => $module::$function::<T>(settings, inputs, outputs))
            }
        };
    }
    try_each!(
        map::map,
        map::gather,
        map::scatter_add,
        order::reduce,
        order::sort,
        matmul::matmul,
        float!(sum::sum),
        float!(attention::forward),
        float!(attention::backward),
        float!(conv::forward),
        float!(conv::data_grad),
        float!(conv::weight_grad),
        float!(norm::moments),
        norm::running_moments,
        norm::fold,
        float!(norm::normalize),
        float!(norm::param_grads),
        float!(norm::input_grad),
        float!(pool::max),
        float!(pool::max_backward),
        float!(pool::average),
        float!(pool::average_backward),
        float!(pool::upsample),
        float!(pool::upsample_backward),
        float!(resize::forward),
        float!(resize::backward),
        float!(resize::max),
        float!(resize::max_backward),
        float!(sample_norm::row_norm),
        float!(sample_norm::input_grad),
        float!(sample_norm::param_grads),
        float!(sample_norm::group_sums),
        float!(softmax::softmax),
        float!(softmax::log_softmax),
        float!(softmax::cross_entropy),
        softmax::cross_entropy_backward,
        softmax::cross_entropy_to_gradient,
        rows::select,
        float!(rows::add),
        optimizer::find_not_finite,
        optimizer::sgd,
        optimizer::adamw,
        random::random,
        random::integers,
    );
    kernel.cpu(inputs, outputs)
}
