//! The layers of one and three sides. `tests/ops` holds their ops to PyTorch.

use ebbtide::prelude::*;
use ebbtide_testing::{Case, assert_close, cases};

pub fn cases() -> Vec<Case> {
    cases![
        parameters_have_pytorchs_names_and_shapes,
        layers_pass_their_settings_to_their_ops,
        batch_norm_keeps_statistics_at_any_rank,
        an_epilogue_on_volumes_equals_its_parts,
    ]
}

#[track_caller]
fn assert_alike(actual: Tensor, expected: Tensor, tolerance: f32) {
    assert_eq!(actual.shape(), expected.shape());
    assert_close(&actual, &expected.to_vec().unwrap(), tolerance);
}

fn parameters_have_pytorchs_names_and_shapes(device: &Device) {
    let init = &mut Init::new(device, 0);
    let layers = (
        Conv1d::grouped(4, 6, 5, 2, init),
        Conv3d::new(2, 3, [1, 4, 5], init).without_bias(),
        ConvTranspose3d::grouped(4, 6, 2, 2, init),
        InstanceNorm2d::new(7),
        InstanceNorm3d::new(7).affine(init),
    );
    let listed = layers.parameters().into_iter().map(|(name, param)| format!("{name} {:?}", param.tensor().shape()));
    let expected = "0.weight [6, 2, 5]; 0.bias [6]; 1.weight [3, 2, 1, 4, 5]; 2.weight [4, 3, 2, 2, 2]; 2.bias [6]; \
                    4.weight [7]; 4.bias [7]";
    assert_eq!(Vec::from_iter(listed).join("; "), expected);
}

fn layers_pass_their_settings_to_their_ops(device: &Device) {
    let init = &mut Init::new(device, 0);
    let (sequence, volume) = (init.normal([2, 3, 10], 1.0), init.normal([1, 3, 4, 5, 6], 1.0));
    let (x, v) = (|| sequence.clone(), || volume.clone());
    let window = PoolOptions::new(3).stride(2).padding(1).ceil_mode(true);
    let max = MaxPool1d::new(3).stride(2).padding(1).ceil_mode(true).dilation(2);
    let mean = AvgPool1d::new(3).stride(2).padding(1).ceil_mode(true).count_include_pad(false);
    let grow = ConvTranspose1d::new(3, 2, 3, init).stride(2).output_padding(1).without_bias();
    let pairs = [
        (max.forward(x()), x().max_pool1d(window.dilation(2))),
        (mean.forward(x()), x().avg_pool1d(window.count_include_pad(false))),
        (AdaptiveAvgPool3d::new([1, 2, 3]).forward(v()), v().adaptive_avg_pool3d([1, 2, 3])),
        (AdaptiveMaxPool1d::new(4).forward(x()), x().adaptive_max_pool1d(4)),
        (Upsample1d::new(3).linear(true).forward(x()), x().upsample_linear(30, true)),
        (Upsample3d::new([1, 2, 3]).forward(v()), v().upsample_nearest3d([4, 10, 18])),
        (Upsample3d::new(2).trilinear(false).forward(v()), v().upsample_trilinear([8, 10, 12], false)),
        (InstanceNorm3d::new(3).eps(0.5).affine(init).forward(v()), v().instance_norm(None, None, 0.5)),
        (
            grow.forward(x()),
            x().conv_transpose1d(grow.weight.tensor(), None, ConvOptions::new().stride(2).output_padding(1)),
        ),
    ];
    pairs.into_iter().for_each(|(layer, op)| assert_alike(layer, op, 1e-6));
}

fn batch_norm_keeps_statistics_at_any_rank(device: &Device) {
    fn check<const N: usize>(shape: &[usize], init: &mut Init) {
        let (x, mut norm) = (init.normal(shape, 2.0) + 1.0, ebbtide::nn::BatchNormNd::<N>::new(3, init).momentum(1.0));
        let others = Vec::from_iter((0..shape.len()).filter(|&axis| axis != 1));
        let mean = x.clone().mean_keep_axes(&others[..]);
        let variance = |correction| x.clone().variance_keep_axes(&others[..], correction);
        let normalised = |correction| (x.clone() - mean.clone()) / (variance(correction) + 1e-5).sqrt();
        assert_alike(norm.forward(x.clone()), normalised(0), 1e-5);
        norm.set_training(false);
        assert_alike(norm.forward(x.clone()), normalised(1), 1e-5);
    }
    let init = &mut Init::new(device, 0);
    check::<1>(&[5, 3], init);
    check::<1>(&[2, 3, 4], init);
    check::<3>(&[2, 3, 2, 3, 4], init);
}

fn an_epilogue_on_volumes_equals_its_parts(device: &Device) {
    let init = &mut Init::new(device, 0);
    let (conv, mut norm) = (Conv3d::new(8, 8, 3, init).padding(1), BatchNorm3d::new(8, init));
    let x = init.normal([2, 8, 3, 4, 5], 1.0).tracked();
    for training in [true, false] {
        norm.set_training(training);
        let fused = conv.forward_with(x.clone(), Epilogue::new().norm(&norm).add(x.clone()).relu());
        let parts = (norm.forward(conv.forward(x.clone())) + x.clone()).relu();
        assert_alike(fused.clone(), parts.clone(), 2e-5);
        let [fused, parts] = [fused, parts].map(|y| y.powf(2.0).sum_all().backward().unwrap());
        assert_alike(fused.of(&x).unwrap().clone(), parts.of(&x).unwrap().clone(), 2e-5);
        assert_alike(fused.get(&conv.weight).unwrap().clone(), parts.get(&conv.weight).unwrap().clone(), 2e-5);
    }
}
