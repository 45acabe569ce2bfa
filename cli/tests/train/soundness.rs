//! What may not replace a save.

use std::fs;

use ebbtide::{
    prelude::*,
    vision::{Depth, MaskRcnn, MaskRcnnOptions},
};

use crate::{LABELS, Project, SMALL};

const SAVED: [&str; 3] = ["run/state.safetensors", "run/model.safetensors", "run/best.safetensors"];

#[test]
fn diverged_weights_replace_no_save() {
    let project = Project::new();
    project.train("run", &format!("{SMALL} --optimizer sgd --steps 6 --save-every 1 --stop-at 1"));
    let sound = SAVED.map(|file| project.bytes(file));
    // The step's own loss is sound, and only its update is not.
    project.assert_refused("run", "--resume --lr 1e4 --stop-at 2", "so the run stays saved at step 1");
    assert!(project.column("run", "step", "loss")[1].as_f64().unwrap() < 10.0);
    assert!(!project.have_same_weights(["run/model.safetensors", "run/unconfirmed.safetensors"]));

    // It gives up, and saves nothing on the way there.
    project.assert_refused("run", "--resume --lr 1e30", "in a row: 3. Try a lower --lr");
    let skip = project.log("run", "skip").remove(0);
    let [first, second] = [0, 1].map(|at| skip["images"][at].as_str().unwrap());
    assert!(first.ends_with(".png") && first != second, "{skip}");
    let warning = format!("NaN at step 3, so no update was applied. Images: {first}, {second}");
    project.assert_refused("run", "--resume --stop-at 3", &warning);
    assert!(SAVED.map(|file| project.bytes(file)) == sound);
    assert_eq!(project.train("run", "--resume --lr 1e-4 --stop-at 2").0["skipped_steps"], 0);
}

#[test]
fn photos_without_objects_hide_no_divergence() {
    let project = Project::new();
    project.edit_json(LABELS, |labels| {
        labels["annotations"].as_array_mut().unwrap().retain(|object| object["image_id"] == 0);
    });
    project.train("run", &format!("{SMALL} --optimizer sgd --steps 20 --stop-at 1"));
    project.assert_refused("run", "--resume --lr 30 --stop-at 2", "so the run stays saved at step 1");
    assert_eq!(project.column("run", "step", "mask_rois")[1], 0);
}

#[test]
fn one_hard_photo_holds_back_no_save() {
    let (project, device) = (Project::new(), Device::cpu().unwrap());
    let options = MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8);
    let model = MaskRcnn::new(options, &mut Init::new(&device, 0));
    // It is sure that the second class has no pixels, and one photo has that class.
    let (_, bias) = model.parameters().into_iter().find(|(name, _)| name.ends_with("mask_fcn_logits.bias")).unwrap();
    bias.set(Tensor::from_slice(&[0.0_f32, 0.0, -100.0], [3], &device)).unwrap();
    model.save_model(project.path("first.safetensors"), &["left", "right"].map(String::from)).unwrap();
    project.edit_json(LABELS, |labels| {
        let is_kept = |object: &serde_json::Value| object["category_id"] == 0 || object["image_id"] == 0;
        labels["annotations"].as_array_mut().unwrap().retain(is_kept);
    });
    let flags = "--weights first.safetensors --size 32 --batch 1 --optimizer sgd --lr 1e-6 --steps 5 --save-every 1";
    let (_, messages) = project.train("run", &format!("{flags} --eval-every 5"));
    assert!(!messages.contains("diverged"), "{messages}");
    let losses = Vec::from_iter(project.column("run", "step", "loss").iter().map(|loss| loss.as_f64().unwrap()));
    assert!(losses.iter().any(|&loss| loss > 5.0 * losses[0]), "{losses:?}");
}

#[test]
fn a_finite_loss_whose_gradients_are_not_applies_no_update() {
    let (project, device) = (Project::new(), Device::cpu().unwrap());
    let options = MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8);
    let model = MaskRcnn::new(options, &mut Init::new(&device, 0));
    // Tiny activations through huge weights: forward stays in range, and backward does not.
    for (name, param) in model.parameters() {
        let values = param.tensor().detach();
        let values = match name.rsplit('.').collect::<Vec<_>>()[..2] {
            ["weight", "fc6"] | ["bias", "fc7"] => values * 0.0,
            ["bias", "fc6"] => values * 0.0 + 1e-30,
            ["weight", "fc7" | "cls_score"] => values * 1e23,
            _ => continue,
        };
        param.set(values).unwrap();
    }
    model.save_model(project.path("first.safetensors"), &["left", "right"].map(String::from)).unwrap();
    let flags = "--weights first.safetensors --size 32 --batch 2 --steps 4 --stop-at 1";
    project.assert_refused("run", flags, "the gradients are not finite at step 1, so no update was applied");
    assert_eq!(project.column("run", "skip", "cause"), ["the gradients are not finite"]);
    assert!(project.have_same_weights(["first.safetensors", "run/unconfirmed.safetensors"]));
    assert!(!project.path("run/model.safetensors").exists());
}

#[test]
fn the_best_model_outlasts_the_log() {
    let project = Project::new();
    project.train("run", &format!("{SMALL} --optimizer sgd --steps 1"));
    // Its own detections become the labels, so that it has an AP to lose.
    project.run("predict data/valid --weights run/best.safetensors --out found --min-score 0");
    let found = project.json("found/results.json");
    project.edit_json("data/valid/_annotations.coco.json", |labels| {
        let label = |one: &serde_json::Value| {
            let class = one["category_id"].as_u64().unwrap() - 1;
            serde_json::json!({"image_id": 0, "category_id": class, "segmentation": one["segmentation"]})
        };
        labels["annotations"] = found.as_array().unwrap().iter().map(label).collect();
    });
    let best = project.bytes("run/best.safetensors");
    fs::remove_file(project.path("run/log.jsonl")).unwrap();
    let (report, _) = project.train("run", "--resume --allow-edited-labels --steps 2 --lr 0.02");
    assert!(report["best_mask_ap"].as_f64() > report["mask_ap"].as_f64(), "{report}");
    assert!(project.bytes("run/best.safetensors") == best);

    fs::write(project.path("run/best.safetensors"), &best[..best.len() / 2]).unwrap();
    let (report, messages) = project.train("run", "--resume --steps 3 --lr 1e-4");
    assert!(report["best_step"] == 3 && messages.contains("the best model so far cannot be read"), "{messages}");
}
