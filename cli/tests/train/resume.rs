use std::fs;

use crate::{Project, SMALL};

#[test]
fn four_steps_equal_two_a_resume_and_two_more() {
    for more in [
        "--dtype f16 --copy-paste 1 --vertical-flip on --quarter-turns on",
        "--optimizer sgd --lr 1e-5 --scale-jitter 0.5,2 --group-by-aspect --checkpoint --seed 3",
    ] {
        let (project, flags) = (Project::new(), format!("{SMALL} --steps 4 {more}"));
        let (straight, _) = project.train("straight", &flags);
        let (half, _) = project.train("halves", &format!("{flags} --stop-at 2"));
        assert!(half["step"] == 2 && half["finished"] == false && half["box_ap"].is_f64(), "{half}");
        assert!(!project.have_same(["straight", "halves"], "model.safetensors"));

        // What a kill leaves: a step past the save, half a line, and half a file.
        let third = project.log("straight", "step").remove(2);
        fs::write(project.path("halves/log.jsonl"), project.text("halves/log.jsonl") + &format!("{third}\n{{\"ev"))
            .unwrap();
        fs::write(project.path("halves/.tmpAb3dE9"), "half").unwrap();
        let (whole, _) = project.train("halves", "--resume");
        project.assert_same_runs(["straight", "halves"]);
        assert!(whole["finished"] == true && whole["loss_by_tenth"] == straight["loss_by_tenth"], "{whole}");
    }
}

#[test]
fn a_resume_may_lengthen_a_run_but_not_make_another_of_it() {
    let project = Project::new();
    project.assert_refused("run", "--resume", "no run to resume");
    let (first, _) = project.train("run", &format!("{SMALL} --steps 2"));
    assert_eq!(project.train("run", &format!("{SMALL} --steps 2 --resume")).0, first);

    let settings = project.text("run/settings.json");
    project.assert_refused("run", "--resume --batch 3", "the run's --batch is 2, not 3");
    project.assert_refused("run", "--resume --scale-jitter 0.8,1.2", ", not 0.8,1.2");
    project.assert_refused("run", "--resume --quarter-turns on", "--quarter-turns is off, not on");
    project.assert_refused("run", "--resume --tile 32", "is unset, not");
    project.assert_refused("run", "--resume --steps 1", "at step 2, past --steps 1");
    assert_eq!(project.text("run/settings.json"), settings);
    assert!(project.train("run", "--resume --steps 3").1.contains("--steps changes from 2 to 3"));
    assert_eq!(project.column("run", "score", "step"), [1, 2, 3]);

    let annotations = "data/train/_annotations.coco.json";
    fs::write(project.path(annotations), project.text(annotations).replace("right", "wrong")).unwrap();
    project.assert_refused("run", "--resume", r#"the run has the classes ["left", "right"]"#);
    project.write_split("train", &["left", "right"], &[[48, 40]], &[(0, [1, 1, 9, 9]), (1, [9, 9, 9, 9])]);
    project.assert_refused("run", "--resume", "the run has 5 training");
}

#[test]
fn a_resume_keeps_the_memory_flags_until_they_are_taken_back() {
    let (project, flags) = (Project::new(), format!("{SMALL} --optimizer sgd --steps 30 --micro-batch 1"));
    project.train("straight", &format!("{flags} --budget 160MiB --stop-at 2"));
    project.train("halves", &format!("{flags} --budget 160MiB --stop-at 1"));
    let (report, _) = project.train("halves", "--resume --stop-at 2");
    assert_eq!(report["micro_batch"], 1);
    assert_eq!(project.json("halves/settings.json")["memory"]["budget"], 160 << 20);
    project.assert_same_runs(["straight", "halves"]);

    let advice = "Try a larger --budget, --dtype bf16, a new run with a smaller --size";
    project.assert_refused("halves", "--resume --budget 60MiB", advice);
    let (report, _) = project.train("halves", "--resume --budget off --micro-batch off --stop-at 3");
    assert!(report["micro_batch"].is_null(), "{report}");
    assert_eq!(project.json("halves/settings.json")["memory"]["budget"], "off");
}

#[test]
fn a_resume_keeps_the_parts_that_auto_chose() {
    let project = Project::new();
    let flags =
        SMALL.replace("--size 32", "--size 512") + " --optimizer sgd --steps 30 --micro-batch auto --budget 160MiB";
    assert_eq!(project.train("run", &format!("{flags} --stop-at 1")).0["micro_batch"], 1);
    assert_eq!(project.train("run", "--resume --stop-at 1").0["micro_batch"], 1);
    assert!(project.train("run", "--resume --stop-at 1 --budget 1GiB").0["micro_batch"].is_null());
}

#[test]
fn a_run_takes_the_fastest_way_that_fits_and_says_which() {
    let (project, flags) = (Project::new(), SMALL.replace("--size 32", "--size 512") + " --optimizer sgd --steps 30");
    let ways = [
        ("plain", "", "memory: the whole batch fits\n"),
        ("recomputing", "--budget 352MiB", "memory: the batch runs whole, and recomputes"),
        ("parts", "--budget 160MiB", "memory: the batch runs in micro-batches of 1"),
    ];
    for (run, budget, said) in ways {
        let (report, messages) = project.train(run, &format!("{flags} --stop-at 1 {budget}"));
        assert_eq!(messages.matches(said).count(), 1, "{messages}");
        assert_eq!(report["micro_batch"].is_null(), run != "parts", "{report}");
        project.assert_same_first_losses(["plain", run]);
    }
}

#[test]
fn one_command_line_starts_a_run_and_goes_on_with_it() {
    let (project, flags) = (Project::new(), format!("{SMALL} --steps 2 --resume=auto"));
    // A start that fails before its first step does not settle the recipe.
    project.assert_refused("run", &format!("{flags} --seed 1 --budget 120MiB"), "out of memory");
    assert!(project.path("run/settings.json").exists());
    assert!(!project.train("run", &format!("{flags} --stop-at 1")).1.contains("resuming"));
    project.assert_refused("run", &format!("{flags} --seed 1"), "the run's --seed is 0, not 1");
    let (whole, messages) = project.train("run", &flags);
    assert!(whole["finished"] == true && messages.contains("resuming at step 1"), "{messages}");
    assert_eq!(project.train("run", &format!("{flags} --resume")).0["loss_by_tenth"], whole["loss_by_tenth"]);
    project.train("straight", &flags);
    project.assert_same_runs(["straight", "run"]);

    fs::remove_file(project.path("run/settings.json")).unwrap();
    project.assert_refused("run", &flags, "a run would overwrite this");
}

#[test]
fn a_damaged_run_is_refused_by_name() {
    let project = Project::new();
    project.train("run", &format!("{SMALL} --optimizer sgd --lr 1e-5 --steps 2 --stop-at 1"));
    for (file, from, to, cause) in [
        ("settings.json", r#"format_version": 2"#, r#"format_version": 3"#, "settings.json: its format version is 3"),
        ("settings.json", "{", "", "settings.json: these are not the settings of a run"),
        ("settings.json", r#""batch": 2"#, r#""batch": 0"#, "--batch is from 1 to 1024, not 0"),
        ("log.jsonl", "{", "", "log.jsonl: line 1 is damaged"),
    ] {
        let (name, sound) = (format!("run/{file}"), project.text(&format!("run/{file}")));
        fs::write(project.path(&name), sound.replacen(from, to, 1)).unwrap();
        project.assert_refused("run", "--resume --epochs 1", cause);
        fs::write(project.path(&name), sound).unwrap();
    }
    let state = project.path("run/state.safetensors");
    fs::File::options().write(true).open(&state).unwrap().set_len(1 << 20).unwrap();
    project.assert_refused("run", "--resume", "state.safetensors: it is truncated");
    fs::remove_file(state).unwrap();
    project.assert_refused("run", "--resume", "state.safetensors: it is gone");
}
