use ebbtide::prelude::*;
use ebbtide_testing::{Case, cases, random_values};

use crate::support::{assert_panics, random, read};

pub fn cases() -> Vec<Case> {
    cases![a_layer_starts_from_the_given_values, a_name_or_a_shape_that_does_not_fit]
}

fn a_layer_starts_from_the_given_values(device: &Device) {
    let init = &mut Init::new(device, 0).dtype(DType::BF16);
    let conv = Conv2d::new(2, 3, 2, init);
    let (layout, tied) = (conv.weight.tensor().layout(), conv.weight.clone());
    let conv = conv.with_initial("weight", random([3, 2, 2, 2], 1, device));
    let weight = tied.tensor();
    assert_eq!((read(&weight), weight.dtype(), weight.layout()), (random_values(24, 1), DType::BF16, layout));
    assert!(conv.weight.is_trainable());

    // Two layers that start from one tensor train apart, and leave it as it was.
    let bias = Tensor::ones([2], DType::F32, device);
    let layers = [(); 2].map(|()| Linear::new(2, 2, init));
    let layers = layers.with_initial("0.bias", bias.clone()).with_initial("1.bias", bias.clone());
    let gradients = layers[0].forward(random([1, 2], 2, device).cast(DType::BF16)).sum_all().backward().unwrap();
    let mut biases = layers.each_ref().map(|layer| layer.bias.clone().unwrap());
    Sgd::new(0.5).step(&mut biases, gradients).unwrap();
    assert_eq!([biases[0].tensor(), biases[1].tensor(), bias].map(|x| read(&x)), [[0.5; 2], [1.0; 2], [1.0; 2]]);
}

fn a_name_or_a_shape_that_does_not_fit(device: &Device) {
    let layer = || Linear::new(3, 2, &mut Init::new(device, 0));
    assert_panics(r#"no `weights`, only ["weight", "bias"]"#, || {
        layer().with_initial("weights", random([2, 3], 1, device))
    });
    assert_panics("`weight` has the shape [2, 3]", || layer().with_initial("weight", random([3, 2], 1, device)));
}
