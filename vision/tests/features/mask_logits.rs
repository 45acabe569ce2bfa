use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor};
use ebbtide_device::{DType, Device};
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::features::mask_logits;

use crate::support::{FLOATS, assert_close, indices, random, rng, values};

/// The same in `f32`, from the built-in ops.
fn in_steps([map, weight, bias]: [Tensor; 3], labels: &Tensor) -> Tensor {
    let ([rois, _, side, _], [_, channels, _, _]) = (map.dims(), weight.dims());
    let pixels = map.cast(DType::F32).permute([0, 2, 3, 1]).reshape([rois, 4 * side * side, channels]);
    let logits = pixels.matmul(weight.select_rows(labels.clone()).reshape([rois, channels, 1]));
    let logits = logits.reshape([rois, side, side, 2, 2]).transpose(2, 3).reshape([rois, 2 * side, 2 * side]);
    logits + bias.select_rows(labels.clone()).reshape([rois, 1, 1])
}

fn each_roi_has_the_logits_of_its_own_class(device: &Device) {
    let mut rng = rng(0);
    let labels = indices(&Vec::from_iter((0..37).map(|roi| [2, 0, -1, 2, 3][roi % 5])), device);
    for dtype in FLOATS {
        for (channels, side) in [(8, 1), (264, 7)] {
            let map = random([37, 4 * channels, side, side], dtype, &mut rng, device);
            let (weight, bias) =
                (random([4, channels, 1, 1], DType::F32, &mut rng, device), random([4], DType::F32, &mut rng, device));
            let (inputs, upstream) = (
                [map, weight, bias].map(Tensor::tracked),
                random([37, 2 * side, 2 * side], DType::F32, &mut rng, device),
            );
            let [map, weight, bias] = inputs.clone();
            let (found, expected) = (mask_logits(map, weight, bias, &labels), in_steps(inputs.clone(), &labels));
            assert_close(&found, &values(&expected));
            let [found, expected] = [found, expected].map(|logits| logits.backward_from(upstream.clone()).unwrap());
            for input in &inputs {
                assert_close(found.of(input).unwrap(), &values(expected.of(input).unwrap()));
            }
        }
    }
}

fn it_gates_the_relu_before_it(device: &Device) {
    let mut rng = rng(1);
    let [x, enlarge, weight] =
        [[3, 8, 2, 2], [32, 8, 1, 1], [2, 8, 1, 1]].map(|shape| random(shape, DType::F32, &mut rng, device));
    let (x, bias, labels) = (x.tracked(), random([2], DType::F32, &mut rng, device), indices(&[1, 0, 1], device));
    let map = || {
        x.clone().conv2d_fused(enlarge.clone(), ConvOptions::new(), ConvEpilogue { relu: true, ..Default::default() })
    };
    let expected = in_steps([map(), weight.clone(), bias.clone()], &labels).sum_all().backward().unwrap();
    let (found, profile) = device.profile(|| mask_logits(map(), weight, bias, &labels).sum_all().backward()).unwrap();
    assert_close(found.of(&x).unwrap(), &values(expected.of(&x).unwrap()));
    assert!(profile.by_op.iter().all(|row| !row.name.contains("ReLU")), "{profile}");
}

pub fn cases() -> Vec<Case> {
    cases![each_roi_has_the_logits_of_its_own_class, it_gates_the_relu_before_it]
}
