//! What is special to the second variant: its folded norms, and the memory of its box head.

use ebbtide::{
    plan,
    prelude::*,
    vision::{Backbone, Batch, MaskRcnn, MaskRcnnOptions, Variant},
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::{SMALL_SIZE, assert_each_within, backward, fixed_samples, small_options, step};

pub fn cases() -> Vec<Case> {
    cases![
        no_norm_changes_in_training,
        the_finest_levels_shortcut_gives_the_tapes_gradients,
        a_budget_changes_no_gradient,
        the_full_model_has_torchvisions_size_and_runs_dry
    ]
}

fn options() -> MaskRcnnOptions {
    small_options().variant(Variant::V2)
}

fn no_norm_changes_in_training(device: &Device) {
    let (mut model, batch) = (scene::model(options(), device).unwrap(), scene::batch(SMALL_SIZE, device));
    let read = |model: &MaskRcnn| {
        Vec::from_iter(model.parameters().iter().map(|(_, param)| param.tensor().to_vec::<f32>().unwrap()))
    };
    model.unfreeze();
    let before = read(&model);
    let gradients = model.losses(&batch, &mut Generator::new(3)).unwrap().total().backward().unwrap();
    AdamW::new(1e-3).step(&mut model, gradients).unwrap();
    let names = Vec::from_iter(model.parameters().into_iter().map(|(name, _)| name));
    for ((name, before), after) in names.iter().zip(before).zip(read(&model)) {
        let is_norm = names.contains(&format!("{}.running_var", name.rsplit_once('.').unwrap().0));
        assert_eq!(before == after, is_norm, "{name}");
    }
}

/// The shortcut needs a frozen first stage, and 512 pixels for each channel.
fn the_finest_levels_shortcut_gives_the_tapes_gradients(device: &Device) {
    let batch = Batch::random(3, 256, 3, scene::CLASSES, &mut Generator::new(5), device);
    let samples = fixed_samples(&batch, 16);
    let [short, mut taped] = [5, 1].map(|frozen_parts| {
        let options = options().backbone(Backbone::MobileNetV3).channels(24).size(256).frozen_parts(frozen_parts);
        let model = scene::model(options, device).unwrap();
        backward(&model, model.losses_on_samples(&batch, &samples).unwrap())[1].clone()
    });
    taped.retain(|name, _| !name.starts_with("backbone.body"));
    assert_each_within(&short, &taped, 1e-3);
}

fn a_budget_changes_no_gradient(device: &Device) {
    let (model, batch) = (scene::model(options().rois_per_image(512), device).unwrap(), scene::batch(128, device));
    let before = device.memory_stats().allocated;
    let [plain_losses, plain_gradients] = step(&model, &batch);
    device.set_budget(Bytes(device.memory_stats().peak_allocated.0 - (8 << 20))).unwrap();
    let [losses, gradients] = step(&model, &batch);
    assert!(device.memory_stats().evicted > Bytes(0));
    assert_eq!(device.memory_stats().allocated, before);
    assert_each_within(&losses, &plain_losses, 0.0);
    assert_each_within(&gradients, &plain_gradients, if device.kind() == DeviceKind::Cpu { 0.0 } else { 1e-5 });
}

fn the_full_model_has_torchvisions_size_and_runs_dry(_: &Device) {
    let options = MaskRcnnOptions::new(scene::CLASSES).variant(Variant::V2).dtype(DType::BF16);
    let parameters = MaskRcnn::new(options, &mut Init::new(&Device::dry(), 0)).parameters();
    let learned = parameters.iter().filter(|(name, _)| !name.contains(".running_"));
    assert_eq!(learned.map(|(_, param)| param.tensor().count()).sum::<usize>(), 46_359_409);

    let peak = |checkpointed| {
        plan::peak(|device| {
            let model = MaskRcnn::new(options.checkpointed(checkpointed), &mut Init::new(device, 0));
            let batch = Batch::random(16, 800, 1, scene::CLASSES, &mut Generator::new(5), device);
            model.losses(&batch, &mut Generator::new(3))?.total().backward()?;
            model.detect(&batch.images[..1]).map(drop)
        })
    };
    let (plain, checkpointed) = (peak(false).unwrap(), peak(true).unwrap());
    assert!(2 * checkpointed.0 < plain.0, "{checkpointed} with checkpoints, and {plain} without");
}
