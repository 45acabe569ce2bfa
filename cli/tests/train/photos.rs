//! What a resume and `eval` keep of a run's data.

use std::fs;

use ebbtide::{
    prelude::*,
    vision::{
        Image, MaskRcnn,
        data::{CocoDataset, Contrast, Dataset},
    },
};
use serde_json::{Value, json};

use crate::{LABELS, Project, SMALL};

fn flags() -> String {
    format!("{SMALL} --optimizer sgd --steps 30")
}

fn reverse_photos(project: &Project) {
    project.edit_json(LABELS, |labels| {
        let images = labels["images"].as_array_mut().unwrap();
        images.reverse();
        let renumber = |id: &mut Value| *id = json!(100 - id.as_u64().unwrap());
        images.iter_mut().for_each(|image| renumber(&mut image["id"]));
        labels["annotations"].as_array_mut().unwrap().iter_mut().for_each(|object| renumber(&mut object["image_id"]));
    });
}

#[test]
fn the_held_out_photos_stay_whatever_their_order() {
    let project = Project::without_validation();
    let (straight, _) = project.train("straight", &format!("{} --seed 5 --stop-at 3", flags()));
    project.train("halves", &format!("{} --seed 5 --stop-at 1", flags()));
    for (seed, is_trained_on) in [(5, false), (6, true)] {
        let (_, messages) = project.run(&format!("eval data --weights halves/model.safetensors --held-out {seed}"));
        assert_eq!(messages.contains("was trained on photos"), is_trained_on, "{messages}");
    }
    reverse_photos(&project);
    project.train("halves", "--resume --stop-at 3");
    project.assert_same_runs(["straight", "halves"]);
    assert!(project.have_same(["straight", "halves"], "split.json"));

    // The model knows them by itself: only the held-out photos keep their objects.
    fs::rename(project.path("halves/model.safetensors"), project.path("moved.safetensors")).unwrap();
    let held_out = project.json("halves/split.json")["valid"].take();
    project.edit_json(LABELS, |labels| {
        let is_held = |image: &&Value| held_out.as_array().unwrap().iter().any(|one| one["name"] == image["file_name"]);
        let ids: Vec<_> =
            labels["images"].as_array().unwrap().iter().filter(is_held).map(|it| it["id"].clone()).collect();
        labels["annotations"].as_array_mut().unwrap().retain(|object| ids.contains(&object["image_id"]));
    });
    let (report, messages) = project.run("eval data --weights moved.safetensors");
    assert!(report["set"] == "held_out" && report["images"] == 2 && report["by_class"][0]["objects"] == 2, "{report}");
    assert!((report["box_ap"].as_f64().unwrap() - straight["box_ap"].as_f64().unwrap()).abs() < 1e-4, "{report}");
    assert!(messages.contains("scoring 2 photos that were held out of"), "{messages}");
    let (report, messages) = project.run("eval data --weights moved.safetensors --all");
    assert!(
        report["set"] == "all" && report["images"] == 10 && messages.contains("was trained on photos"),
        "{messages}"
    );

    // Other photos under the same names are not the run's.
    project.write_split("train", &["left", "right"], &[[44, 40]; 10], &[(0, [2, 4, 12, 14])]);
    let (report, messages) = project.run("eval data --weights moved.safetensors");
    assert!(report["images"] == 10 && !messages.contains("warning"), "{messages}");
}

#[test]
fn edited_labels_stop_a_resume_until_they_are_allowed() {
    let project = Project::new();
    project.train("run", &format!("{} --stop-at 1", flags()));
    let (sound, resume) = (project.text(LABELS), "--resume --stop-at 1");
    project.edit_json(LABELS, |labels| labels["annotations"].as_array_mut().unwrap().reverse());
    project.train("run", resume);

    fs::copy(project.path("data/train/train0.png"), project.path("data/train/other.png")).unwrap();
    let changed = "the labels have changed in 1 of the run's photos, such as train0.png";
    for (place, value, cause) in [
        ("/images/0/file_name", json!("other.png"), "the run has the photo train0.png, and the data has not"),
        ("/annotations/0/segmentation/0/0", json!(4), changed),
        ("/annotations/0/category_id", json!(1), changed),
    ] {
        fs::write(project.path(LABELS), &sound).unwrap();
        project.edit_json(LABELS, |labels| *labels.pointer_mut(place).unwrap() = value);
        project.assert_refused("run", resume, cause);
    }
    assert!(project.train("run", &format!("{resume} --allow-edited-labels")).1.contains(changed));
    assert!(!project.train("run", resume).1.contains("changed"));

    // A flag that reads the same file another way edits them too.
    project.edit_json(LABELS, |labels| labels["annotations"][0]["iscrowd"] = json!(1));
    project.train("run", &format!("{resume} --allow-edited-labels"));
    project.assert_refused("run", &format!("{resume} --crowds-as-objects"), changed);
    project.train("run", &format!("{resume} --crowds-as-objects --allow-edited-labels"));
}

#[test]
fn a_resume_and_eval_keep_the_data_flags() {
    let project = Project::new();
    fs::rename(project.path("data/valid"), project.path("apart")).unwrap();
    for file in [LABELS, "apart/_annotations.coco.json"] {
        project.edit_json(file, |labels| {
            labels["annotations"].as_array_mut().unwrap().iter_mut().for_each(|object| object["iscrowd"] = json!(1));
        });
    }
    let flags = format!("{} --crowds-as-objects --valid apart", flags());
    project.train("straight", &format!("{flags} --stop-at 2"));
    project.train("halves", &format!("{flags} --stop-at 1"));
    project.train("halves", "--resume --stop-at 2");
    project.assert_same_runs(["straight", "halves"]);
    assert_eq!(project.run("eval apart --weights halves/model.safetensors").0["by_class"][0]["objects"], 1);

    fs::rename(project.path("apart"), project.path("moved")).unwrap();
    project.assert_refused("halves", "--resume", "the run's --valid is gone");
    project.train("halves", "--resume --valid moved --stop-at 2");
}

/// A grey 16-bit TIFF of 48×40 pixels, with values from 0 to `most`.
pub fn deep_photo(seed: u32, most: u32) -> Vec<u8> {
    let tags: [(u16, u32); 8] =
        [(256, 48), (257, 40), (258, 16), (259, 1), (262, 1), (273, 110), (278, 40), (279, 3840)];
    let mut file = b"II*\0\x08\0\0\0\x08\0".to_vec();
    for (tag, value) in tags {
        file.extend([&tag.to_le_bytes()[..], &[4, 0, 1, 0, 0, 0], &value.to_le_bytes()].concat());
    }
    file.extend([0; 4]);
    file.extend((0..48 * 40).flat_map(|at| ((at * (7 + seed) % (most + 1)) as u16).to_le_bytes()));
    file
}

#[test]
fn the_training_photos_contrast_holds_for_all_that_follows() {
    let project = Project::without_validation();
    let write = |name: String, seed, most| fs::write(project.path(name), deep_photo(seed, most)).unwrap();
    (0..10).for_each(|at| write(format!("data/train/train{at}.png"), at, 4000));
    project.write_split("valid", &["left", "right"], &[[48, 40]], &[(0, [2, 4, 12, 14])]);
    write("data/valid/valid0.png".into(), 0, 1000);
    project.train("run", &format!("{} --stop-at 1", flags()));

    let (device, train) = (Device::cpu().unwrap(), CocoDataset::open(project.path("data/train")).unwrap());
    let open = || MaskRcnn::open(project.path("run/model.safetensors"), &device, |options| options).unwrap();
    assert!(matches!(train.contrast(), Contrast::Window { white: 3900.0..=4000.0, .. }));
    assert_eq!(open().contrast, train.contrast());
    let photo = CocoDataset::open_like(project.path("data/valid"), &train).unwrap().get(0).unwrap().photo;
    let found = open().model.detect(&[Image::from_photo(&photo, &device)]).unwrap().remove(0);
    project.run("predict data/valid --weights run/model.safetensors --out found");
    assert_eq!(project.json("found/results.json")[0]["score"].as_f64().unwrap() as f32, found[0].score);

    // What it finds under that contrast, `eval` finds too.
    project.edit_json("data/valid/_annotations.coco.json", |labels| {
        let label = |one: &Value| {
            let [x, y, w, h] = [0, 1, 2, 3].map(|at| one["bbox"][at].as_f64().unwrap());
            let (class, outline) = (one["category_id"].as_u64().unwrap() - 1, [x, y, x + w, y, x + w, y + h, x, y + h]);
            json!({"image_id": 0, "category_id": class, "bbox": one["bbox"], "segmentation": [outline]})
        };
        labels["annotations"] = json!([label(&project.json("found/results.json")[0])]);
    });
    assert_eq!(project.run("eval data --weights run/model.safetensors").0["box_ap"], 1.0);

    write("data/train/train0.png".into(), 0, 60_000);
    project.train("run", "--resume --allow-edited-labels --stop-at 2");
    assert_eq!(open().contrast, train.contrast());
}
