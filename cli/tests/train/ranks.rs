//! Two processes on the loopback, with the variables that a launcher would give them.

use std::{
    net::TcpListener,
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Output},
};

use crate::{LABELS, PLAIN, Project, SMALL, assert_failed, report};

/// A quarter of `SMALL`'s weights, since sending and saving them takes most of the time.
const LIGHT: &str = "--backbone mobilenet-v3 --backbone-weights none --channels 8 --size 32";

/// Each rank gets `flags`, and then its own.
fn start(project: &Project, run: &str, flags: &str, own: [&str; 2]) -> [Child; 2] {
    start_after("", project, run, flags, own)
}

fn start_after(shell: &str, project: &Project, run: &str, flags: &str, own: [&str; 2]) -> [Child; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    [0, 1].map(|rank| {
        let shell = format!("export RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}\n{shell}");
        project.start_after(&shell, run, &format!("{flags} {}", own[rank]))
    })
}

#[track_caller]
fn train(project: &Project, run: &str, flags: &str) -> Output {
    let [first, second] = start(project, run, flags, ["", ""]).map(|rank| rank.wait_with_output().unwrap());
    assert!(first.status.success(), "{}", String::from_utf8_lossy(&first.stderr));
    assert!(second.status.success() && second.stdout.is_empty() && second.stderr.is_empty(), "{second:?}");
    first
}

#[test]
fn two_ranks_share_a_batch_and_resume_bit_for_bit() {
    let averaged = PLAIN.replace("--ema off", "--ema 0.9");
    let (project, flags) = (Project::new(), format!("{LIGHT} {averaged} --batch 3 --steps 2 --dtype f16"));
    let report = report(&train(&project, "straight", &flags));
    assert!(report["ranks"] == 2 && report["finished"] == true, "{report}");
    assert_eq!(project.column("straight", "step", "epoch"), [0.6, 1.2]);
    train(&project, "broken", &format!("{flags} --resume=auto --stop-at 1"));
    train(&project, "broken", "--resume=auto");
    project.assert_same_runs(["straight", "broken"]);

    // One process sees the same photos with the same weights. It samples other RoIs, and the same positive anchors.
    project.train("alone", &format!("{flags} --stop-at 1"));
    for (loss, tolerance) in [("/loss", 0.1), ("/losses/rpn_box", 1e-4)] {
        let first = |run| project.log(run, "step")[0].pointer(loss).unwrap().as_f64().unwrap();
        let [alone, shared] = ["alone", "straight"].map(first);
        assert!((shared / alone - 1.0).abs() < tolerance, "{loss} is {shared} for {alone}");
    }
}

#[test]
fn ranks_take_the_step_of_one_process() {
    // The photos have one size, so all ranks pad alike. Only one has objects.
    let project = Project::new();
    project.write_split("train", &["left", "right"], &[[64, 32]; 3], &[(0, [2, 4, 22, 24]), (1, [8, 7, 12, 14])]);
    project.edit_json(LABELS, |labels| labels["annotations"].as_array_mut().unwrap().truncate(2));
    let flags = format!("{LIGHT} --batch 3 --steps 2 --stop-at 1");
    project.train("alone", &flags);
    for (run, parts) in [("shared", ""), ("in_parts", "--micro-batch 1")] {
        train(&project, run, &format!("{flags} {parts}"));
        project.assert_same_first_losses(["alone", run]);
    }
}

#[test]
fn a_signal_to_one_rank_stops_both_and_a_lost_rank_is_named() {
    let project = Project::new();
    let [first, second] = start(&project, "run", &format!("{LIGHT} --batch 2 --steps 500"), ["", ""]);
    project.wait_for_a_step("run");
    Command::new("sh").args(["-c", &format!("kill -s TERM {}", second.id())]).status().unwrap();
    let [first, second] = [first, second].map(|rank| rank.wait_with_output().unwrap());
    assert_eq!(second.status.signal(), Some(15));
    assert_eq!(report(&first)["step"], project.log("run", "step").len());

    let [first, mut second] = start(&project, "lost", &format!("{LIGHT} --batch 2 --steps 500"), ["", ""]);
    project.wait_for_a_step("lost");
    second.kill().and_then(|()| second.wait()).unwrap();
    assert_failed(first, "rank 1 was lost");
    let steps = project.log("lost", "step").len();
    assert!(project.train("lost", "--resume --stop-at 1").1.contains(&format!("resuming at step {steps} ")));
}

#[test]
fn a_rank_that_fails_alone_outlasts_the_save() {
    let project = Project::new();
    // Room for the first backward, and not for the optimiser's state.
    let [mut first, second] = start(&project, "run", &format!("{SMALL} --steps 3"), ["", "--budget 150MiB"]);
    assert_failed(second, "out of memory");
    // As a launcher does, once a rank has ended.
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(project.path("run/state.safetensors").exists() && project.path("run/model.safetensors").exists());
}

#[test]
fn ranks_may_differ_in_their_arguments_once_their_job_has_a_name() {
    let (project, flags) = (Project::new(), format!("{LIGHT} --batch 2 --steps 2 --stop-at 1"));
    let (own_port, own) = ("export EBBTIDE_PORT=$MASTER_PORT; unset MASTER_PORT", ["", "--budget 1GiB"]);
    for rank in start_after(own_port, &project, "named", &flags, own) {
        let output = rank.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let mpich = "export PMI_RANK=$RANK PMI_SIZE=2; unset RANK WORLD_SIZE";
    for rank in start_after(mpich, &project, "unnamed", &format!("{flags} --rank-timeout 1"), own) {
        assert_failed(rank, "need equal arguments, or one EBBTIDE_JOB");
    }
}

#[test]
fn too_few_open_files_are_named() {
    let project = Project::new();
    // Rank 0 has room for its listener and one connection.
    let limit = "exec 3>&- 4>&-; [ $RANK = 1 ] || ulimit -n 5";
    let [first, mut second] = start_after(limit, &project, "run", SMALL, ["", ""]);
    assert_failed(first, "raise `ulimit -n`");
    second.kill().and_then(|()| second.wait()).unwrap();
}

#[test]
fn what_one_rank_refuses_ends_both() {
    let project = Project::new();
    for (run, flags, own, cause) in [
        ("a", SMALL, ["", "--seed 1"], "are not rank 0's"),
        ("b", SMALL, ["", "--budget 2MiB"], "out of memory"),
        ("c", "--batch 1", ["", ""], "is that of all ranks together"),
    ] {
        start(&project, run, flags, own).into_iter().for_each(|rank| assert_failed(rank, cause));
    }
}
