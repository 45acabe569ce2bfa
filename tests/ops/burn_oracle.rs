//! Values and gradients against those of Burn, which shares no code with our ops but the CPU's matrix product.

use burn_tensor::{
    Device as BurnDevice, IndexingUpdateOp, Int, TensorData, activation, module,
    ops::{AvgPoolOptions, ConvOptions as BurnConv, ConvTransposeOptions, MaxPoolOptions},
};
use ebbtide::{ConvOptions, DType, Device, Generator, Order, PoolOptions, Tensor, burn};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{failure::named, masks::assert_integers};

/// Burn's ranks are types, so everything here has four axes.
type Theirs = burn_tensor::Tensor<4>;

pub fn cases() -> Vec<Case> {
    cases![functions, operators_and_masks, reductions, indexing, layers]
}

const MAP: [usize; 4] = [2, 4, 5, 6];

fn compare<const N: usize>(
    name: &str,
    device: &Device,
    shapes: [[usize; 4]; N],
    ours: impl Fn([Tensor; N]) -> Tensor,
    theirs: impl Fn([Theirs; N]) -> Theirs,
) {
    let (generator, burn_device) = (&mut Generator::new(1), BurnDevice::flex().autodiff());
    let twin = |x: &Tensor| Theirs::from_data(burn::to_data(x).unwrap(), &burn_device);
    let agree = |what: &str, ours: &Tensor, theirs: Theirs| {
        named(format!("{name}, {what}"), || {
            assert_eq!(ours.dims(), theirs.dims());
            assert_close(ours, theirs.into_data().as_slice().unwrap(), tolerance(DType::F32));
        });
    };
    let inputs = shapes.map(|shape| Tensor::normal(shape, 0.0, 2.0, generator, device).tracked());
    let twins = inputs.each_ref().map(|x| twin(x).require_grad());
    let (output, expected) = (ours(inputs.clone()), theirs(twins.clone()));
    agree("the output", &output, expected.clone());

    let weights = Tensor::normal(output.shape(), 0.0, 1.0, generator, device);
    let expected = (expected * twin(&weights)).sum().backward();
    let gradients = output.backward_from(weights).unwrap();
    for (index, (x, twin)) in inputs.iter().zip(&twins).enumerate() {
        agree(&format!("gradient {index}"), gradients.of(x).unwrap(), twin.grad(&expected).unwrap());
    }
}

type Unary = (&'static str, fn(Tensor) -> Tensor, fn(Theirs) -> Theirs);

fn compare_each(device: &Device, ops: &[Unary]) {
    for (name, ours, theirs) in ops {
        compare(name, device, [MAP], |[x]| ours(x), |[x]| theirs(x));
    }
}

fn functions(device: &Device) {
    let ops: [Unary; 14] = [
        ("relu", Tensor::relu, activation::relu),
        ("sigmoid", Tensor::sigmoid, activation::sigmoid),
        ("tanh", Tensor::tanh, Theirs::tanh),
        ("gelu", Tensor::gelu, activation::gelu),
        ("gelu_tanh", Tensor::gelu_tanh, activation::gelu_approximate),
        ("silu", Tensor::silu, activation::silu),
        ("hardswish", Tensor::hardswish, activation::hard_swish),
        ("hardsigmoid", Tensor::hardsigmoid, |x| activation::hard_sigmoid(x, 1.0 / 6.0, 0.5)),
        ("sin", Tensor::sin, Theirs::sin),
        ("cos", Tensor::cos, Theirs::cos),
        ("exp", Tensor::exp, Theirs::exp),
        ("log and sqrt", |x| (x.abs() + 2.0).log().sqrt(), |x| (x.abs() + 2.0).log().sqrt()),
        ("powf", |x| x.abs().powf(1.7), |x| x.abs().powf_scalar(1.7)),
        ("clamp", |x| x.clamp(-1.0, 2.0), |x| x.clamp(-1.0, 2.0)),
    ];
    compare_each(device, &ops);
}

fn operators_and_masks(device: &Device) {
    let shapes = [MAP, [1, 4, 1, 6], [2, 1, 5, 1]];
    compare(
        "operators",
        device,
        shapes,
        |[a, b, c]| (a - b) * c.clone() / c.exp(),
        |[a, b, c]| (a - b) * c.clone() / c.exp(),
    );
    compare("maximum", device, [MAP; 3], |[a, b, c]| a.maximum(b).minimum(c), |[a, b, c]| a.max_pair(b).min_pair(c));
    compare(
        "masks",
        device,
        [MAP; 2],
        |[a, b]| (a.clone().gt(0.5) | !b.clone().le(a.clone())).if_else(a, b.clone().masked_fill(b.lt(-1), 7.0)),
        |[a, b]| {
            let mask = a.clone().greater_elem(0.5).bool_or(b.clone().lower_equal(a.clone()).bool_not());
            b.clone().mask_fill(b.lower_elem(-1), 7.0).mask_where(mask, a)
        },
    );
}

fn reductions(device: &Device) {
    let ops: [Unary; 7] = [
        ("sum", |x| x.sum_keep_axes([0, 2]), |x| x.sum_dim(0).sum_dim(2)),
        ("mean", |x| x.mean_keep_axes([1]), |x| x.mean_dim(1)),
        ("max", |x| x.max_keep_axes([1, 3]), |x| x.max_dim(1).max_dim(3)),
        ("min", |x| x.min_keep_axes([2]), |x| x.min_dim(2)),
        ("variance", |x| x.variance_keep_axes([2], 1), |x| x.var(2)),
        ("softmax", |x| x.softmax(1), |x| activation::softmax(x, 1)),
        ("log_softmax", |x| x.log_softmax(3), |x| activation::log_softmax(x, 3)),
    ];
    compare_each(device, &ops);
}

fn indexing(device: &Device) {
    let ops: [Unary; 4] = [
        ("sort", |x| x.sort(2, Order::Ascending).0, |x| x.sort(2)),
        ("top_k", |x| x.top_k(3, 2).0, |x| x.topk(2, 3)),
        ("views", |x| x.permute([2, 0, 3, 1]).narrow(0, 1, 3), |x| x.permute([2, 0, 3, 1]).narrow(0, 1, 3)),
        ("cat", |x| Tensor::cat([x.clone(), x.sin()], 1), |x| Theirs::cat(vec![x.clone(), x.sin()], 1)),
    ];
    compare_each(device, &ops);

    let shape = [2, 7, 5, 6];
    let indices = Tensor::random_integers(shape, 0..4, &mut Generator::new(2), device);
    let twin = |x: &Theirs| burn_tensor::Tensor::<4, Int>::from_data(burn::to_data(&indices).unwrap(), &x.device());
    compare("gather", device, [MAP], |[x]| x.gather(1, indices.clone()), |[x]| x.clone().gather(1, twin(&x)));
    compare(
        "scatter_add",
        device,
        [MAP, shape],
        |[x, values]| x.scatter_add(1, indices.clone(), values),
        |[x, values]| x.scatter(1, twin(&values), values, IndexingUpdateOp::Add),
    );

    let x = Tensor::normal(MAP, 0.0, 1.0, &mut Generator::new(3), device);
    let twin = Theirs::from_data(burn::to_data(&x).unwrap(), &BurnDevice::flex());
    let integers = |data: TensorData| data.try_into_vec_as::<i32>().unwrap();
    assert_integers(&x.clone().argmax(1), &integers(twin.clone().argmax(1).into_data()));
    assert_integers(&x.sort(3, Order::Descending).1, &integers(twin.argsort_descending(3).into_data()));
}

fn layers(device: &Device) {
    compare("matmul", device, [MAP, [1, 4, 6, 3]], |[a, b]| a.matmul(b), |[a, b]| a.matmul(b));
    let options = ConvOptions::new().stride(2).padding(1);
    compare(
        "conv2d",
        device,
        [MAP, [8, 4, 3, 3], [8, 1, 1, 1]],
        |[x, weight, bias]| x.conv2d(weight, Some(bias.flatten(0)), options),
        |[x, weight, bias]| {
            module::conv2d(x, weight, Some(bias.reshape([8])), BurnConv::new([2; 2], [1; 2], [1; 2], 1))
        },
    );
    let transposed = || ConvTransposeOptions::new([2; 2], [1; 2], [0; 2], [1; 2], 1);
    compare(
        "conv_transpose2d",
        device,
        [MAP, [4, 8, 3, 3]],
        |[x, weight]| x.conv_transpose2d(weight, None, options),
        |[x, weight]| module::conv_transpose2d(x, weight, None, transposed()),
    );
    let pools: [Unary; 2] = [
        ("max_pool2d", |x| x.max_pool2d(PoolOptions::new(2)), |x| module::max_pool2d(x, MaxPoolOptions::new([2; 2]))),
        ("avg_pool2d", |x| x.avg_pool2d(PoolOptions::new(2)), |x| module::avg_pool2d(x, AvgPoolOptions::new([2; 2]))),
    ];
    compare_each(device, &pools);
}
