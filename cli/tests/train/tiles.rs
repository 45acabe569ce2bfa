//! Large photos of small objects.

use ebbtide::{
    prelude::*,
    vision::{
        MaskRcnn,
        data::{Photo, Tiling},
    },
};

use crate::Project;

const LIGHT: &str = "--backbone mobilenet-v3 --backbone-weights none --channels 8 --optimizer sgd";
const CLASSES: [&str; 2] = ["left", "right"];

fn opened(project: &Project, run: &str) -> (Option<Tiling>, usize) {
    let opened =
        MaskRcnn::open(project.path(run).join("model.safetensors"), &Device::dry(), |options| options).unwrap();
    (opened.model.tiling(), opened.most_detections)
}

#[test]
fn small_objects_bring_tiles_by_themselves_and_a_size_keeps_photos_whole() {
    let project = Project::new();
    project.write_split("train", &CLASSES, &[[3200, 200]], &[(0, [5, 5, 20, 20]), (1, [3000, 150, 20, 20])]);
    let flags = format!("{LIGHT} --batch 1 --steps 50 --stop-at 1");
    let (_, messages) = project.train("tiled", &flags);
    assert!(messages.contains("under 20 px, and under 8 at --size 800. Photos are scaled by 1.6"), "{messages}");
    assert_eq!(opened(&project, "tiled").0, Some(Tiling { scale: 1.6, side: 800, overlap: 64 }));
    project.assert_refused("tiled", "--resume --tile off", "not unset");

    // A tiled model follows the new run.
    let (_, messages) = project.train("whole", "--weights tiled/model.safetensors --size 320 --batch 1 --stop-at 1");
    assert!(messages.contains("warning: a quarter of the objects are under 20 px, and under 3 at"), "{messages}");
    assert_eq!(opened(&project, "whole").0, None);

    // So does a run from before there were tiles.
    project.edit_json("whole/settings.json", |settings| {
        settings["recipe"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("tile") && key != "scale");
    });
    project.train("whole", "--resume --stop-at 2");
    assert_eq!(opened(&project, "whole").0, None);
}

#[test]
fn a_tiled_run_counts_crops_and_tiles_and_resumes_bit_for_bit() {
    let project = Project::new();
    // 120 objects in a photo, and few in a tile.
    let objects = Vec::from_iter((0..120).map(|at| (at % 2, [at % 20 * 10, at / 20 * 10, 8, 8])));
    project.write_split("train", &CLASSES, &[[200, 64], [210, 64]], &objects);
    project.write_split("valid", &CLASSES, &[[200, 30]], &objects[..60]);
    let flags = format!("{LIGHT} --tile 64 --scale 1 --tile-overlap 16 --batch 3 --epochs 1");
    let (report, _) = project.train("straight", &flags);
    // Each photo has the area of four crops, when rounded up.
    assert_eq!(project.column("straight", "step", "epoch"), [0.375, 0.75, 1.125]);
    assert_eq!(project.column("straight", "score", "step"), [3]);
    assert_eq!(opened(&project, "straight"), (Some(Tiling { scale: 1.0, side: 64, overlap: 16 }), 100));
    assert_eq!(Photo::open(project.path("straight/samples/0.png")).unwrap().size(), [128, 30]);
    let (scored, _) = project.run("eval data --weights straight/model.safetensors");
    assert!(report["max_detections"] == 100 && scored["max_detections"] == 100, "{report} {scored}");

    project.train("halves", &format!("{flags} --stop-at 1"));
    project.train("halves", &format!("{flags} --resume"));
    project.assert_same_runs(["straight", "halves"]);
}
