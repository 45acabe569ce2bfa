//! `ebbtide doctor`, on a machine with or without a card.

use std::{fs, process::Command};

use serde_json::{Value, json};

#[test]
fn it_looks_in_the_active_environment_and_says_what_to_install() {
    let environment = tempfile::tempdir().unwrap();
    let folder = environment.path().join("lib/python3.12/site-packages/nvidia/cudnn/lib");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libcudnn.so.9"), "no library").unwrap();
    let doctor = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        command.arg("doctor").args(arguments).env_remove("PYTHONPATH").env("VIRTUAL_ENV", environment.path());
        command.output().unwrap()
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
