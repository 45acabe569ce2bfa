use std::{
    fs,
    os::unix::process::ExitStatusExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use crate::{Project, SMALL, assert_failed, report};

#[test]
fn a_signal_saves_the_last_step_and_a_second_run_is_kept_out() {
    let project = Project::new();
    for (name, number) in [("INT", 2), ("TERM", 15), ("HUP", 1)] {
        // The tests themselves may run under `nohup`.
        let child =
            project.start_after(r#"set -- env --default-signal=HUP "$@""#, name, &format!("{SMALL} --steps 500"));
        project.wait_for_a_step(name);
        let second = project.start(name, "--resume").wait_with_output().unwrap();
        Command::new("sh").args(["-c", &format!("kill -s {name} {}", child.id())]).status().unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&second.stderr).contains("another ebbtide is training here"));

        let steps = project.log(name, "step").len();
        assert_eq!((output.status.signal(), &report(&output)["step"]), (Some(number), &steps.into()));
        let (_, messages) = project.train(name, &format!("--resume --stop-at {steps}"));
        assert!(messages.contains(&format!("resuming at step {steps} of 500")), "{messages}");
    }
}

#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let project = Project::new();
    let child = project.start_after("trap '' HUP", "run", &format!("{SMALL} --steps 20 --stop-at 4"));
    project.wait_for_a_step("run");
    Command::new("sh").args(["-c", &format!("kill -s HUP {}", child.id())]).status().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &report(&output)["step"]), (Some(0), &4.into()));
}

#[test]
fn a_run_saves_though_nobody_reads_its_progress_any_more() {
    let project = Project::new();
    let mut child = project.start("run", &format!("{SMALL} --steps 20 --stop-at 4 --eval-every 3"));
    project.wait_for_a_step("run");
    drop(child.stderr.take());
    assert_eq!(child.wait().unwrap().code(), Some(0));
    assert!(project.train("run", "--resume --stop-at 1").1.contains("resuming at step 4"));
    // An error that cannot be told keeps its status.
    assert_eq!(project.start_after("exec 2>/dev/full", "run", SMALL).wait().unwrap().code(), Some(1));
}

/// A limit on the size of files fails a write part of the way, as a full disk does, and needs no privileges.
#[test]
fn a_failed_save_leaves_the_one_before() {
    let (project, flags) = (Project::new(), format!("{SMALL} --steps 3"));
    project.train("straight", &flags);
    project.train("full", &format!("{flags} --stop-at 1"));
    let files = project.files("full");
    // 70 MB in blocks of 512 bytes: room for the model, and not for the state.
    assert_failed(project.start_after("trap '' XFSZ; ulimit -f 136000", "full", "--resume"), "File too large");
    assert_eq!(project.files("full"), files);
    assert!(project.train("full", "--resume").1.contains("resuming at step 1"));
    project.assert_same_runs(["straight", "full"]);
}

#[test]
fn a_photo_that_goes_missing_saves_the_run() {
    let project = Project::new();
    let child = project.start("run", &format!("{SMALL} --steps 500"));
    project.wait_for_a_step("run");
    fs::rename(project.path("data/train/train3.png"), project.path("away.png")).unwrap();
    assert_failed(child, "train3.png");
    fs::rename(project.path("away.png"), project.path("data/train/train3.png")).unwrap();
    let steps = project.log("run", "step").len();
    assert!(project.train("run", "--resume --stop-at 1").1.contains(&format!("resuming at step {steps} ")));
}

#[test]
#[ignore = "takes minutes"]
fn a_run_survives_a_kill_at_any_of_50_moments() {
    let (project, flags) = (Project::new(), format!("{SMALL} --steps 4 --save-every 1 --eval-every 2"));
    let wait_for_settings = |run: &str| {
        while !project.path(run).join("settings.json").exists() {
            thread::sleep(Duration::from_millis(1));
        }
    };
    let straight = project.start("straight", &flags);
    wait_for_settings("straight");
    let started = Instant::now();
    assert!(straight.wait_with_output().unwrap().status.success());
    let (mut span, mut kills, mut within_a_write) = (started.elapsed(), 0, 0);
    while kills < 50 {
        let mut child = project.start("killed", &flags);
        wait_for_settings("killed");
        thread::sleep(span * kills / 50);
        child.kill().unwrap();
        if child.wait().unwrap().success() {
            span = span * 19 / 20;
        } else {
            kills += 1;
            within_a_write += usize::from(project.files("killed").iter().any(|name| name.starts_with(".tmp")));
            project.train("killed", "--resume");
            project.assert_same_runs(["straight", "killed"]);
        }
        fs::remove_dir_all(project.path("killed")).unwrap();
    }
    println!("{within_a_write} of the kills fell within a write");
    assert!(within_a_write > 0);
}
