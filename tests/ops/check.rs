//! Holds an op to its reference, in each dtype and layout.

use ebbtide::{DType, Device, Tensor, f16};
use ebbtide_testing::{assert_values_close, check_gradients, random_values, tolerance};

use crate::{
    failure::{attempt, named},
    input::{FLOATS, Input, Lie, Role},
    reference::{Array, Real},
};

/// Past this many elements, only the two layouts of a real network are tried.
const MAX_FOR_ALL_LAYOUTS: usize = 50_000;
/// Past this many, rounding in long sums swamps a finite difference.
const MAX_FOR_DIFFERENCES: usize = 2_000;
/// Nearer to a ReLU's kink than this, rounding may decide the side.
const KINK_MARGIN: f64 = 0.125;
const MAX_FAILURES_SHOWN: usize = 5;

#[must_use]
pub struct Check {
    name: String,
    inputs: Vec<Input>,
    output_dtype: Option<DType>,
    least_tolerance: f32,
    rounds_within: bool,
    keeps_f32: bool,
    relu: bool,
    has_gradients: bool,
    is_smooth: bool,
}

/// What the reference says.
struct Expected {
    inputs: Vec<Vec<f32>>,
    shape: Vec<usize>,
    output: Vec<f32>,
    output_gradient: Vec<f32>,
    gradients: Vec<Vec<f32>>,
    /// 0 for outputs at a kink, and otherwise 1.
    mask: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    /// Untracked and by value, so the op may overwrite its inputs.
    Consumed,
    Tracked,
    /// The op runs twice, so its second backward rule finds partial gradients to add into.
    Twice,
    /// Only this input is tracked.
    Only(usize),
}

#[derive(Debug)]
struct Trial {
    dtype: DType,
    weights: DType,
    usage: Use,
    /// One for each input, and then the output's gradient.
    lies: Vec<Lie>,
}

impl Check {
    pub fn new(name: impl Into<String>, inputs: impl IntoIterator<Item = Input>) -> Self {
        let (name, inputs) = (name.into(), inputs.into_iter().collect());
        Self {
            name,
            inputs,
            output_dtype: None,
            least_tolerance: 0.0,
            rounds_within: false,
            keeps_f32: false,
            relu: false,
            has_gradients: true,
            is_smooth: true,
        }
    }

    /// For an output whose dtype is not that of the activations.
    pub fn gives(self, dtype: DType) -> Self {
        Self { output_dtype: Some(dtype), ..self }
    }

    /// The op rounds to fewer digits than its dtype has.
    pub fn rounds_to(self, least_tolerance: f32) -> Self {
        Self { least_tolerance, is_smooth: false, ..self }
    }

    /// Its output comes from values that it has rounded to the activations' dtype.
    pub fn rounds_within(self) -> Self {
        Self { rounds_within: true, ..self }
    }

    /// Its output has the range and the digits of `f32`, whatever its dtype.
    pub fn keeps_f32(self) -> Self {
        Self { keeps_f32: true, ..self }
    }

    /// The op ends in a ReLU, which its reference leaves out.
    pub fn then_relu(self, relu: bool) -> Self {
        Self { relu, ..self }
    }

    pub fn off_the_tape(self) -> Self {
        Self { has_gradients: false, ..self }
    }

    /// The inputs lie where finite differences say nothing. The reference's gradients still hold.
    pub fn without_differences(self) -> Self {
        Self { is_smooth: false, ..self }
    }

    /// Runs every trial before it reports, since the pattern of failures points to the kernel at fault.
    #[track_caller]
    pub fn run(self, device: &Device, op: impl Fn(Vec<Tensor>) -> Tensor, reference: impl Fn(&[Array]) -> Array) {
        self.hold_to(&self.expect(reference), device, op);
    }

    /// Like `run`, against values that another program gave: the output, its gradient, and each input's gradient.
    #[track_caller]
    pub fn run_recorded(
        self,
        device: &Device,
        op: impl Fn(Vec<Tensor>) -> Tensor,
        shape: Vec<usize>,
        [output, output_gradient]: [Vec<f32>; 2],
        gradients: Vec<Vec<f32>>,
    ) {
        let inputs = self.inputs.iter().zip(1..).map(|(input, seed)| input.values(seed)).collect();
        let mask = vec![1.0; output.len()];
        self.hold_to(&Expected { inputs, shape, output, output_gradient, gradients, mask }, device, op);
    }

    #[track_caller]
    fn hold_to(&self, expected: &Expected, device: &Device, op: impl Fn(Vec<Tensor>) -> Tensor) {
        let size = self.inputs.iter().map(Input::count).chain([expected.output.len()]).max().unwrap();
        let trials = self.trials(size);
        let run = |trial| attempt(&format!("{trial:?}"), || self.run_trial(trial, expected, device, &op));
        let mut failures: Vec<_> = trials.iter().filter_map(run).collect();
        if self.has_gradients && self.is_smooth && size <= MAX_FOR_DIFFERENCES {
            failures.extend(attempt("finite differences in f32", || {
                let upload = |values: &[f32], shape: &[usize]| Tensor::from_slice(values, shape, device);
                let inputs = self.inputs.iter().zip(&expected.inputs).map(|(input, x)| upload(x, &input.shape));
                let mask = upload(&expected.mask, &expected.shape);
                check_gradients(&inputs.collect::<Vec<_>>(), |inputs| op(inputs.to_vec()) * mask.clone());
            }));
        }
        let (name, shapes) = (&self.name, self.inputs.iter().map(|input| &input.shape).collect::<Vec<_>>());
        let (failed, step) = (failures.len(), failures.len().div_ceil(MAX_FAILURES_SHOWN).max(1));
        let shown = failures.into_iter().step_by(step).collect::<Vec<_>>().join("\n  ");
        assert!(
            failed == 0,
            "{name} of {shapes:?} on {device:?} fails {failed} of {} trials:\n  {shown}",
            trials.len()
        );
    }

    fn expect(&self, reference: impl Fn(&[Array]) -> Array) -> Expected {
        let inputs: Vec<_> = self.inputs.iter().zip(1..).map(|(input, seed)| input.values(seed)).collect();
        let arrays: Vec<_> = self.inputs.iter().zip(&inputs).map(|(input, x)| Array::new(&input.shape, x)).collect();
        let mut output = reference(&arrays);
        let is_clear = |real: &Real| !self.relu || real.value.abs() > KINK_MARGIN;
        let mask: Vec<_> = output.values.iter().map(|real| f32::from(is_clear(real))).collect();
        if self.relu {
            output = output.map(Real::relu);
        }
        let output_gradient: Vec<_> = random_values(mask.len(), 99).iter().zip(&mask).map(|(a, b)| a * b).collect();
        let (shape, values) = (output.shape.clone(), output.to_f32());
        let gradients = output.gradients(&output_gradient, &arrays);
        Expected { inputs, shape, output: values, output_gradient, gradients, mask }
    }

    fn trials(&self, size: usize) -> Vec<Trial> {
        let (operands, is_small) = (self.inputs.len() + 1, size <= MAX_FOR_ALL_LAYOUTS);
        let alike = |lie: &Lie| vec![*lie; operands];
        let mixed = |first: usize| Lie::ALL.into_iter().cycle().skip(first).take(operands).collect();
        let layouts: Vec<_> = if is_small {
            Lie::ALL.iter().map(alike).chain((0..3).map(mixed)).collect()
        } else {
            [Lie::ChannelsLast, Lie::RowMajor].iter().map(alike).collect()
        };
        let mut trials = Vec::new();
        for dtype in FLOATS {
            for (index, lies) in layouts.iter().enumerate() {
                let mut uses = vec![Use::Consumed];
                if self.has_gradients {
                    uses.extend([Use::Tracked].into_iter().chain(is_small.then_some(Use::Twice)));
                    uses.extend((0..self.inputs.len()).filter(|_| index == 0 && operands > 2).map(Use::Only));
                }
                let weights = if index % 2 == 0 { DType::F32 } else { dtype };
                trials.extend(uses.into_iter().map(|usage| Trial { dtype, weights, usage, lies: lies.clone() }));
            }
        }
        trials
    }

    fn run_trial(&self, trial: &Trial, expected: &Expected, device: &Device, op: impl Fn(Vec<Tensor>) -> Tensor) {
        let Trial { dtype, weights, usage, ref lies } = *trial;
        let upload = |(index, input): (usize, &Input)| {
            let dtype = match input.role {
                Role::Activation => dtype,
                Role::Weight => weights,
                Role::AlwaysF32 => DType::F32,
            };
            let tensor = lies[index].floats(&expected.inputs[index], &input.shape, dtype, device);
            if [Use::Tracked, Use::Twice, Use::Only(index)].contains(&usage) { tensor.tracked() } else { tensor }
        };
        let compare = |what: &str, actual: &Tensor, expected: &[f32], dtype: DType| {
            let tolerance = tolerance(dtype).max(self.least_tolerance);
            let overflows = |value: f32| dtype == DType::F16 && f16::from_f32(value).is_infinite();
            let expected = Vec::from_iter(expected.iter().map(|&v| if overflows(v) { v * f32::INFINITY } else { v }));
            named(what, || assert_values_close(&actual.to_vec().unwrap(), &expected, tolerance));
        };
        let mut inputs: Vec<_> = self.inputs.iter().enumerate().map(upload).collect();
        let mut output = op(if usage == Use::Consumed { std::mem::take(&mut inputs) } else { inputs.clone() });
        let output_dtype = self.output_dtype.unwrap_or(dtype);
        assert_eq!((&output.shape()[..], output.dtype()), (&expected.shape[..], output_dtype), "the output");
        let stored = if self.keeps_f32 { DType::F32 } else { output_dtype };
        compare("the output", &output, &expected.output, if self.rounds_within { dtype } else { stored });
        if usage == Use::Consumed {
            return assert!(!output.is_tracked(), "untracked inputs gave a tracked output");
        }

        let uses = if usage == Use::Twice { 2.0 } else { 1.0 };
        if usage == Use::Twice {
            output = output + op(inputs.clone());
        }
        let gradient = lies[inputs.len()].floats(&expected.output_gradient, &expected.shape, output_dtype, device);
        let gradients = output.backward_from(gradient).unwrap();
        assert_eq!(gradients.len(), inputs.iter().filter(|input| input.is_tracked()).count(), "gradients");
        for (index, input) in inputs.iter().enumerate() {
            assert!(input.to_vec::<f32>().unwrap() == expected.inputs[index], "input {index} was overwritten");
            let Some(gradient) = gradients.of(input) else { continue };
            assert_eq!((gradient.shape(), gradient.dtype()), (input.shape(), input.dtype()), "gradient {index}");
            let expected: Vec<_> = expected.gradients[index].iter().map(|value| value * uses).collect();
            compare(&format!("the gradient of input {index}"), gradient, &expected, dtype);
        }
    }
}

/// A check's inputs, for an op to take apart.
pub fn split<const N: usize>(inputs: Vec<Tensor>) -> [Tensor; N] {
    inputs.try_into().unwrap()
}

/// The input of an op that has one.
pub fn only(inputs: Vec<Tensor>) -> Tensor {
    let [input] = split(inputs);
    input
}

/// Equal values, where a NaN equals a NaN.
#[track_caller]
pub fn assert_exactly(label: &str, actual: &Tensor, expected: &[f32]) {
    named(format!("{label}, {actual:?}"), || assert_values_close(&actual.to_vec().unwrap(), expected, 0.0));
}
