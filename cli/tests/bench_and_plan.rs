//! `ebbtide bench` and `ebbtide plan`.

use std::{
    fs,
    process::{Command, Output},
};

use serde_json::{Value, json};

fn ebbtide(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
    command.args(arguments.split_whitespace());
    command
}

fn text(Output { status, stdout, stderr }: Output) -> String {
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn json(arguments: &str) -> Value {
    let text = text(ebbtide(arguments).arg("--json").output().unwrap());
    assert_eq!(text.lines().count(), 1, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {report}"))
}

const DRY: &str = "bench --device dry --steps 1 --dtype bf16 --mask-rois 420";
const MEASURED: [&str; 5] = ["step_ms", "images_per_s", "first_step_s", "loss", "step_ms_range"];
const COUNTED: [&str; 5] = ["mask_rois", "peak_allocated_gib", "peak_reserved_gib", "evicted_gib", "host_gib"];

fn assert_has_every_key(report: &Value) {
    let mut keys = [&MEASURED[..], &COUNTED, &["config", "device", "micro_batch", "outside_allocator_gib"]].concat();
    keys.sort_unstable();
    let mut found = Vec::from_iter(report.as_object().unwrap().keys());
    found.sort_unstable();
    assert_eq!(found, keys);
    assert!(COUNTED.iter().all(|key| report[key].is_number()), "{report}");
}

#[test]
fn the_dry_device_gives_peaks_and_null_times() {
    let report = json(DRY);
    assert_has_every_key(&report);
    assert!(MEASURED.iter().chain(&["outside_allocator_gib", "micro_batch"]).all(|key| report[key].is_null()));
    let config = json!({
        "model": "mask-rcnn", "device": "dry", "batch": 36, "size": 800, "objects": 10, "dtype": "bf16", "mask_rois": 420,
        "checkpoint": false, "steps": 1, "inference": false,
    });
    assert_eq!([&report["config"], &report["mask_rois"], &report["evicted_gib"]], [&config, &json!(420), &json!(0.0)]);
    let [allocated, reserved] = ["peak_allocated_gib", "peak_reserved_gib"].map(|key| number(&report, key));
    assert!(5.5 < allocated && allocated <= reserved && reserved <= 10.0, "{report}");
    assert!(number(&json(&format!("{DRY} --checkpoint")), "peak_reserved_gib") <= 5.5);
    assert!(text(ebbtide(DRY).output().unwrap()).contains(&format!("{reserved:.2} GiB (predicted)")));
}

#[test]
fn the_second_variant_takes_more_memory_and_fits_a_budget_in_parts() {
    let [first, second] = ["mask-rcnn", "mask-rcnn-v2"].map(|model| json(&format!("{DRY} --model {model}")));
    assert_eq!(second["config"]["model"], "mask-rcnn-v2");
    assert!(number(&second, "peak_reserved_gib") > number(&first, "peak_reserved_gib"), "{first} {second}");
    let report = json(&format!("{DRY} --model mask-rcnn-v2 --budget 3GiB --micro-batch auto"));
    assert!(number(&report, "peak_reserved_gib") <= 3.0 && number(&report, "micro_batch") < 36.0, "{report}");
}

#[test]
fn a_real_device_gives_times_and_a_loss() {
    let report = json("bench --device cpu --batch 1 --size 32 --objects 1 --steps 1");
    assert_has_every_key(&report);
    assert!(["step_ms", "first_step_s", "loss", "mask_rois"].iter().all(|key| number(&report, key) > 0.0), "{report}");
    assert_eq!(report["step_ms_range"], json!([report["step_ms"], report["step_ms"]]));
}

#[test]
fn a_budget_evicts_and_splits_the_batch_only_when_asked() {
    for flags in ["--budget 5GiB", "--budget 5GiB --micro-batch auto", "--budget 5GiB --micro-batch 99"] {
        let report = json(&format!("{DRY} {flags}"));
        assert!(number(&report, "peak_reserved_gib") <= 5.0 && number(&report, "evicted_gib") > 1.0, "{report}");
        assert!(report["micro_batch"].is_null(), "{report}");
    }
    let report = json(&format!("{DRY} --budget 2GiB --micro-batch auto"));
    assert!(number(&report, "peak_reserved_gib") <= 2.0 && number(&report, "micro_batch") >= 3.0, "{report}");
    let crowded = json("bench --device dry --steps 1 --dtype bf16 --budget 1.5GiB --micro-batch auto");
    assert!(number(&crowded, "peak_reserved_gib") <= 1.5 && crowded["mask_rois"] == 36 * 128, "{crowded}");
    let offloaded = json(&format!("{DRY} --budget 1GiB --micro-batch 6"));
    assert!(number(&offloaded, "peak_reserved_gib") <= 1.0 && number(&offloaded, "host_gib") > 0.2, "{offloaded}");
    assert_eq!(json(&format!("{DRY} --micro-batch 10"))["micro_batch"], 10);
}

#[test]
fn the_other_models_fit_half_of_their_peak_with_little_recomputation() {
    let folder = tempfile::tempdir().unwrap();
    let timeline = folder.path().join("step.json");
    let run = |flags: &str| {
        let report =
            json(&format!("bench --device dry --steps 1 --dtype bf16 {flags} --timeline {}", timeline.display()));
        let points = serde_json::from_slice::<Value>(&fs::read(&timeline).unwrap()).unwrap()["points"].take();
        (report, number(points.as_array().unwrap().last().unwrap(), "ms"))
    };
    for (model, batch, size, max_gib) in [("resnet50", 256, 224, 10.5), ("gpt2", 16, 1024, 7.0)] {
        let (plain, plain_ms) = run(&format!("--model {model}"));
        assert_eq!([&plain["config"]["batch"], &plain["config"]["size"]], [batch, size]);
        // The report has three decimals.
        let half = (number(&plain, "peak_reserved_gib") * 500.0).floor() / 1000.0;
        let (budgeted, ms) = run(&format!("--model {model} --budget {half}GiB"));
        assert!(2.0 * half < max_gib && number(&budgeted, "peak_reserved_gib") <= half, "{plain} {budgeted}");
        assert!(ms < 1.2 * plain_ms, "{model}: {ms} ms by count, against {plain_ms}");
    }
}

#[test]
fn resnet50_trains_on_one_image_of_the_least_size() {
    assert!(
        number(&json("bench --device dry --model resnet50 --size 33 --batch 1 --steps 1"), "peak_reserved_gib") > 0.0
    );
}

#[test]
fn it_writes_a_report_and_timelines() {
    let report = json(&format!("{DRY} --report"));
    let categories = report["at_peak"]["categories"].as_object().unwrap();
    let gib = categories.values().map(|bytes| bytes.as_f64().unwrap()).sum::<f64>() / f64::from(1 << 30);
    assert!((gib - number(&report, "peak_allocated_gib")).abs() < 1e-3, "{report}");
    assert!(report["at_peak"]["holders"].to_string().contains("backbone.layer2"), "{report}");

    let folder = tempfile::tempdir().unwrap();
    let timeline = |name: &str| {
        let path = folder.path().join(name);
        text(ebbtide(DRY).arg("--timeline").arg(&path).output().unwrap());
        fs::read_to_string(path).unwrap()
    };
    assert!(timeline("step.SVG").starts_with("<svg"));
    let timeline: Value = serde_json::from_str(&timeline("step.json")).unwrap();
    assert_eq!(timeline["at_peak"]["categories"], report["at_peak"]["categories"]);
}

#[test]
fn a_timeline_that_cannot_be_written_does_not_cost_the_measurement() {
    let folder = tempfile::tempdir().unwrap();
    let output = ebbtide(&format!("{DRY} --json --timeline no/step.json")).current_dir(&folder).output().unwrap();
    assert!(output.status.code() == Some(1) && output.stderr.starts_with(b"error: no/step.json: "), "{output:?}");
    assert_has_every_key(&serde_json::from_slice(&output.stdout).unwrap());
}

#[test]
fn refusals_name_their_cause() {
    for (arguments, cause) in [
        ("bench --device cpu --mask-rois 5", "--mask-rois needs --device dry"),
        ("bench --device dry --batch 2 --mask-rois 257", "over the 256"),
        ("bench --device dry --inference", "need a real device"),
        ("bench --device dry --profile", "need a real device"),
        ("bench --device dry --micro-batch auto", "needs --budget"),
        ("bench --device dry --micro-batch 0", "from 1 up"),
        ("bench --device dry --budget 5", "like 4GiB"),
        (
            "bench --device dry --budget 2GiB --host-limit off",
            "Try --micro-batch auto, a larger --budget, a larger --host-limit, --dtype bf16, a smaller --batch",
        ),
        ("bench --device dry --budget 1MiB", "out of memory"),
        ("bench --device dry --budget 100MiB --micro-batch auto --host-limit 1MiB", "out of memory"),
        ("bench --device dry --timeline step.png", ".svg or .json"),
        ("bench --device dry --batch 0", "--batch"),
        ("bench --device dry --size 100000", "--size"),
        ("bench --device dry --steps 0", "--steps"),
        ("bench --device cpu --inference --checkpoint", "cannot be used with"),
        ("bench --device dry --model gpt2 --objects 3", "for --model mask-rcnn"),
        ("bench --device cpu --model resnet50 --inference", "for --model mask-rcnn"),
        ("bench --device dry --model resnet50 --size 32 --batch 1", "--size of 33 or more"),
        ("plan --model resnet50 --size 32 --card 1GiB", "--size of 33 or more"),
        ("plan --card lots", "like 4GiB"),
        ("plan --batch 2 --mask-rois 257", "over the 256"),
    ] {
        let Output { status, stdout, stderr } = ebbtide(arguments).arg("--json").output().unwrap();
        let message = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{arguments}: {status}, {message}");
        assert!(message.contains(cause), "{arguments}: {message}");
    }
}

#[test]
fn a_plan_agrees_with_the_bench() {
    let plan = json("plan --optimizer sgd --mask-rois 420 --card 8GiB");
    let modes = plan["modes"].as_array().unwrap();
    let column = |key| Vec::from_iter(modes.iter().map(|mode| number(mode, key)));
    assert_eq!(
        Vec::from_iter(modes.iter().map(|mode| &mode["mode"])),
        ["no_grad", "plain", "checkpoint", "least_budget"]
    );
    let (peaks, batches) = (column("peak_reserved_gib"), column("largest_batch"));
    assert!(peaks[1] > peaks[2] && peaks[2] > peaks[3] && peaks[1] > peaks[0], "{plan}");
    assert!(batches[1] < 36.0 && 36.0 < batches[2] && batches[2] <= batches[3], "{plan}");
    assert_eq!(
        (number(&plan, "usable_gib"), &plan["micro_batch"], &plan["config"]["batch"]),
        (7.375, &json!(36), &json!(36))
    );

    // Later steps may leave a little more cache than the two of a plan.
    for (flags, planned) in [("", peaks[1]), ("--checkpoint", peaks[2])] {
        let peak = number(&json(&format!("{DRY} {flags}")), "peak_reserved_gib");
        assert!((planned..planned * 1.03).contains(&peak), "{peak} against {planned}");
    }
    let passes =
        |gib: f64| ebbtide(&format!("{DRY} --budget {gib}GiB --host-limit off")).output().unwrap().status.success();
    assert!(passes(peaks[3] + 0.001) && !passes(peaks[3] - 0.001));
}

#[test]
fn a_plan_has_the_defaults_of_train() {
    let plan = |flags: &str| json(&format!("plan --batch 2 --size 64 --card 1MiB {flags}"));
    let (default, plain_gib) = (plan(""), |plan: &Value| number(&plan["modes"][1], "peak_reserved_gib"));
    assert_eq!([&default["config"]["dtype"], &default["config"]["optimizer"]], ["bf16", "adamw"]);
    // AdamW keeps one more value than SGD for each of 44 million weights.
    let more = plain_gib(&default) - plain_gib(&plan("--optimizer sgd"));
    assert!((0.13..0.2).contains(&more), "{more}");
    assert!(plan("--model resnet50")["config"]["optimizer"].is_null());
}

#[test]
fn a_plan_says_when_the_batch_does_not_fit() {
    let on = |card: &str| text(ebbtide(&format!("plan --batch 8 --dtype bf16 --card {card}")).output().unwrap());
    assert!(on("1.6GiB").contains("use --micro-batch"));
    assert!(on("700MiB").contains("Not even one image"));
    let plan = json("plan --batch 2 --size 64 --card 1MiB");
    assert!(plan["micro_batch"].is_null() && plan["modes"][3]["largest_batch"] == 0, "{plan}");
}
