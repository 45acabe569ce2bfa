use ebbtide::{
    prelude::*,
    vision::{Batch, MaskRcnn, Variant, data::Target},
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::{
    Named, SMALL_SIZE, assert_each_within, assert_whole_within, backward, backward_scaled, fixed_samples, read_losses,
    small_options, step,
};

pub fn cases() -> Vec<Case> {
    cases![
        checkpoints_change_no_gradient,
        half_precisions_are_near_f32,
        a_batch_without_objects_gives_zero_gradients_not_none,
        a_loaded_model_is_the_saved_one,
        a_few_steps_lower_the_loss,
        adapters_on_the_box_head_change_nothing_at_first_and_learn,
    ]
}

fn checkpoints_change_no_gradient(device: &Device) {
    let batch = scene::batch(SMALL_SIZE, device);
    for (variant, dtype, frozen_parts) in
        [(Variant::V1, DType::F32, 2), (Variant::V1, DType::BF16, 0), (Variant::V2, DType::F32, 2)]
    {
        let options = small_options().variant(variant).dtype(dtype).frozen_parts(frozen_parts);
        let mut model = scene::model(options, device).unwrap();
        let mut run = |checkpointed| {
            model.set_checkpointed(checkpointed);
            let losses = model.losses(&batch, &mut Generator::new(3)).unwrap();
            (device.memory_stats().allocated, backward(&model, losses))
        };
        let (plain_bytes, [plain_losses, plain_gradients]) = run(false);
        let (bytes, [losses, gradients]) = run(true);
        assert!(bytes < plain_bytes, "the forward pass holds {bytes} with checkpoints, and {plain_bytes} without");
        assert_each_within(&losses, &plain_losses, 0.0);
        // A GPU's atomic additions come in any order, and in bf16 that moves roundings further down.
        let on_gpu = if dtype == DType::F32 { 1e-5 } else { 2e-2 };
        assert_each_within(&gradients, &plain_gradients, if device.kind() == DeviceKind::Cpu { 0.0 } else { on_gpu });
    }
}

fn half_precisions_are_near_f32(device: &Device) {
    [Variant::V1, Variant::V2].into_iter().for_each(|variant| compare_precisions(variant, device));
}

fn compare_precisions(variant: Variant, device: &Device) {
    // Rounding would change the proposals, so both get the same samples.
    let batch = scene::batch(SMALL_SIZE, device);
    let samples = fixed_samples(&batch, 16);
    let run = |dtype, loss_scale: f32| {
        let model = scene::model(small_options().variant(variant).dtype(dtype), device).unwrap();
        backward_scaled(&model, model.losses_on_samples(&batch, &samples).unwrap(), loss_scale)
    };
    let [exact_losses, exact_gradients] = run(DType::F32, 1.0);
    assert!(exact_losses.values().all(|loss| loss[0] > 0.0), "{exact_losses:?}");
    for (dtype, loss_scale) in [(DType::BF16, 1.0), (DType::F16, 256.0)] {
        let [losses, gradients] = run(dtype, loss_scale);
        assert_ne!(losses, exact_losses);
        assert_each_within(&losses, &exact_losses, 2e-2);
        assert_whole_within(&gradients, &exact_gradients, 0.1);
        assert_each_within(&gradients, &exact_gradients, 0.3);
    }
}

fn a_batch_without_objects_gives_zero_gradients_not_none(device: &Device) {
    let batch = Batch::new(scene::batch(SMALL_SIZE, device).images, vec![Target::default(); 3]);
    for options in
        [small_options(), small_options().checkpointed(true).dtype(DType::BF16), small_options().variant(Variant::V2)]
    {
        let model = scene::model(options, device).unwrap();
        let losses = model.losses(&batch, &mut Generator::new(3)).unwrap();
        assert_eq!(losses.mask_rois, 0);
        let [losses, gradients] = backward(&model, losses);
        for (name, loss) in &losses {
            assert!(
                if ["objectness", "class"].contains(&&**name) { loss[0] > 0.0 } else { loss[0] == 0.0 },
                "{losses:?}"
            );
        }
        for (name, _) in model.parameters().into_iter().filter(|(_, param)| param.is_trainable()) {
            let gradient = gradients.get(&name).unwrap_or_else(|| panic!("{name} has no gradient"));
            assert!(gradient.iter().all(|value| value.is_finite()), "{name}");
            if name.starts_with("roi_heads") || name.starts_with("rpn") {
                let needs_objects = name.starts_with("roi_heads.mask") || name.contains("bbox_pred");
                assert_eq!(gradient.iter().all(|&value| value == 0.0), needs_objects, "{name}");
            }
        }
    }
}

fn a_loaded_model_is_the_saved_one(device: &Device) {
    let (folder, batch) = (tempfile::tempdir().unwrap(), scene::batch(SMALL_SIZE, device));
    let path = folder.path().join("model.safetensors");
    let saved = scene::model(small_options(), device).unwrap();
    saved.save(&path).unwrap();
    let outputs = |model: &MaskRcnn| (step(model, &batch)[0].clone(), model.detect(&batch.images).unwrap());
    let (expected, loaded) = (outputs(&saved), MaskRcnn::new(small_options(), &mut Init::new(device, 9)));
    assert!(expected.1.iter().all(|found| !found.is_empty()));
    assert_ne!(outputs(&loaded), expected);
    loaded.load(&path).unwrap();
    assert_eq!(outputs(&loaded), expected);

    let wider = MaskRcnn::new(small_options().channels(24), &mut Init::new(device, 9));
    let message = wider.load(&path).unwrap_err().to_string();
    assert!(message.contains("backbone.fpn.inner_blocks.0.0.weight"), "{message}");
}

fn a_few_steps_lower_the_loss(device: &Device) {
    [Variant::V1, Variant::V2].into_iter().for_each(|variant| take_a_few_steps(variant, device));
}

fn take_a_few_steps(variant: Variant, device: &Device) {
    const STEPS: usize = 50;
    const RATE: f32 = 3e-3;
    let (batch, mut init) = (scene::batch(SMALL_SIZE, device), Init::new(device, 0));
    let (mut model, mut optimizer) =
        (MaskRcnn::new(small_options().variant(variant).frozen_parts(5), &mut init), AdamW::new(RATE));
    // The same samples before and after, since better proposals bring more positives and so raise some losses.
    let samples = fixed_samples(&batch, 16);
    let measure = |model: &MaskRcnn| read_losses(&model.losses_on_samples(&batch, &samples).unwrap());
    let before = measure(&model);
    for step in 0..STEPS {
        optimizer.set_lr(Schedule::cosine(RATE, STEPS).warm_up(5).at(step));
        let losses = model.losses(&batch, init.generator()).unwrap();
        optimizer.step(&mut model, losses.total().backward().unwrap()).unwrap();
    }
    let after = measure(&model);
    let total = |losses: &Named| losses.values().flatten().sum::<f32>();
    assert!(total(&after) < 0.6 * total(&before), "{before:?} became {after:?}");
    // The box head has not seen these RoIs, and a few steps teach it nothing of their offsets.
    for name in ["objectness", "rpn_box", "class", "mask"] {
        assert!(after[name] < before[name], "{name}: {before:?} became {after:?}");
    }
}

fn adapters_on_the_box_head_change_nothing_at_first_and_learn(device: &Device) {
    adapt(Variant::V1, ["fc7", "cls_score"], device);
    adapt(Variant::V2, ["bbox_pred", "cls_score"], device);
}

fn adapt(variant: Variant, layers: [&str; 2], device: &Device) {
    let model = scene::model(small_options().variant(variant), device).unwrap();
    let batch = scene::batch(SMALL_SIZE, device);
    let [expected, _] = step(&model, &batch);
    let options = ebbtide::nn::lora::LoraOptions::new(2).targets(layers);
    ebbtide::nn::lora::add(&model, &options, &mut Init::new(device, 0)).unwrap();
    let [losses, gradients] = step(&model, &batch);
    assert_each_within(&losses, &expected, 1e-5);
    let learns =
        |(name, gradient): &(&String, &Vec<f32>)| name.contains("lora_B") && gradient.iter().any(|&g| g != 0.0);
    assert_eq!(gradients.iter().filter(learns).count(), 2);
}
