//! Early stopping.

use serde_json::{Value, json};

use crate::{Project, SMALL};

/// A run at step 1 whose own detections have become the labels, so that it has an AP to lose.
fn begin(project: &Project, runs: &[&str]) {
    for run in runs {
        project.train(run, &format!("{SMALL} --optimizer sgd --steps 9 --eval-every 1 --stop-at 1"));
    }
    project.run(&format!("predict data/valid --weights {}/best.safetensors --out found --min-score 0", runs[0]));
    let label = |one: &Value| {
        let class = one["category_id"].as_u64().unwrap() - 1;
        json!({"image_id": 0, "category_id": class, "segmentation": one["segmentation"]})
    };
    let found = project.json("found/results.json");
    project.edit_json("data/valid/_annotations.coco.json", |labels| {
        labels["annotations"] = found.as_array().unwrap().iter().map(label).collect();
    });
}

#[test]
fn a_run_that_gets_no_better_stops_at_the_same_step_however_it_is_resumed() {
    let (project, flags) = (Project::new(), "--resume --allow-edited-labels --lr 0.02 --patience 2");
    begin(&project, &["straight", "halves"]);
    let (report, _) = project.train("straight", flags);
    assert!(report["step"] == 3 && report["best_step"] == 1, "{report}");
    assert!(report["finished"] == true && report["stopped_early"] == true && report["mask_ap"].is_f64(), "{report}");

    assert_eq!(project.train("halves", &format!("{flags} --stop-at 2")).0["stopped_early"], false);
    for _ in 0..2 {
        assert_eq!(project.train("halves", "--resume").0["stopped_early"], true);
        project.assert_same_runs(["straight", "halves"]);
    }
    // The default has a floor, since a short run's scores are mostly chance.
    let (report, _) = project.train("halves", "--resume --patience auto --steps 5");
    assert!(report["step"] == 5 && report["stopped_early"] == false, "{report}");
}
