//! `ebbtide doctor`, on a machine with or without a card.

use std::{fs, process::Command};

use ebbtide_testing::FakeCuda;
use serde_json::{Value, json};

const EBBTIDE: &str = env!("CARGO_BIN_EXE_ebbtide");

#[test]
fn it_looks_in_the_active_environment_and_says_what_to_install() {
    let environment = tempfile::tempdir().unwrap();
    let folder = environment.path().join("lib/python3.12/site-packages/nvidia/cudnn/lib");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libcudnn.so.9"), "no library").unwrap();
    let doctor = |arguments: &[&str]| {
        let mut command = Command::new(EBBTIDE);
        command.arg("doctor").args(arguments).env_remove("PYTHONPATH").env("VIRTUAL_ENV", environment.path());
        command.env("HOME", environment.path()).output().unwrap()
    };
    let output = doctor(&["--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = String::from_utf8(doctor(&[]).stdout).unwrap();

    assert_eq!(report["folders"][0], folder.to_str().unwrap());
    assert_eq!(output.status.success(), report["error"].is_null());
    if report["cards"] == json!([]) {
        assert!(report["device"] == "cpu" && text.contains("runs on the CPU"), "{text}");
    }
    let pip = report["pip_command"].as_str().unwrap_or_default();
    assert!(text.contains(pip));
    for (library, package) in report["libraries"].as_array().unwrap().iter().zip(["nvrtc", "cublas", "cudnn"]) {
        assert_eq!(library["version"].is_null(), pip.contains(package), "{report}");
    }
    let nccl = &report["optional_libraries"][0];
    assert!(nccl["name"] == "NCCL" && !pip.contains("nccl"), "{report}");
    assert_eq!(nccl["version"].is_null(), text.contains("It is optional"), "{text}");
    // A working copy elsewhere is used. Without one, the broken file is named.
    let cudnn = &report["libraries"][2];
    let fault = cudnn["error"].as_str().unwrap_or_default();
    assert!(cudnn["path"].is_string() || fault.contains(&format!("does not load: {}", folder.display())), "{cudnn}");
}

#[test]
fn a_driver_that_does_not_start_fails() {
    let doctor = |error| FakeCuda::default().with("INIT_ERROR", error).command(EBBTIDE).arg("doctor").output().unwrap();
    let (mismatch, no_card) = (doctor(803), doctor(100));
    let complaint = String::from_utf8(mismatch.stderr).unwrap();
    assert!(mismatch.status.code() == Some(1) && complaint.contains("restart the machine"), "{complaint}");
    assert!(no_card.status.success() && String::from_utf8(no_card.stdout).unwrap().contains("runs on the CPU"));
}

#[test]
fn its_pip_command_and_the_readmes_install_where_it_looks_and_in_no_environment() {
    let machine = FakeCuda::default();
    let report = || {
        let output = machine.command(EBBTIDE).args(["doctor", "--json"]).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    machine.install(13, "lib", &["libcudnn.so.9"]);
    let start = "pip install --ignore-installed --prefix ~/.local/share/ebbtide";
    assert_eq!(report()["pip_command"], format!("{start} 'nvidia-cudnn-cu12==9.*'"));
    let readme = include_str!("../../README.md");
    assert_eq!(readme.matches("pip install").count(), readme.matches(start).count());

    let folder = ".local/share/ebbtide/lib/python3.12/site-packages/nvidia/cudnn/lib";
    machine.install(12, folder, &["libcudnn.so.9"]);
    assert_eq!(report()["folders"][0], machine.path(folder).to_str().unwrap());
}
