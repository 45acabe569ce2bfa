use ebbtide::prelude::*;
use ebbtide_testing::{Case, assert_close, cases};

use crate::support::{random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        initial_values_fill_pytorchs_bounds,
        a_seed_fixes_the_model,
        conv_weights_stay_channels_last,
        conv_computes,
        grouped_and_dilated_convs_compute,
        freezing_as_bf16_halves_the_weights_and_keeps_the_result,
        transposed_conv_computes,
        linear_computes,
        resampling_computes,
        dropout_draws_anew_and_keeps_the_mean,
    ]
}

fn set(param: &Param, values: &[f32]) {
    let old = param.tensor();
    param.set(Tensor::from_slice(values, old.shape(), old.device())).unwrap();
}

fn one_to_nine(device: &Device) -> Tensor {
    Tensor::from_slice(&[1f32, 2., 3., 4., 5., 6., 7., 8., 9.], [1, 1, 3, 3], device)
}

fn initial_values_fill_pytorchs_bounds(device: &Device) {
    let init = &mut Init::new(device, 1);
    let layers: [(Box<dyn Module>, &[usize], f32); 5] = [
        (Box::new(Conv2d::grouped(8, 200, 3, 4, init)), &[200, 2, 3, 3], 18.0),
        (Box::new(ConvTranspose2d::grouped(8, 200, 2, 4, init)), &[8, 50, 2, 2], 200.0),
        (Box::new(Conv2d::new(4, 200, [3, 2], init)), &[200, 4, 3, 2], 24.0),
        (Box::new(ConvTranspose2d::new(4, 200, 2, init)), &[4, 200, 2, 2], 800.0),
        (Box::new(Linear::new(9, 200, init)), &[200, 9], 9.0),
    ];
    for (layer, shape, fan_in) in layers {
        let shapes: Vec<_> = layer.parameters().iter().map(|(_, param)| param.tensor().shape().to_vec()).collect();
        assert_eq!(shapes, [shape, &[200]]);
        for values in snapshot(&layer) {
            for extreme in [f32::min, f32::max].map(|pick| values.iter().copied().fold(0.0, pick)) {
                assert!((0.9..1.0001).contains(&(extreme.abs() * fan_in.sqrt())), "{extreme} for {shape:?}");
            }
        }
    }
    assert_eq!(snapshot(&BatchNorm2d::new(1, init)), [[1.0], [0.0], [0.0], [1.0]]);
    let drawn = init.normal([20_000], 3.0);
    assert_close(&(drawn.clone() * drawn).mean_all().sqrt(), &[3.0], 0.03);
}

fn a_seed_fixes_the_model(device: &Device) {
    let build = |seed| {
        let init = &mut Init::new(device, seed);
        snapshot(&[Linear::new(3, 3, init), Linear::new(3, 3, init)])
    };
    assert_eq!(build(1), build(1));
    assert_ne!(build(1), build(2));
    assert_ne!(build(1)[0], build(1)[2]);
}

fn conv_weights_stay_channels_last(device: &Device) {
    let init = &mut Init::new(device, 0);
    for weight in [Conv2d::new(4, 5, 3, init).weight, ConvTranspose2d::new(5, 4, 3, init).weight] {
        weight.set(random([5, 4, 3, 3], 0, device)).unwrap();
        let before = device.memory_stats().allocations;
        let _ = weight.tensor().channels_last();
        assert_eq!(device.memory_stats().allocations, before);
    }
}

fn conv_computes(device: &Device) {
    let conv = Conv2d::new(1, 1, 2, &mut Init::new(device, 0)).stride(2).padding(1);
    set(&conv.weight, &[1., 2., 3., 4.]);
    set(conv.bias.as_ref().unwrap(), &[0.5]);
    assert_close(&conv.forward(one_to_nine(device)), &[4.5, 18.5, 36.5, 77.5], 1e-6);
    assert_close(&conv.without_bias().forward(one_to_nine(device)), &[4., 18., 36., 77.], 1e-6);
}

fn grouped_and_dilated_convs_compute(device: &Device) {
    let init = &mut Init::new(device, 0);
    let conv = Conv2d::grouped(2, 2, [1, 2], 2, init).dilation(2).without_bias();
    let transposed = ConvTranspose2d::grouped(2, 2, [1, 2], 2, init).dilation(2).without_bias();
    [&conv.weight, &transposed.weight].into_iter().for_each(|weight| set(weight, &[1., 2., 3., 4.]));
    let y = conv.forward(Tensor::from_slice(&[1f32, 2., 3., 4., 5., 6.], [1, 2, 1, 3], device));
    assert_eq!(read(&y), [7., 36.]);
    assert_eq!(read(&transposed.forward(y)), [7., 0., 14., 108., 0., 144.]);
}

fn freezing_as_bf16_halves_the_weights_and_keeps_the_result(device: &Device) {
    let conv = Conv2d::new(16, 16, 2, &mut Init::new(device, 0));
    let x = random([1, 16, 3, 3], 0, device).cast(DType::BF16);
    let expected = read(&conv.forward(x.clone()));
    let before = device.memory_stats().allocated.0;
    conv.freeze_as(DType::BF16).unwrap();
    assert_eq!(before - device.memory_stats().allocated.0, 2 * conv.weight.tensor().count());
    let y = conv.forward(x);
    assert!(!y.is_tracked() && read(&y) == expected);
}

fn transposed_conv_computes(device: &Device) {
    let conv = ConvTranspose2d::new(1, 1, 2, &mut Init::new(device, 0)).stride(2).padding(1);
    set(&conv.weight, &[1., 2., 3., 4.]);
    set(conv.bias.as_ref().unwrap(), &[0.5]);
    let x = Tensor::from_slice(&[1f32, 2., 3., 4.], [1, 1, 2, 2], device);
    assert_close(&conv.forward(x.clone()), &[4.5, 6.5, 6.5, 4.5], 1e-6);
    assert_close(&conv.without_bias().forward(x), &[4., 6., 6., 4.], 1e-6);
}

fn linear_computes(device: &Device) {
    let linear = Linear::new(3, 2, &mut Init::new(device, 0));
    set(&linear.weight, &[1., 0., -1., 0., 2., 0.]);
    set(linear.bias.as_ref().unwrap(), &[1., -5.]);
    assert_close(&linear.forward(one_to_nine(device)), &[-1., -1., -1., 5., -1., 11.], 1e-6);
    assert_close(&linear.without_bias().forward(one_to_nine(device)), &[-2., 4., -2., 10., -2., 16.], 1e-6);
}

fn resampling_computes(device: &Device) {
    let x = || one_to_nine(device);
    assert_eq!(read(&MaxPool2d::new(2).forward(x())), [5.]);
    assert_eq!(read(&MaxPool2d::new(3).stride(2).padding(1).forward(x())), [5., 6., 8., 9.]);
    assert_eq!(read(&AvgPool2d::new(2).stride(1).forward(x())), [3., 4., 6., 7.]);
    assert_eq!(read(&AvgPool2d::new(2).padding(1).forward(x())), [0.25, 1.25, 2.75, 7.]);
    assert_eq!(read(&AdaptiveAvgPool2d::new(2).forward(x())), [3., 4., 6., 7.]);
    assert_eq!(read(&AdaptiveMaxPool2d::new([1, 2]).forward(x())), [8., 9.]);
    for (align_corners, row) in [(false, [1., 1.25, 1.75, 2.25, 2.75, 3.]), (true, [1., 1.4, 1.8, 2.2, 2.6, 3.])] {
        assert_close(&Upsample::new(2).bilinear(align_corners).forward(x()).narrow(2, 0, 1), &row, 1e-6);
    }
    let wide = Upsample::new([1, 2]).forward(x());
    assert_eq!(wide.dims(), [1, 1, 3, 6]);
    assert_eq!(read(&wide)[..8], [1., 1., 2., 2., 3., 3., 4., 4.]);
}

fn dropout_draws_anew_and_keeps_the_mean(device: &Device) {
    let init = &mut Init::new(device, 0);
    let ones = init.constant([20_000], 1.0);
    let (dropout, sibling) = (Dropout::new(0.25, init), Dropout::new(0.25, init));
    let first = dropout.forward(ones.clone());
    assert_close(&first.clone().mean_all(), &[1.0], 0.02);
    assert!(read(&first).iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
    assert_ne!(read(&first), read(&dropout.forward(ones.clone())));
    assert_ne!(read(&first), read(&sibling.forward(ones.clone())));
    assert_eq!(read(&first), read(&Dropout::new(0.25, &mut Init::new(device, 0)).forward(ones)));
}
