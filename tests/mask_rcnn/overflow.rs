//! Activations that are too large for their dtype, at inference.

use ebbtide::prelude::*;
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::{SMALL_SIZE, small_options};

pub fn cases() -> Vec<Case> {
    cases![
        an_overflow_in_any_head_is_an_error_in_f16_alone,
        outputs_that_are_not_finite_are_an_error_in_any_dtype,
        large_finite_outputs_are_no_overflow,
        the_dry_device_detects_in_f16
    ]
}

fn an_overflow_in_any_head_is_an_error_in_f16_alone(device: &Device) {
    let images = &scene::batch(SMALL_SIZE, device).images[..1];
    for layer in [
        "backbone.body.conv1",
        "rpn.head.cls_logits",
        "rpn.head.bbox_pred",
        "roi_heads.box_predictor.cls_score",
        "roi_heads.box_predictor.bbox_pred",
        "roi_heads.mask_predictor.conv5_mask",
    ] {
        let detect = |dtype| {
            let model = scene::model(small_options().dtype(dtype), device).unwrap();
            scene::scale_weights(&model, layer, 1e8).unwrap();
            model.detect(images).map(drop)
        };
        let message = detect(DType::F16).expect_err(layer).to_string();
        assert!(message.starts_with(images[0].name()) && message.contains("65,504"), "{message}");
        detect(DType::BF16).unwrap();
    }
}

fn outputs_that_are_not_finite_are_an_error_in_any_dtype(device: &Device) {
    let images = &scene::batch(SMALL_SIZE, device).images[..1];
    for dtype in [DType::F32, DType::BF16] {
        let model = scene::model(small_options().dtype(dtype), device).unwrap();
        for layer in ["roi_heads.box_head.fc7", "roi_heads.box_predictor.cls_score"] {
            scene::scale_weights(&model, layer, 1e25).unwrap();
        }
        let message = model.detect(images).unwrap_err().to_string();
        assert!(message.starts_with(images[0].name()) && message.contains("not finite"), "{message}");
    }
}

/// Their sum is far past what `f16` holds.
fn large_finite_outputs_are_no_overflow(device: &Device) {
    let model = scene::model(small_options().dtype(DType::F16), device).unwrap();
    let (_, bias) = model.parameters().into_iter().find(|(name, _)| name == "rpn.head.cls_logits.bias").unwrap();
    bias.set(bias.tensor().detach() + 60_000.0).unwrap();
    assert!(!model.detect(&scene::batch(SMALL_SIZE, device).images[..1]).unwrap()[0].is_empty());
}

fn the_dry_device_detects_in_f16(_: &Device) {
    let device = Device::dry();
    let model = scene::model(small_options().dtype(DType::F16), &device).unwrap();
    assert_eq!(model.detect(&scene::batch(SMALL_SIZE, &device).images[..1]).unwrap(), [[]]);
}
