//! A ResNet under falling budgets gives the plain gradients, or else a clean error.

use ebbtide::{
    prelude::*,
    vision::{Depth, ResNet},
};
use ebbtide_testing::{Case, cases};

use crate::support::{allocated, assert_same, evicted, peak_of, random, within_room};

pub fn cases() -> Vec<Case> {
    cases![with_training_norms_in_f32, with_fused_frozen_norms_in_bf16]
}

const STRIDES: usize = 8;

/// `outputs` gives what the model puts out, of which the first leads to the loss.
fn sweep(mut model: ResNet, dtype: DType, device: &Device, outputs: impl Fn(&ResNet, Tensor) -> Vec<Tensor>) {
    let images = random([2, 3, 64, 64], 1, device).cast(dtype).channels_last();
    let step = |model: &ResNet| {
        let logits = outputs(model, images.clone()).swap_remove(0);
        let gradients = logits.cross_entropy(Tensor::from_slice(&[3, 5], [2], device)).backward()?;
        let params = model.parameters();
        let values = params.iter().filter_map(|(_, param)| gradients.get(param)).map(Tensor::to_vec::<f32>);
        Ok(values.collect::<ebbtide::Result<Vec<_>>>()?.concat())
    };
    let plain = step(&model).unwrap();

    for checkpointed in [false, true] {
        model.set_checkpointed(checkpointed);
        let (before, pass) = (allocated(device), outputs(&model, images.clone()));
        let tape = allocated(device) - before;
        drop(pass);
        let peak = peak_of(device, || step(&model).unwrap());
        let rooms = (1..=STRIDES).map(|stride| peak.saturating_sub(tape * stride / STRIDES));
        let evicted_before = evicted(device);
        let passes = |room| {
            let gradients = within_room(room, device, || step(&model));
            gradients.inspect(|gradients| assert_same(gradients, &plain, dtype, device)).is_some()
        };
        let passed: Vec<_> = rooms.chain([0]).map(passes).collect();
        assert!(passed.is_sorted_by(|larger, smaller| larger >= smaller), "{passed:?}");
        assert!(!passed[STRIDES] && (checkpointed || evicted(device) > evicted_before), "{passed:?}");
        assert!(checkpointed || passed[STRIDES / 4 - 1], "it cannot do without a quarter of its tape: {passed:?}");
        assert!(passes(peak));
    }
}

fn with_training_norms_in_f32(device: &Device) {
    let model = ResNet::new(Depth::ResNet18, &mut Init::new(device, 1));
    // At this size the wide layers' gradients would outweigh all the activations.
    for (_, param) in model.parameters().iter().filter(|(_, param)| param.tensor().count() > 40_000) {
        param.set_trainable(false);
    }
    sweep(model, DType::F32, device, |model, images| vec![model.forward(images)]);
}

/// The last two stages are an abandoned branch. Most of the tape is weights with their norms folded in.
fn with_fused_frozen_norms_in_bf16(device: &Device) {
    sweep(
        ResNet::with_frozen_norms(Depth::ResNet18, &mut Init::new(device, 1)),
        DType::BF16,
        device,
        |model, images| model.features(images).into_iter().skip(1).map(|map| map.mean([2, 3])).collect(),
    );
}
