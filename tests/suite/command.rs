//! The `fusestep` command, as a user runs it.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

/// The command with arguments that are separated by spaces.
pub fn fusestep(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusestep"));
    command.args(arguments.split_whitespace());
    command
}

/// The shortest possible `bench`.
fn bench(arguments: &str) -> Command {
    fusestep(&format!("bench --seconds 0 {arguments}"))
}

fn stderr(output: &Output) -> String {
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

fn number(record: &Value, key: &str) -> f64 {
    record[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {record}"))
}

pub fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{command:?}: {}", stderr(&output));
    assert!(stderr(&output).contains(cause), "{command:?}: {}", stderr(&output));
    assert!(output.stdout.is_empty(), "{command:?}");
}

/// `--device` for the first adapter, by its kind.
fn adapter() -> String {
    let kind = json_lines(&mut fusestep("devices"))[0]["kind"].as_str().unwrap().to_owned();
    assert_ne!(kind, "cpu", "no adapter: run `scripts/test --install-driver`");
    format!("--device {kind}")
}

fn write_model(path: &Path, header: &Value, data_bytes: usize) {
    let header = header.to_string();
    let length = (header.len() as u64).to_le_bytes();
    std::fs::write(path, [&length, header.as_bytes(), &vec![0; data_bytes]].concat()).unwrap();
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
    assert!(table.lines().last().unwrap().starts_with("sgd"), "{table}");
    let mut replay = fusestep("replay tests/cases/core/adam-random.json");
    let outcome = &json_lines(replay.envs([no_backend]))[0];
    assert_eq!((&outcome["device"], &outcome["passed"]), (&json!("cpu"), &json!(true)));
}

#[test]
fn bench_counts_the_bytes_of_each_mode() {
    let adapter = adapter();
    let everything = "--params f16 --grads f16 --master --clip 1 --loss-scale 65536 --ema 0.9";
    for (device, mode, bytes_per_param) in [
        ("--device cpu", "", 28.0),
        ("--device cpu", everything, 40.0),
        (&adapter, "--params bf16 --grads bf16 --state int8 --clip 1", 12.25),
    ] {
        let arguments = format!("{device} --rule adam --tensors 3x1000,1x5000 {mode}");
        let [record] = &json_lines(&mut bench(&arguments))[..] else { panic!("{arguments}") };
        assert_eq!((&record["rule"], &record["params"]), (&json!("adam"), &json!(8000)));
        assert_eq!(record["sizes"], json!([[3, 1000], [1, 5000]]));
        assert_eq!(number(record, "bytes_moved"), 8000.0 * bytes_per_param);
        assert_eq!(record["dispatches"] == 0, record["device"] == "cpu");
        for key in ["median_ms", "ceiling_ms", "gb_per_s", "copy_gb_per_s", "bytes_per_param"] {
            assert!(number(record, key) > 0.0, "{key} in {record}");
        }
    }
}

#[test]
fn bench_counts_only_visible_rows() {
    for device in ["--device cpu", &adapter()] {
        let arguments = "--rule sgd --tensors 2x50001 --row-len 10 --active-rows 0.25";
        let record = &json_lines(&mut bench(&format!("{device} {arguments}")))[0];
        assert_eq!(record["params"], 100_020);
        let share = number(record, "bytes_moved") / (12.0 * 100_020.0);
        assert!((0.23..0.27).contains(&share), "{record}");
    }
}

#[test]
fn built_in_models_have_their_real_sizes() {
    let mut command =
        bench("--device cpu --rule sgd --params bf16 --grads bf16 --tensors resnet18");
    let record = &json_lines(&mut command)[0];
    assert_eq!(record["params"], 11_689_512);
    assert_eq!(record["sizes"].as_array().unwrap().len(), 62);
    // The refusal tells the size, without the cost of running the model.
    for (name, params) in [("gpt2", 124_439_808), ("minilm", 22_713_216)] {
        let cause = format!("the smallest has {params}");
        assert_refused(&mut bench(&format!("--tensors {name} --max-params 1")), &cause);
    }
}

#[test]
fn a_model_file_gives_its_float_tensors() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let run = || {
        let mut command = bench("--device cpu --rule sgd --model");
        command.arg(&path);
        command
    };
    let header = json!({
        "weight": {"dtype": "F32", "shape": [3, 5], "data_offsets": [0, 60]},
        "batches": {"dtype": "I64", "shape": [], "data_offsets": [60, 68]},
        "bias": {"dtype": "BF16", "shape": [4], "data_offsets": [68, 76]},
    });
    write_model(&path, &header, 76);
    assert_eq!(json_lines(&mut run())[0]["sizes"], json!([[1, 15], [1, 4]]));

    let huge = json!({"dtype": "F32", "shape": [1_u64 << 40], "data_offsets": [0, 1_u64 << 42]});
    write_model(&path, &json!({"weight": huge}), 0);
    assert_refused(&mut run(), "claims 4398046511104 bytes");
    write_model(&path, &json!({}), 0);
    assert_refused(&mut run(), "no parameters");
    std::fs::write(&path, "not a model at all").unwrap();
    assert_refused(&mut run(), "not a safetensors file");
}

#[test]
fn the_sweep_lists_the_worst_shares_first_and_draws_a_chart() {
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("chart.svg");
    let mut command =
        bench("--device cpu --all --rule lion --state f32 --max-params 10000 --chart");
    let records = json_lines(command.arg(&chart));
    assert_eq!(records.len(), 4, "two sizes, with and without clipping");
    assert!(records.is_sorted_by_key(|record| number(record, "ceiling_share")));
    let svg = std::fs::read_to_string(chart).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("lion") && svg.contains("ceiling"));
}

#[test]
fn the_sweep_passes_over_formats_that_cannot_be_masked() {
    let arguments = "--device cpu --all --rule lion --tensors 1x99 --row-len 3 --active-rows 0.5";
    let records = json_lines(&mut bench(arguments));
    assert_eq!(records.len(), 10, "the five formats without int8, with and without clipping");
}

#[test]
fn the_shape_that_tuning_prints_is_accepted() {
    let case = format!("{} --rule sgd --tensors 1x1000", adapter());
    let table = stdout(&mut bench(&format!("{case} --tune")));
    let shape = table.split_once("--shape ").unwrap().1.split_once(',').unwrap().0;
    assert_eq!(json_lines(&mut bench(&format!("{case} --shape {shape}")))[0]["shape"], shape);
    assert_refused(&mut bench(&format!("{case} --shape 7x1")), "power of two");
}

#[test]
fn unusable_input_is_refused_with_its_cause() {
    for (arguments, cause) in [
        ("--tensors 99999999x99999999", "tensors are past the limit"),
        ("--tensors 1x99999999999", "in one tensor are past the limit"),
        ("--tensors 1000x4000000000", "parameters are past the limit"),
        ("--tensors 1000x1 --row-len 4000000000", "parameters are past the limit"),
        ("--tensors 0x5", "no parameters"),
        ("--tensors gpt3", "COUNTxELEMENTS"),
        ("--rule adamax", "possible values"),
        ("--clip 0", "max_grad_norm"),
        ("--ema nan", "ema_decay"),
        ("--row-len 4 --active-rows 1.5", "from 0 to 1"),
        ("--rule adam --state int8 --tensors 1x99 --row-len 3 --active-rows 0.5", "span its rows"),
        ("--rule adam,adagrad --state int8 --tensors 1x99", "not safe for adagrad"),
        ("--all --rule adagrad --state int8", "none of these rules"),
        ("--all --clip 0", "max_grad_norm"),
        ("--tune", "no kernel shape"),
        ("--model missing.safetensors", "missing.safetensors"),
        ("--chart missing/chart.svg", "folder"),
        ("--chart . --tensors 1x99", "is a folder"),
    ] {
        assert_refused(&mut bench(&format!("--device cpu {arguments}")), cause);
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
