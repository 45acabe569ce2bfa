//! Run folders of the first release: no list of photos, no flags beside the recipe, and no checksums.

use std::fs;

use serde_json::{Value, json};

use crate::{PLAIN, Project, SMALL, photos::deep_photo};

const FLAGS: &str = "--optimizer sgd --steps 4 --save-every 1000 --eval-every 1000";
/// As that release wrote them for `Project::without_validation`, `SMALL` and `FLAGS`.
const SETTINGS: &str = r#"{
  "run_format_version": 1, "ebbtide_version": "0.1.0", "data": "data", "train_photos": 8, "valid_photos": 2,
  "classes": ["left", "right"],
  "recipe": {
    "dtype": null, "checkpoint": false, "batch": 2, "size": 32, "steps": 4, "optimizer": "sgd", "lr": 0.0025, "seed": 0,
    "scale_jitter": null, "group_by_aspect": false, "backbone": "resnet18", "backbone_weights": "none", "channels": 8,
    "weights": null, "save_every": 1000, "eval_every": 1000
  }
}"#;
/// What it logged for them. Another processor adds in another order.
const LOSSES: [f64; 4] = [3.201974, 3.160013, 3.1091073, 3.0688202];
const METADATA: &str = "format ebbtide_format_version model model_version classes backbone channels min_size max_size \
                        image_mean image_std optimizer optimizer_format_version run_position";

/// Its weight files are too large to keep, so this takes all that it did not write out of a new run's.
fn begin(project: &Project, run: &str, steps: usize) {
    project.train(run, &format!("{SMALL} {PLAIN} {FLAGS} --stop-at {steps}"));
    fs::write(project.path(run).join("settings.json"), SETTINGS).unwrap();
    fs::remove_file(project.path(run).join("split.json")).unwrap();
    for name in ["state", "model"].map(|file| format!("{run}/{file}.safetensors")) {
        let bytes = project.bytes(&name);
        let (header, tensors) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
        let mut header: Value = serde_json::from_slice(header).unwrap();
        let metadata = header["__metadata__"].as_object_mut().unwrap();
        metadata.retain(|key, _| METADATA.split(' ').any(|old| old == key) || key.starts_with("optimizer.steps."));
        if let Some(text) = metadata.get_mut("run_position") {
            let new: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
            *text = json!({"step": new["step"], "generator": new["generator"], "loss_scale": null}).to_string().into();
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        fs::write(project.path(name), [&(header.len() as u64).to_le_bytes(), &header[..], tensors].concat()).unwrap();
    }
}

#[test]
fn an_older_run_resumes_with_the_same_losses() {
    let project = Project::without_validation();
    project.train("straight", &format!("{SMALL} {PLAIN} {FLAGS}"));
    begin(&project, "old", 2);
    let (report, messages) = project.run("eval data --weights old/model.safetensors");
    assert!(messages.contains("it is taken to be that run's"), "{messages}");
    assert!(report["set"] == "held_out" && report["images"] == 2, "{report}");

    // As if it had been killed between its state and its model.
    begin(&project, "earlier", 1);
    fs::rename(project.path("earlier/model.safetensors"), project.path("old/model.safetensors")).unwrap();
    assert!(project.train("old", "--resume --stop-at 3").1.contains("has not recorded its --budget"));
    assert!(!project.train("old", "--resume").1.contains("warning"));
    let losses = project.column("old", "step", "loss");
    assert_eq!(losses, project.column("straight", "step", "loss"));
    assert!(
        losses.iter().zip(LOSSES).all(|(now, then)| (now.as_f64().unwrap() / then - 1.0).abs() < 1e-3),
        "{losses:?}"
    );
    assert!(project.have_same_weights(["old/state.safetensors", "straight/state.safetensors"]));
    assert!(project.have_same(["old", "straight"], "split.json"));
}

/// Later ones have all of that, and still no key for an average, patience, tiles or most augmentation.
#[test]
fn a_run_keeps_its_recipe_where_its_settings_are_silent() {
    let project = Project::new();
    let flags =
        format!("{SMALL} {} --optimizer sgd --steps 3", PLAIN.replace("scale-jitter off", "scale-jitter 0.5,2"));
    project.train("straight", &flags);
    project.train("old", &format!("{flags} --stop-at 1"));
    project.edit_json("old/settings.json", |settings| {
        let first: Value = serde_json::from_str(SETTINGS).unwrap();
        settings["run_format_version"] = 1.into();
        settings["recipe"].as_object_mut().unwrap().retain(|key, _| first["recipe"].get(key).is_some());
    });
    project.assert_refused("old", "--resume --ema 0.9", "the run's --ema is 0, not 0.9");
    project.train("old", "--resume");
    project.assert_same_runs(["straight", "old"]);
    assert!(project.have_same(["straight", "old"], "settings.json"));
}

/// That release counted a repeated object twice, and did not take `my_val` for a validation set.
#[test]
fn an_older_run_reads_its_data_as_it_did() {
    let project = Project::without_validation();
    begin(&project, "old", 1);
    let (left, right) = ((0, [2, 4, 12, 14]), (1, [8, 7, 12, 14]));
    project.write_split("train", &["left", "right"], &[[48, 40]; 10], &[left, right, right]);
    project.write_split("my_val", &["left", "right"], &[[40, 48]; 3], &[left, right]);
    assert!(project.train("new", &format!("{SMALL} {FLAGS} --stop-at 1")).1.contains("counts once"));
    assert_eq!(project.json("new/split.json")["validation"], "given");
    for flags in ["--resume --stop-at 2", "--resume"] {
        let (_, messages) = project.train("old", flags);
        assert!(!messages.contains("counts once"), "{messages}");
        assert_eq!(project.json("old/split.json")["validation"], "held_out");
    }
}

#[test]
fn an_older_run_notices_another_number_of_validation_photos() {
    let project = Project::without_validation();
    begin(&project, "old", 1);
    let objects = [(0, [2, 4, 12, 14]), (1, [8, 7, 12, 14])];
    let write = |split, photos| project.write_split(split, &["left", "right"], &vec![[48, 40]; photos], &objects);
    write("train", 8);
    write("valid", 3);
    project.assert_refused("old", "--resume", "the run has 2 validation photos, and the data 3");
    write("valid", 1);
    let (_, messages) = project.train("old", "--resume --stop-at 1");
    assert!(messages.contains("warning: the run has 2 validation photos, and the data 1"), "{messages}");
}

#[test]
fn an_older_run_sees_deep_photos_as_it_did() {
    let project = Project::without_validation();
    (0..10).for_each(|at| fs::write(project.path(format!("data/train/train{at}.png")), deep_photo(at, 4000)).unwrap());
    begin(&project, "old", 1);
    project.train("old", "--resume --stop-at 1");
    assert_eq!(project.json("old/settings.json")["contrast"], "full_range");
}

#[test]
fn a_damaged_state_without_checksums_replaces_no_model() {
    let project = Project::without_validation();
    begin(&project, "old", 1);
    let [state, model] = ["old/state.safetensors", "old/model.safetensors"].map(|file| project.bytes(file));
    let (end, early) = (state.len(), (state.len() / 8).next_multiple_of(4));
    for (range, byte, cause) in [
        (early..end, 0, "has zeros where the run's model has weights"),
        (end / 2..end / 2 + 8, 255, "holds NaN"),
        (early..early + 4, 1, "differs from model.safetensors in 1 of their tensors"),
    ] {
        let mut damaged = state.clone();
        damaged[range].fill(byte);
        fs::write(project.path("old/state.safetensors"), damaged).unwrap();
        project.assert_refused("old", "--resume", cause);
        assert!(project.bytes("old/model.safetensors") == model);
    }
}
