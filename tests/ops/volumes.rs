//! Ops on sequences and volumes, against what `scripts/volume_fixtures.py` recorded of PyTorch under the same names.

use std::sync::LazyLock;

use ebbtide::{ConvOptions, DType, Device, PoolOptions, Tensor, bf16, checkpoint};
use ebbtide_testing::{Case, assert_values_close, cases, tolerance};
use safetensors::{Dtype, SafeTensors};

use crate::{
    check::{Check, assert_exactly, only, split},
    failure::named,
    input::{activation, always_f32, weight},
};

pub fn cases() -> Vec<Case> {
    cases![
        conv1d,
        conv3d,
        conv3d_in_groups,
        transposed_convolutions,
        max_pools,
        a_dilated_window_that_meets_no_input_gives_minus_infinity,
        a_winner_may_lie_far_into_a_large_window,
        average_pools,
        adaptive_pools,
        upsampling,
        norms,
        empty_norms_give_zero_gradients,
        padding,
        padding_takes_integers_and_keeps_the_layout,
    ]
}

static RECORDED: LazyLock<SafeTensors<'static>> =
    LazyLock::new(|| SafeTensors::deserialize(include_bytes!("fixtures/volumes.safetensors")).unwrap());

/// A shape and its values.
fn recorded(name: &str, part: &str) -> Option<(Vec<usize>, Vec<f32>)> {
    let tensor = RECORDED.tensor(&format!("{name}/{part}")).ok()?;
    let values = match tensor.dtype() {
        Dtype::BF16 => tensor.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        _ => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    };
    Some((tensor.shape().to_vec(), values))
}

/// Holds an op to PyTorch in each dtype and layout, and then runs it from a replay and on the dry device.
fn check(device: &Device, name: &str, op: impl Fn(Vec<Tensor>) -> Tensor) {
    let each = |part: &str| Vec::from_iter((0..).map_while(|index| recorded(name, &format!("{part}{index}"))));
    let (inputs, gradients) = (each("x"), Vec::from_iter(each("dx").into_iter().map(|(_, values)| values)));
    let [(shape, y), (_, dy)] = ["y", "dy"].map(|part| recorded(name, part).expect(name));
    let parameter = if name.starts_with("batch_norm") { always_f32 } else { weight };
    let roles = inputs.iter().enumerate().map(|(index, (shape, values))| {
        if index == 0 { activation(shape) } else { parameter(shape) }.with_values(values.clone())
    });
    let check = Check::new(name, roles);
    let check = if name.contains("max") { check.without_differences() } else { check };
    check.run_recorded(device, &op, shape.clone(), [y.clone(), dy], gradients);

    // The square saves the op's output, which the checkpoint drops.
    let gradient = |device: &Device, replays: bool| {
        let inputs =
            Vec::from_iter(inputs.iter().map(|(shape, x)| Tensor::from_slice(x, &shape[..], device).tracked()));
        let loss = || {
            let y = op(inputs.clone());
            assert_eq!(*y.shape(), *shape, "{name} on {device:?}");
            (y.clone() * y).sum_all()
        };
        let gradients = if replays { checkpoint(loss) } else { loss() }.backward().unwrap();
        gradients.of(&inputs[0]).unwrap().clone()
    };
    let [plain, replayed] = [false, true].map(|replays| gradient(device, replays).to_vec::<f32>().unwrap());
    // cuDNN may add in another order on each run.
    let allowed = if name.starts_with("conv") { tolerance(DType::F32) } else { 0.0 };
    named(format!("{name} from a replay"), || assert_values_close(&replayed, &plain, allowed));
    assert_eq!(*gradient(&Device::dry(), true).shape(), *inputs[0].0, "{name} on the dry device");
}

fn check_unary(device: &Device, name: &str, op: impl Fn(Tensor) -> Tensor) {
    check(device, name, |inputs| op(only(inputs)));
}

/// For an op of an input, a weight and a bias.
fn check_layer<Options: Copy>(
    device: &Device,
    name: &str,
    op: fn(Tensor, Tensor, Option<Tensor>, Options) -> Tensor,
    options: Options,
) {
    check(device, name, |inputs| {
        let [x, weight, bias] = split(inputs);
        op(x, weight, Some(bias), options)
    });
}

fn conv1d(device: &Device) {
    check_layer(device, "conv1d", Tensor::conv1d, ConvOptions::new().stride(2).padding(3).dilation(2));
    check_layer(device, "conv1d depthwise", Tensor::conv1d, ConvOptions::new().padding(3).groups(8));
}

fn conv3d(device: &Device) {
    let (check, plain) = (|name, options| check_layer(device, name, Tensor::conv3d, options), ConvOptions::new());
    check("conv3d", plain.padding(1));
    check("conv3d uneven", plain.stride([2, 1, 3]).padding([1, 0, 2]));
    check("conv3d dilated", plain.stride([2, 2, 1]).padding(1).dilation([3, 2, 1]));
    check("conv3d of one slice", plain.stride(2));
    check("conv3d empty", plain);
}

fn conv3d_in_groups(device: &Device) {
    let (check, plain) = (|name, options| check_layer(device, name, Tensor::conv3d, options), ConvOptions::new());
    check("conv3d grouped", plain.groups(2));
    check("conv3d depthwise", plain.stride([2, 1, 2]).padding(1).groups(8));
    check("conv3d depthwise odd", plain.padding(1).dilation([2, 1, 1]).groups(3));
}

fn transposed_convolutions(device: &Device) {
    let options = ConvOptions::new().output_padding(2);
    check_layer(device, "conv_transpose1d", Tensor::conv_transpose1d, options.stride(3).padding(1));
    check_layer(device, "conv_transpose1d dilated", Tensor::conv_transpose1d, options.dilation(3));
    let options = ConvOptions::new().stride(2).padding(1).output_padding(1);
    check_layer(device, "conv_transpose2d", Tensor::conv_transpose2d, options);
    check_layer(device, "conv_transpose3d", Tensor::conv_transpose3d, ConvOptions::new().stride(2));
    let options = ConvOptions::new().stride([2, 1, 2]).padding(1).groups(2);
    check_layer(device, "conv_transpose3d grouped", Tensor::conv_transpose3d, options);
}

fn max_pools(device: &Device) {
    let check = |name, options| check_unary(device, name, |x| x.max_pool1d(options));
    check("max_pool1d", PoolOptions::new(3).stride(2).padding(1));
    check("max_pool1d dilated", PoolOptions::new(4).stride(3).padding(2).dilation(2).ceil_mode(true));
    check("max_pool1d large", PoolOptions::new(300).stride(50).padding(20));
    let check = |name, options| check_unary(device, name, |x| x.max_pool2d(options));
    check("max_pool2d ceil", PoolOptions::new([3, 2]).stride(2).padding([0, 1]).ceil_mode(true));
    check("max_pool2d dilated", PoolOptions::new([2, 3]).stride(1).padding(1).dilation([3, 2]));
    check("max_pool2d large", PoolOptions::new(17).stride(1).padding(1));
    let check = |name, options| check_unary(device, name, |x| x.max_pool3d(options));
    check("max_pool3d", PoolOptions::new(3).stride(2).padding(1));
    check("max_pool3d dilated", PoolOptions::new(2).dilation([3, 1, 2]).ceil_mode(true));
    check("max_pool3d of equals", PoolOptions::new([2, 3, 2]).stride(1).padding(1));
    check("max_pool3d empty", PoolOptions::new(2));
}

fn a_dilated_window_that_meets_no_input_gives_minus_infinity(device: &Device) {
    let x = Tensor::ones([1, 1, 2], DType::F32, device).tracked();
    let y = x.clone().max_pool1d(PoolOptions::new(2).padding(1).dilation(3));
    assert_exactly("the maximum", &y, &[f32::NEG_INFINITY]);
    assert_exactly("its gradient", y.sum_all().backward().unwrap().of(&x).unwrap(), &[0.0; 2]);
}

fn a_winner_may_lie_far_into_a_large_window(device: &Device) {
    const LENGTH: usize = 70_000;
    let x = Tensor::arange(0..LENGTH as i32, DType::F32, device).reshape([1, 1, LENGTH]).tracked();
    let gradients = x.clone().max_pool1d(PoolOptions::new(LENGTH)).sum_all().backward().unwrap();
    assert_exactly("the gradient", gradients.of(&x).unwrap(), &[vec![0.0; LENGTH - 1], vec![1.0]].concat());
}

fn average_pools(device: &Device) {
    let check = |name, options| check_unary(device, name, |x| x.avg_pool1d(options));
    check("avg_pool1d", PoolOptions::new(3).stride(2).padding(1));
    check("avg_pool1d past the end", PoolOptions::new(12).stride(4).ceil_mode(true));
    let check = |name, options| check_unary(device, name, |x| x.avg_pool2d(options));
    check("avg_pool2d ceil", PoolOptions::new([3, 2]).stride(2).padding(1).ceil_mode(true));
    check("avg_pool2d without padding", PoolOptions::new(3).stride(1).padding(1).count_include_pad(false));
    let check = |name, options| check_unary(device, name, |x| x.avg_pool3d(options));
    check("avg_pool3d", PoolOptions::new([2, 3, 3]).stride([1, 2, 2]).padding(1));
    let options = PoolOptions::new(3).stride([3, 1, 2]).padding(1).ceil_mode(true).count_include_pad(false);
    check("avg_pool3d ceil without padding", options);
}

fn adaptive_pools(device: &Device) {
    check_unary(device, "adaptive_avg_pool1d", |x| x.adaptive_avg_pool1d(4));
    check_unary(device, "adaptive_avg_pool3d", |x| x.adaptive_avg_pool3d([2, 5, 3]));
    check_unary(device, "adaptive_avg_pool3d global", |x| x.adaptive_avg_pool3d(1));
    check_unary(device, "adaptive_max_pool1d", |x| x.adaptive_max_pool1d(4));
    check_unary(device, "adaptive_max_pool3d", |x| x.adaptive_max_pool3d([3, 2, 5]));
    check_unary(device, "adaptive_max_pool3d of equals", |x| x.adaptive_max_pool3d(2));
}

fn upsampling(device: &Device) {
    check_unary(device, "upsample_nearest1d", |x| x.upsample_nearest1d(17));
    check_unary(device, "upsample_nearest3d", |x| x.upsample_nearest3d([7, 3, 6]));
    check_unary(device, "upsample_linear", |x| x.upsample_linear(17, false));
    check_unary(device, "upsample_trilinear", |x| x.upsample_trilinear([7, 3, 6], false));
    check_unary(device, "upsample_trilinear aligned", |x| x.upsample_trilinear([3, 5, 6], true));
    check_unary(device, "upsample_trilinear empty", |x| x.upsample_trilinear(3, false));
}

const EPS: f32 = 1e-5;

fn norms(device: &Device) {
    for of in ["rows", "sequences", "volumes"] {
        check(device, &format!("batch_norm of {of}"), |inputs| {
            let [x, weight, bias] = split(inputs);
            let [y, ..] = x.normalize_batch([weight, bias], EPS, None, false);
            y
        });
    }
    for of in ["rows", "sequences", "volumes", "six axes"] {
        check_layer(device, &format!("group_norm of {of}"), |x, w, b, eps| x.group_norm(2, w, b, eps), EPS);
    }
    check_unary(device, "instance_norm of sequences", |x| x.instance_norm(None, None, EPS));
    check_layer(device, "instance_norm of volumes", |x, w, b, eps| x.instance_norm(Some(w), b, eps), EPS);
}

fn empty_norms_give_zero_gradients(device: &Device) {
    for shape in [&[0, 2, 3][..], &[2, 2, 3, 0, 3]] {
        let (x, weight) = (Tensor::ones(shape, DType::F32, device), Tensor::ones([2], DType::F32, device).tracked());
        let y = x.instance_norm(Some(weight.clone()), None, EPS);
        assert_eq!(*y.shape(), *shape);
        assert_exactly("the gradient", y.sum_all().backward().unwrap().of(&weight).unwrap(), &[0.0; 2]);
    }
}

fn padding(device: &Device) {
    let of_volumes = [(0, 0), (0, 0), (2, 1), (1, 0), (0, 2)];
    check_unary(device, "pad_reflect of sequences", |x| x.pad_reflect([(0, 0), (0, 0), (10, 3)]));
    check_unary(device, "pad_reflect of volumes", |x| x.pad_reflect(of_volumes));
    check_unary(device, "pad_reflect empty", |x| x.pad_reflect([(0, 0), (0, 0), (1, 2)]));
    check_unary(device, "pad_replicate of sequences", |x| x.pad_replicate([(0, 0), (0, 0), (11, 0)]));
    check_unary(device, "pad_replicate of volumes", |x| x.pad_replicate(of_volumes));
}

fn padding_takes_integers_and_keeps_the_layout(device: &Device) {
    let labels = Tensor::from_slice(&[1, 2, 3], [3], device);
    assert_eq!(labels.clone().pad_reflect([(2, 1)]).to_vec::<i32>().unwrap(), [3, 2, 1, 2, 3, 2]);
    assert_eq!(labels.pad_replicate([(2, 1)]).to_vec::<i32>().unwrap(), [1, 1, 1, 2, 3, 3]);
    let x = Tensor::ones([2, 3, 4, 5, 6], DType::F32, device).channels_last();
    let widths = [(0, 0), (0, 0), (1, 1), (2, 1), (1, 3)];
    for y in [x.clone().pad_reflect(widths), x.pad_replicate(widths)] {
        assert_eq!(*y.layout().order(), [0, 2, 3, 4, 1]);
    }
}
