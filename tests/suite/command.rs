//! The `fusestep` command, as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

/// The command with arguments that are separated by spaces.
pub fn fusestep(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusestep"));
    command.args(arguments.split_whitespace());
    command
}

/// The shortest possible `bench`.
pub fn bench(arguments: &str) -> Command {
    fusestep(&format!("bench --seconds 0 {arguments}"))
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

pub fn json_lines(command: &mut Command) -> Vec<Value> {
    stdout(command.arg("--json")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn number(record: &Value, key: &str) -> f64 {
    record[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {record}"))
}

pub fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{command:?}: {}", stderr(&output));
    assert!(stderr(&output).contains(cause), "{command:?}: {}", stderr(&output));
    assert!(output.stdout.is_empty(), "{command:?}");
}

#[test]
fn verify_runs_shaders_unless_the_cpu_is_asked_for() {
    for (arguments, on_cpu) in [
        ("verify --rule lion", false),
        ("--device cpu verify --rule lion", true),
        ("verify --rule lion --device cpu", true),
    ] {
        let checks = json_lines(&mut fusestep(arguments));
        assert!(checks.len() > 1);
        for check in checks {
            assert_eq!((&check["rule"], &check["passed"]), (&json!("lion"), &json!(true)));
            assert_eq!(check["device"] == "cpu", on_cpu);
            assert!(number(&check["worst"], "error") <= number(&check["worst"], "tolerance"));
        }
    }
}

#[test]
fn without_an_adapter_verify_fails_and_the_others_take_the_cpu() {
    let no_backend = ("WGPU_BACKEND", "noop");
    assert_refused(fusestep("verify").envs([no_backend]), "found no adapter");
    let table = stdout(bench("--rule sgd --tensors 1x1000").envs([no_backend]));
    assert!(table.starts_with("Device cpu"), "{table}");
    assert!(table.lines().any(|line| line.starts_with("sgd")), "{table}");
    let mut replay = fusestep("replay tests/cases/core/adam-random.json");
    let outcome = &json_lines(replay.envs([no_backend]))[0];
    assert_eq!((&outcome["device"], &outcome["passed"]), (&json!("cpu"), &json!(true)));
}

#[test]
#[cfg(target_os = "linux")]
fn a_missing_loader_is_told_from_a_missing_driver() {
    // The system finds this file before the real loader, and cannot load it.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libvulkan.so.1"), "").unwrap();
    let no_loader = vec![("LD_LIBRARY_PATH", folder.path().to_str().unwrap())];
    let no_driver = vec![("VK_DRIVER_FILES", "/none.json"), ("VK_ICD_FILENAMES", "/none.json")];
    for (settings, cause) in [
        (no_loader, "the Vulkan loader is missing"),
        (no_driver, "driver is missing; VK_DRIVER_FILES limits the drivers to \"/none.json\""),
        (vec![("WGPU_BACKEND", "noop")], "WGPU_BACKEND leaves out Vulkan"),
    ] {
        let settings = [vec![("WGPU_BACKEND", "vulkan")], settings].concat();
        assert_refused(fusestep("verify").envs(settings.clone()), cause);
        assert_refused(bench("--device gpu").envs(settings.clone()), cause);
        for mut command in [fusestep("devices"), bench("--rule sgd --tensors 1x9")] {
            let output = command.envs(settings.clone()).output().unwrap();
            assert!(output.status.success() && stderr(&output).contains(cause), "{output:?}");
        }
    }
    assert_refused(&mut fusestep("verify --device nonesuch"), "\"nonesuch\"");
}

#[test]
fn a_closed_pipe_is_neither_a_panic_nor_a_pass() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = fusestep("verify --device cpu").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), stderr(&output).as_str()), (Some(141), ""));
}
