use ebbtide_autograd::{Tensor, no_grad};

use crate::{assert_values_close, random_values};

const STEP: f32 = 1.0 / 256.0;
const PROBES: usize = 24;
const TOLERANCE: f32 = 5e-3;

/// Checks the gradient of each `f32` input against central differences, at up to 24 of its elements.
/// The inputs must stay 1/256 away from the function's kinks.
#[track_caller]
pub fn check_gradients(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor) {
    let read = |tensor: &Tensor| tensor.to_vec::<f32>().expect("the tensor reads");
    let tracked: Vec<_> = inputs.iter().map(|input| input.clone().tracked()).collect();
    let output = function(&tracked);
    // Uneven weights, so that a gradient that lands on the wrong element shows.
    let weights = random_values(output.count(), 77);
    let gradient = Tensor::from_slice(&weights, output.shape(), output.device());
    let gradients = output.backward_from(gradient).expect("backward runs");

    for (index, input) in tracked.iter().enumerate() {
        let values = read(input);
        let weighted_output = |element: usize, step: f32| {
            let (mut values, mut inputs) = (values.clone(), inputs.to_vec());
            values[element] += step;
            inputs[index] = Tensor::from_slice(&values, input.shape(), input.device());
            let output = read(&no_grad(|| function(&inputs)));
            output.iter().zip(&weights).map(|(&value, &weight)| f64::from(value) * f64::from(weight)).sum::<f64>()
        };
        let Some(actual) = gradients.of(input).map(read) else { panic!("input {index} got no gradient") };
        // Half of the probes go where the gradient is largest, so that a sparse one is not probed at zeros alone.
        let mut by_size: Vec<_> = (0..values.len()).collect();
        by_size.sort_by(|&a, &b| actual[b].abs().total_cmp(&actual[a].abs()));
        let spread = (0..values.len()).step_by(values.len().div_ceil(PROBES / 2) | 1);
        let probes: Vec<_> = by_size.into_iter().take(PROBES / 2).chain(spread).collect();
        let slope = |&i: &usize| (weighted_output(i, STEP) - weighted_output(i, -STEP)) as f32 / (2.0 * STEP);
        let expected: Vec<_> = probes.iter().map(slope).collect();
        assert_values_close(&probes.iter().map(|&i| actual[i]).collect::<Vec<_>>(), &expected, TOLERANCE);
    }
}
