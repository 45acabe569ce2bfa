//! Holds a backward rule to finite differences.

use ebbtide_device::{DType, Error, Result, Shape, bf16};

use crate::{Generator, Tensor, no_grad};

const STEP: f32 = 1.0 / 256.0;
const PROBES: usize = 24;
const TOLERANCE: f32 = 5e-3;

/// Checks the gradients that backward gives for `function` against central differences.
///
/// It probes up to 24 elements of each input, with a step of 1/256. Each must agree within 0.5% of the largest
/// difference found for that input. So choose a few hundred values near 1 in size, further than the step from any
/// kink, and on a GPU turn TF32 off. The inputs and the output must be `f32`, and `function` must give the same
/// output each time: let it capture integer operands, and clone a generator inside it.
///
/// # Errors
/// [`Error::Invalid`] names the input and the element that disagree most, or an input that got no gradient. A NaN or
/// an infinity never agrees. Errors of the device and of backward are passed on.
#[track_caller]
pub fn grad_check(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor) -> Result<()> {
    for (index, input) in inputs.iter().enumerate() {
        assert!(input.dtype() == DType::F32, "grad_check needs f32 inputs, got {input:?} as input {index}");
    }
    let tracked: Vec<_> = inputs.iter().map(|input| input.clone().detach().tracked()).collect();
    let output = function(&tracked);
    assert!(output.dtype() == DType::F32, "grad_check needs an f32 output, got {output:?}");
    let weights = uneven_weights(output.count());
    let gradient = Tensor::from_slice(&weights, output.shape(), output.device());
    let gradients = output.backward_from(gradient)?;

    for (index, input) in tracked.iter().enumerate() {
        let missing = || Error::invalid(format!("grad_check: input {index}, {input:?}, got no gradient"));
        let (actual, values) = (gradients.of(input).ok_or_else(missing)?.to_vec::<f32>()?, input.to_vec::<f32>()?);
        let weighted_output = |element: usize, value: f32| -> Result<f64> {
            let (mut values, mut inputs) = (values.clone(), inputs.to_vec());
            values[element] = value;
            inputs[index] = Tensor::from_slice(&values, input.shape(), input.device());
            let output = no_grad(|| function(&inputs)).to_vec::<f32>()?;
            Ok(output.iter().zip(&weights).map(|(&value, &weight)| f64::from(value) * f64::from(weight)).sum())
        };
        let probe = |element: usize| {
            let (above, below) = (values[element] + STEP, values[element] - STEP);
            let rise = weighted_output(element, above)? - weighted_output(element, below)?;
            Ok((element, rise as f32 / (above - below)))
        };
        let slopes = elements_to_probe(&actual).map(probe).collect::<Result<Vec<_>>>()?;

        let sizes = slopes.iter().map(|(_, slope)| slope.abs());
        let allowed = TOLERANCE * sizes.filter(|size| size.is_finite()).fold(0.0, f32::max);
        let gap = |&(element, slope): &(usize, f32)| (actual[element] - slope).abs();
        let wrong = slopes.into_iter().filter(|probe| gap(probe).is_nan() || gap(probe) > allowed);
        if let Some((element, slope)) = wrong.max_by(|a, b| gap(a).total_cmp(&gap(b))) {
            return Err(Error::invalid(format!(
                "grad_check: input {index} at {:?} has the gradient {}, but finite differences give {slope} \
                 (they may differ by {allowed})",
                position_in(input.shape(), element),
                actual[element],
            )));
        }
    }
    Ok(())
}

/// From -1 to 1, so that a gradient that lands on the wrong element shows. Their few digits add no rounding.
fn uneven_weights(count: usize) -> Vec<f32> {
    let mut generator = Generator::new(77);
    (0..count).map(|_| bf16::from_f32((generator.next_u64() >> 40) as f32 / 8_388_608.0 - 1.0).to_f32()).collect()
}

/// Half go where the gradient is largest, so that a sparse one is not probed at zeros alone. The rest are spread out.
fn elements_to_probe(gradient: &[f32]) -> impl Iterator<Item = usize> {
    let mut by_size: Vec<_> = (0..gradient.len()).collect();
    by_size.sort_by(|&a, &b| gradient[b].abs().total_cmp(&gradient[a].abs()));
    let spread = (0..gradient.len()).step_by(gradient.len().div_ceil(PROBES / 2) | 1);
    by_size.into_iter().take(PROBES / 2).chain(spread)
}

fn position_in(mut shape: Shape, mut element: usize) -> Shape {
    for size in shape.iter_mut().rev() {
        (*size, element) = (element % *size, element / *size);
    }
    shape
}
