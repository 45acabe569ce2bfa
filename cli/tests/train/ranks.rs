//! Two processes on the loopback, with the variables that a launcher would give them.

use std::{
    net::TcpListener,
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Output},
};

use crate::{Project, SMALL, assert_failed, report};

/// Each rank gets `flags`, and then its own.
fn start(project: &Project, run: &str, flags: &str, own: [&str; 2]) -> [Child; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    [0, 1].map(|rank| {
        let shell = format!("export RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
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
    let (project, flags) = (Project::new(), SMALL.replace("--batch 2", "--batch 3 --steps 2"));
    let report = report(&train(&project, "straight", &flags));
    assert!(report["ranks"] == 2 && report["finished"] == true, "{report}");
    assert_eq!(project.column("straight", "step", "epoch"), [0.6, 1.2]);
    train(&project, "broken", &format!("{flags} --stop-at 1"));
    train(&project, "broken", "--resume");
    project.assert_same_runs(["straight", "broken"]);

    // One process sees the same photos with the same weights, and differs in the anchors and RoIs that it samples.
    project.train("alone", &format!("{flags} --stop-at 1"));
    let [alone, shared] = ["alone", "straight"].map(|run| project.column(run, "step", "loss")[0].as_f64().unwrap());
    assert!((shared / alone - 1.0).abs() < 0.1, "{shared} for {alone}");
}

#[test]
fn a_signal_to_one_rank_stops_both_and_a_lost_rank_is_named() {
    let project = Project::new();
    let [first, second] = start(&project, "run", &format!("{SMALL} --steps 500"), ["", ""]);
    project.wait_for_a_step("run");
    Command::new("sh").args(["-c", &format!("kill -s TERM {}", second.id())]).status().unwrap();
    let [first, second] = [first, second].map(|rank| rank.wait_with_output().unwrap());
    assert_eq!(second.status.signal(), Some(15));
    assert_eq!(report(&first)["step"], project.log("run", "step").len());

    let [first, mut second] = start(&project, "lost", &format!("{SMALL} --steps 500"), ["", ""]);
    project.wait_for_a_step("lost");
    second.kill().and_then(|()| second.wait()).unwrap();
    assert_failed(first, "rank 1 was lost");
    let steps = project.log("lost", "step").len();
    assert!(project.train("lost", "--resume --stop-at 1").1.contains(&format!("resuming at step {steps} ")));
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
