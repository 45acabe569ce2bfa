use ebbtide_autograd::{Tensor, grad_check};

/// Panics unless [`grad_check`] passes.
#[track_caller]
pub fn check_gradients(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor) {
    if let Err(error) = grad_check(inputs, function) {
        panic!("{error}");
    }
}
