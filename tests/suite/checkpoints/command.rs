//! `fusestep inspect`, and `replay` with `--save` and `--load`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const FIXTURE: &[u8] = include_bytes!("../../fixtures/version-1.safetensors");

/// The exit status, and the output or else the error.
fn fusestep(folder: impl AsRef<Path>, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusestep"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    let text = if output.status.success() { output.stdout } else { output.stderr };
    (output.status.code().unwrap(), String::from_utf8(text).unwrap())
}

#[test]
fn inspect_describes_a_checkpoint_and_refuses_a_damaged_one() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("whole"), FIXTURE).unwrap();
    fs::write(folder.path().join("cut"), &FIXTURE[..FIXTURE.len() - 1]).unwrap();

    let (status, text) = fusestep(&folder, "inspect whole");
    let line = "\"odd\" [37]: group 0, step 3, frozen; weights exp_avg exp_avg_sq average\n";
    assert!(status == 0 && text.contains(line) && text.contains("3 applied, 1 skipped"), "{text}");
    let summary: Value =
        serde_json::from_str(&fusestep(&folder, "inspect whole --json").1).unwrap();
    assert_eq!((&summary["version"], &summary["parameters"]), (&json!(1), &json!(142)));
    assert_eq!(summary["tensors"][5]["group"], 2);
    let (status, text) = fusestep(&folder, "inspect cut");
    assert!(status == 2 && text.contains("cut: unusable checkpoint: it is truncated"), "{text}");
}

#[test]
fn a_replay_in_two_halves_equals_a_whole_one() {
    let folder = tempfile::tempdir().unwrap();
    for (name, repeat, state) in [("half", 3, "f32"), ("whole", 6, "f32"), ("narrow", 3, "bf16")] {
        let case = json!({
            "optimizer": {"rule": "adam", "lr": 0.1},
            "precision": {"state": state},
            "tensors": [{"name": "w", "values": [1, 2]}],
            "steps": [{"grads": {"w": [0.5, -3]}, "repeat": repeat}],
        });
        fs::write(folder.path().join(name), case.to_string()).unwrap();
    }
    let replay = |arguments| fusestep(&folder, &format!("replay --device cpu {arguments}"));
    for arguments in ["half --save a", "half --load a --save a", "whole --save b"] {
        assert_eq!(replay(arguments).0, 0, "{}", replay(arguments).1);
    }
    let [a, b] = ["a", "b"].map(|name| fs::read(folder.path().join(name)).unwrap());
    assert!(a == b);

    let (status, text) = replay("narrow --load a");
    assert!(status == 2 && text.contains("rounded to bf16"), "{text}");
    assert_eq!(replay("narrow --load a --allow-narrowing").0, 0);
}
