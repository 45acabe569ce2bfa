//! Gradients of gradients, op by op. scripts/second_order_fixtures.py writes PyTorch's.

use ebbtide::{Error, nn::Weights, op::TapeEntry, prelude::*};
use ebbtide_autograd::ConvEpilogue;
use ebbtide_testing::{Case, assert_close, cases, dry_without_host, relative_distance, tolerance};

use crate::support::{allocated, random, read};

pub fn cases() -> Vec<Case> {
    cases![
        each_op_gives_pytorchs_first_and_second_gradients,
        empty_batches_and_the_dry_device_give_the_shapes,
        a_gradient_has_a_gradient_again,
        dropout_keeps_its_mask,
        an_activation_has_a_gradient_and_the_graph_stays,
        any_other_op_is_an_error_that_names_its_line,
        mistakes_say_what_is_wrong,
    ]
}

const MOST_INPUTS: usize = 3;
type Op = fn([Tensor; MOST_INPUTS]) -> Tensor;

const OPS: [(&str, Op); 33] = [
    ("arithmetic", |[a, b, _]| {
        (a.clone() * b.clone() - a.clone() / 3.0 + 2.0 * b.clone()) / (b.clone() * b + 1.0)
            + 2.0 / (a.clone() * a + 1.0)
    }),
    ("smooth", |[x, y, z]| x.clone().exp() + x.clone().sigmoid() + x.tanh() + y.sin() * z.cos()),
    ("roots", |[x, y, z]| {
        let x = x + 2.0;
        x.clone().log() + x.clone().sqrt() + x.powf(1.5) + y.powf(2.0) + z.powf(1.0)
    }),
    ("rectifiers", |[x, y, z]| x.leaky_relu(0.2) + y.elu(1.5) + (z * 2.0).softplus()),
    ("rsqrt", |[x, ..]| (x + 1.5).rsqrt()),
    ("gelu", |[x, ..]| (x * 2.0).gelu()),
    ("gelu_tanh", |[x, ..]| (x * 2.0).gelu_tanh()),
    ("silu", |[x, ..]| (x * 2.0).silu()),
    ("kinks", |[x, y, z]| {
        x.clone().relu() + x.clone().abs() + x.clamp(-0.5, 0.5) + (y * 4.0).hardsigmoid() + (z * 4.0).hardswish()
    }),
    ("choices", |[a, b, _]| {
        a.clone().gt(0).if_else(a.clone(), b.clone()) + a.clone().maximum(b.clone()) * a.minimum(b * 0.5)
    }),
    ("views", |[x, y, z]| {
        Tensor::cat([x.transpose(0, 1).reshape([4, 6]).slice(1, 1..4), y.step_by(1, 2), z.chunk(1, 3).remove(1)], 1)
    }),
    ("pad", |[x, y, _]| x.pad([(0, 0), (1, 2)], 0.5) * y.pad([(0, 0), (3, 0)], 0.0)),
    ("statistics", |[x, y, z]| x.sum_keep_axes([1]) * y.mean([0]) + z.variance([0], 1)),
    ("matmul", |[a, b, _]| a.matmul(b)),
    ("tied", |[x, y, z]| x.matmul(y).linear(z, None)),
    ("linear", |[x, w, b]| x.linear(w, Some(b))),
    ("linear_relu", |[x, w, b]| x.linear_relu(w, Some(b))),
    ("conv", |[x, w, b]| x.conv2d(w, Some(b), ConvOptions::new().stride(2).padding(1))),
    ("sequence", |[x, w, _]| {
        x.conv1d(w, None, ConvOptions::new().stride(2).padding(1)).avg_pool1d(PoolOptions::new(2))
    }),
    ("volume", |[x, w, _]| x.conv3d(w, None, ConvOptions::new().padding(1)).instance_norm(None, None, 1e-5)),
    ("grouped", |[x, w, _]| x.conv2d(w, None, ConvOptions::new().dilation(2).groups(2))),
    ("depthwise", |[x, w, _]| x.conv2d(w, None, ConvOptions::new().padding(1).groups(4))),
    ("residual", |[x, w, _]| {
        let epilogue = ConvEpilogue { residual: Some(x.clone()), relu: true, ..ConvEpilogue::default() };
        x.conv2d_fused(w, ConvOptions::new(), epilogue)
    }),
    ("transposed", |[x, w, b]| x.conv_transpose2d(w, Some(b), ConvOptions::new().stride(2).padding(1))),
    ("pooling", |[x, y, _]| x.avg_pool2d(PoolOptions::new(3).stride(2).padding(1)) * y.adaptive_avg_pool2d(3)),
    ("resizing", |[x, y, _]| x.upsample_nearest([7, 8]) * y.upsample_bilinear([7, 8], false)),
    ("layer_norm", |[x, w, b]| x.layer_norm(w, Some(b), 1e-5)),
    ("rms_norm", |[x, w, _]| x.rms_norm(w, 1e-5)),
    ("group_norm", |[x, w, b]| x.group_norm(2, w, Some(b), 1e-5)),
    ("batch_norm", |inputs| batch_norm(inputs, false, false)),
    ("batch_norm_relu", |inputs| batch_norm(inputs, false, true)),
    ("batch_norm_residual", |inputs| batch_norm(inputs, true, true)),
    ("fixed_norm", |[x, w, b]| x.scale_channels(w.cast(DType::F32), b.cast(DType::F32))),
];

fn batch_norm([x, weight, bias]: [Tensor; MOST_INPUTS], has_residual: bool, relu: bool) -> Tensor {
    let residual = has_residual.then(|| x.clone());
    let [y, ..] = x.normalize_batch([weight, bias].map(|vector| vector.cast(DType::F32)), 1e-5, residual, relu);
    y
}

fn fixture() -> Weights {
    Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tape/fixtures/second_order.safetensors")).unwrap()
}

/// With gaps between the elements.
fn inputs_of(op: &str, file: &Weights, dtype: DType, device: &Device) -> Vec<Tensor> {
    let input = |index| {
        let name = format!("{op}.input.{index}");
        let (shape, values) = (file.shape(&name)?, file.floats(&name).unwrap());
        let spaced = Vec::from_iter(values.iter().flat_map(|&value| [value, f32::NAN]));
        Some(Tensor::from_slice(&spaced, [spaced.len()], device).cast(dtype).step_by(0, 2).reshape(shape).tracked())
    };
    (0..MOST_INPUTS).map_while(input).collect()
}

/// The inputs' gradients, and the gradients of the sum of their squares. An op of fewer inputs gets its first again.
fn first_and_second(op: Op, inputs: &[Tensor]) -> [Vec<Tensor>; 2] {
    let y = op([0, 1, 2].map(|index| inputs.get(index).unwrap_or(&inputs[0]).clone()));
    // Each output gets a phase of its own. A norm would cancel a gradient that is nearly constant, and leave its rounding.
    let phases = Tensor::arange(0..y.count() as i32, DType::F32, y.device()).reshape(y.shape());
    let first = (y.cast(DType::F32) * 0.25 + phases).sin().sum_all().grads(inputs).unwrap();
    let squares = first.iter().map(|gradient| gradient.clone().cast(DType::F32).powf(2.0).sum_all());
    let second = squares.reduce(|total, term| total + term).unwrap().backward().unwrap();
    [first, inputs.iter().map(|input| second.of(input).unwrap().clone()).collect()]
}

fn each_op_gives_pytorchs_first_and_second_gradients(device: &Device) {
    let (file, mut failures) = (fixture(), Vec::new());
    for ((name, op), dtype) in
        OPS.into_iter().flat_map(|op| [DType::F32, DType::BF16, DType::F16].map(|dtype| (op, dtype)))
    {
        let inputs = inputs_of(name, &file, dtype, device);
        for (kind, gradients) in ["first", "second"].into_iter().zip(first_and_second(op, &inputs)) {
            for (index, gradient) in gradients.iter().enumerate() {
                assert_eq!((gradient.shape(), gradient.dtype()), (inputs[index].shape(), dtype), "{name}");
                let distance =
                    relative_distance(&read(gradient), &file.floats(&format!("{name}.{kind}.{index}")).unwrap());
                // The roundings of forward and of both backward passes add up.
                if distance.is_nan() || distance > 3.0 * f64::from(tolerance(dtype)) {
                    failures.push(format!(
                        "the {kind} gradient of input {index} of {name} in {dtype} is off by {distance}"
                    ));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn empty_batches_and_the_dry_device_give_the_shapes(device: &Device) {
    let (file, dry) = (fixture(), dry_without_host());
    for (name, op) in OPS {
        let inputs = inputs_of(name, &file, DType::BF16, &dry);
        let [_, second] = first_and_second(op, &inputs);
        assert!(second.iter().zip(&inputs).all(|(gradient, input)| gradient.shape() == input.shape()), "{name}");
        if ["smooth", "linear", "conv", "transposed", "layer_norm", "group_norm"].contains(&name) {
            let mut inputs = inputs_of(name, &file, DType::F32, device);
            inputs[0] = inputs[0].clone().detach().narrow(0, 0, 0).tracked();
            for (gradient, input) in first_and_second(op, &inputs)[1].iter().zip(&inputs) {
                assert_eq!(read(gradient), vec![0.0; input.count()], "{name}");
            }
        }
    }
    assert_eq!(allocated(&dry), 0);
}

fn a_gradient_has_a_gradient_again(device: &Device) {
    let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], device).tracked();
    let mut y = x.clone().powf(3.0) * x.clone();
    for expected in [[4.0, 32.0], [12.0, 48.0], [24.0, 48.0], [24.0, 24.0]] {
        y = y.sum_all().grad(&x).unwrap();
        assert_close(&y, &expected, tolerance(DType::F32));
    }
}

fn dropout_keeps_its_mask(device: &Device) {
    let x = Tensor::ones([64], DType::F32, device).tracked();
    let y = x.clone().dropout(0.5, &mut Generator::new(0));
    let slope = (y.clone() * y.clone()).sum_all().grad(&x).unwrap();
    assert_eq!(read(slope.sum_all().backward().unwrap().of(&x).unwrap()), read(&(y * 4.0)));
}

fn an_activation_has_a_gradient_and_the_graph_stays(device: &Device) {
    let weight = Param::new(Tensor::from_slice(&[1.0_f32, 2.0], [2], device));
    // The sort has no second-order rule, but it is not between the two.
    let hidden = (weight.tensor() * 3.0).sort(0, Order::Ascending).0;
    let loss = (hidden.clone() * hidden.clone()).sum_all();
    let slope = loss.grad(&hidden).unwrap();
    assert_eq!(read(&slope), [6.0, 12.0]);
    assert!(!no_grad(|| loss.grad(&hidden)).unwrap().is_tracked());
    assert_eq!(read((loss + slope.sum_all()).backward().unwrap().get(&weight).unwrap()), [24.0, 42.0]);
}

fn any_other_op_is_an_error_that_names_its_line(device: &Device) {
    let x = random([1, 2, 2, 2], 0, device).tracked();
    let own_op = |x: Tensor| TapeEntry::new([&x]).record(x.detach(), |dy, slots| slots.add(0, dy));
    let refused = [
        (line!(), x.clone().max_pool2d(PoolOptions::new(2))),
        (line!(), x.clone().attention(x.clone(), x.clone(), AttentionOptions::new())),
        (line!(), x.clone().softmax(1)),
        (line!() - 5, own_op(x.clone())),
    ];
    for (line, y) in refused {
        let loss = y.tanh().sum_all();
        let Err(Error::NoSecondOrder(place)) = loss.grad(&x) else { panic!("line {line} gave no such error") };
        assert_eq!(place, format!("{}:{line}", file!()));
        assert!(loss.backward().unwrap().of(&x).is_some());
    }
}

fn mistakes_say_what_is_wrong(device: &Device) {
    let [x, other] = [0, 1].map(|seed| random([2], seed, device).tracked());
    let loss = x.clone().tanh().sum_all();
    assert!(loss.grad(&other).unwrap_err().to_string().contains("was not computed from f32[2]"));
    assert!(loss.grad(&other.detach()).unwrap_err().to_string().contains("is not tracked"));
    assert!(matches!(loss.clone().detach().grad(&x), Err(Error::NotTracked)));
    let gradients = loss.clone().backward().unwrap();
    assert!(matches!(loss.grad(&x), Err(Error::GraphConsumed)));
    let penalty = (gradients.of(&x).unwrap().clone() * x.clone()).sum_all();
    assert!(matches!(penalty.grad(&x), Err(Error::GradientInLoss)));
}
