use std::ops::Range;

use crate::{Slots, Tensor};

/// Joins the parts' gradients, with zeros for those that have none.
pub(crate) fn split(gradients: Vec<Option<Tensor>>, axis: usize, ranges: &[Range<usize>], slots: &mut Slots<'_>) {
    let any = gradients.iter().flatten().next().expect("an entry runs only with a gradient").clone();
    let parts = gradients.into_iter().zip(ranges).map(|(gradient, range)| {
        let mut shape = any.shape();
        shape[axis] = range.len();
        gradient.unwrap_or_else(|| Tensor::zeros(shape, any.dtype(), any.device()))
    });
    slots.add(0, Tensor::cat(parts, axis));
}
