//! When vertical flips and quarter turns come on by themselves.

use std::f64::consts::TAU;

use serde_json::json;

use crate::{LABELS, Project, SMALL, assert_failed};

const OBJECTS: usize = 240;
const LONG: [[f64; 2]; 4] = [[-9.0, -4.0], [9.0, -4.0], [9.0, 4.0], [-9.0, 4.0]];
const SQUARE: [[f64; 2]; 4] = [[-6.0, -6.0], [6.0, -6.0], [6.0, 6.0], [-6.0, 6.0]];
const TRIANGLE: [[f64; 2]; 3] = [[0.0, -10.0], [8.66, 5.0], [-8.66, 5.0]];

/// The recipe's two choices for copies of an outline, each with a class and a share of a full turn.
fn choices(outline: &[[f64; 2]], count: usize, pose: impl Fn(usize) -> (usize, f64), flags: &str) -> [bool; 2] {
    let project = Project::new();
    let object = |at: usize| {
        let ((class, turn), centre) = (pose(at), [14.0 + (at % 19) as f64 * 0.7, 14.0 + (at % 17) as f64 * 0.7]);
        let (sin, cos) = (turn * TAU).sin_cos();
        let corners = outline.iter().flat_map(|[x, y]| [centre[0] + x * cos - y * sin, centre[1] + x * sin + y * cos]);
        json!({"id": at, "image_id": at % 5, "category_id": class, "segmentation": [Vec::from_iter(corners)]})
    };
    project.edit_json(LABELS, |labels| labels["annotations"] = (0..count).map(object).collect());
    // The settings are written before the first step, which need not fit.
    let flags = format!("{SMALL} {flags} --budget 60MiB --host-limit off --micro-batch off --ema off");
    assert_failed(project.start("run", &flags), "orientation: the objects");
    let recipe = &project.json("run/settings.json")["recipe"];
    ["vertical_flip", "quarter_turns"].map(|key| recipe[key].as_bool().unwrap())
}

fn every_way(at: usize) -> (usize, f64) {
    (at % 2, at as f64 * 0.618)
}

#[test]
fn objects_that_lie_every_way_are_turned_unless_a_flag_says_otherwise() {
    assert_eq!(choices(&LONG, OBJECTS, every_way, ""), [true, true]);
    assert_eq!(choices(&TRIANGLE, OBJECTS, every_way, "--quarter-turns off"), [true, false]);
    assert_eq!(choices(&SQUARE, OBJECTS, every_way, "--horizontal-flip off"), [false, true]);
}

#[test]
fn objects_that_may_have_an_up_are_not_turned() {
    let nearly_upright = |at: usize| (at % 2, (at % 11) as f64 * 0.008 - 0.04);
    for outline in [&LONG[..], &SQUARE, &TRIANGLE] {
        assert_eq!(choices(outline, OBJECTS, nearly_upright, ""), [false; 2], "{outline:?}");
    }
    // Together they cancel, and the direction is the class.
    assert_eq!(choices(&TRIANGLE, OBJECTS, |at| (at % 2, (at % 2) as f64 / 2.0), ""), [false; 2]);
    let disc =
        Vec::from_iter((0..32).map(|at| (f64::from(at) * TAU / 32.0).sin_cos()).map(|(y, x)| [9.0 * x, 9.0 * y]));
    assert_eq!(choices(&disc, OBJECTS, every_way, ""), [false; 2]);
    assert_eq!(choices(&LONG, 40, every_way, "--vertical-flip on"), [true, false]);
}
