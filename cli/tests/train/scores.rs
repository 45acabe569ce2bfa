//! When a run is scored, and under what cap.

use ebbtide::{prelude::*, vision::MaskRcnn};

use crate::{Project, SMALL};

#[test]
fn a_run_is_saved_and_scored_ten_times_whatever_its_length_becomes() {
    let project = Project::new();
    project.train("run", &format!("{SMALL} --optimizer sgd --steps 20 --stop-at 5"));
    assert_eq!(project.column("run", "score", "step"), [2, 4]);
    project.train("run", "--resume --steps 70 --stop-at 8");
    assert_eq!(project.column("run", "score", "step"), [2, 4, 7]);
}

#[test]
fn the_cap_on_detections_follows_the_data_unless_it_is_given() {
    let project = Project::new();
    let grid = |count: usize| Vec::from_iter((0..count).map(|at| (at % 2, [at % 16 * 3, at / 16 * 4, 2, 3])));
    let caps = |run: &str, flags: &str| {
        let (report, _) = project.train(run, &format!("{SMALL} --optimizer sgd --steps 1 {flags}"));
        let model = format!("{run}/model.safetensors");
        let (scored, _) = project.run(format!("eval data --weights {model} {flags}").trim());
        let opened = MaskRcnn::open(project.path(model), &Device::dry(), |options| options).unwrap();
        let [train, eval] = [report, scored].map(|report| report["max_detections"].as_u64().unwrap() as usize);
        [train, eval, opened.most_detections]
    };
    project.write_split("train", &["left", "right"], &[[48, 40]], &grid(150));
    project.write_split("valid", &["left", "right"], &[[48, 40]], &grid(100));
    assert_eq!(caps("sparse", ""), [100, 100, 300]);
    project.write_split("valid", &["left", "right"], &[[48, 40]], &grid(101));
    assert_eq!(caps("dense", ""), [202, 202, 300]);
    assert_eq!(caps("given", "--max-detections 100"), [100; 3]);
}
