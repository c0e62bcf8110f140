//! `fusestep inspect`, and `replay` with `--save` and `--load`.

use std::fs;

use serde_json::json;

use crate::command::{assert_refused, fusestep, json_lines, stdout};

const FIXTURE: &[u8] = include_bytes!("../../fixtures/version-1.safetensors");

#[test]
fn inspect_describes_a_checkpoint_and_refuses_a_damaged_one() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("whole"), FIXTURE).unwrap();
    fs::write(folder.path().join("cut"), &FIXTURE[..FIXTURE.len() - 1]).unwrap();

    let text = stdout(fusestep("inspect whole").current_dir(&folder));
    let line = "\"odd\" [37]: group 0, step 3, frozen; weights exp_avg exp_avg_sq average\n";
    assert!(text.contains(line) && text.contains("3 applied, 1 skipped"), "{text}");
    let summary = &json_lines(fusestep("inspect whole").current_dir(&folder))[0];
    assert_eq!((&summary["version"], &summary["parameters"]), (&json!(1), &json!(142)));
    assert_eq!(summary["tensors"][5]["group"], 2);
    assert_refused(
        fusestep("inspect cut").current_dir(&folder),
        "cut: unusable checkpoint: it is truncated",
    );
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
    let replay = |arguments| fusestep(&format!("replay --device cpu {arguments}"));
    for arguments in ["half --save a", "half --load a --save a", "whole --save b"] {
        stdout(replay(arguments).current_dir(&folder));
    }
    let [a, b] = ["a", "b"].map(|name| fs::read(folder.path().join(name)).unwrap());
    assert!(a == b);

    assert_refused(replay("narrow --load a").current_dir(&folder), "rounded to bf16");
    stdout(replay("narrow --load a --allow-narrowing").current_dir(&folder));
}

#[test]
fn a_replay_restarts_a_schedule_on_request_and_never_saves_over_its_case() {
    let folder = tempfile::tempdir().unwrap();
    let case = |warmup_steps| {
        let case = json!({
            "optimizer": {"rule": "sgd"},
            "schedule": {"warmup_steps": warmup_steps},
            "tensors": [{"name": "w", "values": [1]}],
            "steps": [{"grads": {"w": [1]}, "repeat": 3}],
        });
        case.to_string()
    };
    fs::write(folder.path().join("short"), case(2)).unwrap();
    fs::write(folder.path().join("plain"), case(0)).unwrap();
    let replay = |arguments| fusestep(&format!("replay --device cpu {arguments}"));
    assert_refused(replay("plain --save ./plain").current_dir(&folder), "overwrite the case");
    assert_eq!(fs::read_to_string(folder.path().join("plain")).unwrap(), case(0));

    stdout(replay("plain --save a").current_dir(&folder));
    assert_refused(replay("short --load a").current_dir(&folder), "already over");
    stdout(replay("short --load a --restart-schedule --save a").current_dir(&folder));
    let text = stdout(fusestep("inspect a").current_dir(&folder));
    assert!(text.contains("6 applied") && text.contains("in the schedule: 3"), "{text}");
}
