//! The tensors that `--tensors` and `--model` stand for.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::command::{assert_refused, bench, json_lines, stderr};

/// Writes a safetensors file of zeros. Each tensor has a name, a type and a shape.
fn write_model(path: &Path, tensors: &[(&str, &str, &[usize])]) {
    let (mut header, mut end) = (json!({}), 0);
    for &(name, dtype, shape) in tensors {
        let bits = serde_json::from_value::<safetensors::Dtype>(dtype.into()).unwrap().bitsize();
        let start = end;
        end += shape.iter().product::<usize>() * bits / 8;
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    }
    write_header(path, &header, end);
}

fn write_header(path: &Path, header: &Value, data_bytes: usize) {
    let header = header.to_string();
    let length = (header.len() as u64).to_le_bytes();
    std::fs::write(path, [&length, header.as_bytes(), &vec![0; data_bytes]].concat()).unwrap();
}

fn bench_model(path: &Path) -> Command {
    let mut command = bench("--device cpu --rule sgd --model");
    command.arg(path);
    command
}

#[test]
fn tensors_take_shapes() {
    let shapes = json!([[3, [5, 7]], [2, [9]], [1, [2, 3, 4]]]);
    for list in ["3x5x7,2x9,1x2x3x4", "3X5X7, 2 × 9, 1x2x3x4"] {
        let record = &json_lines(bench("--device cpu --rule sgd --tensors").arg(list))[0];
        assert_eq!((&record["shapes"], &record["params"]), (&shapes, &json!(147)));
        assert_eq!(record["sizes"], json!([[3, 35], [2, 9], [1, 24]]));
    }
    let in_rows = &json_lines(&mut bench("--list --tensors 3x5x7 --row-len 8"))[0];
    assert_eq!(in_rows["shapes"], json!([[3, [5, 8]]]));
    let too_many = format!("--tensors 1{}", "x1".repeat(33));
    assert_refused(&mut bench(&too_many), "33 dimensions are past the limit");
}

#[test]
fn built_in_models_have_their_real_shapes() {
    for (name, params, tensors, index, shape) in [
        ("gpt2", 124_439_808, 148, 4, json!([768, 2304])),
        ("minilm", 22_713_216, 103, 15, json!([1536, 384])),
        ("resnet18", 11_689_512, 62, 15, json!([128, 64, 3, 3])),
    ] {
        let model = &json_lines(&mut bench(&format!("--list --tensors {name}")))[0];
        assert_eq!(model["params"], params);
        assert_eq!(model["shapes"].as_array().unwrap().len(), tensors);
        assert_eq!(model["shapes"][index], json!([1, shape]));
    }
}

#[test]
fn a_model_file_gives_all_its_float_tensors_and_names_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    write_model(
        &path,
        &[
            ("weight", "F32", &[3, 5]),
            ("packed", "U8", &[6]),
            ("bias", "BF16", &[4]),
            ("e4m3", "F8_E4M3", &[2, 8]),
            ("e5m2", "F8_E5M2", &[7]),
            ("e2m1", "F4", &[2]),
            ("scale", "F16", &[]),
        ],
    );
    let record = &json_lines(&mut bench_model(&path))[0];
    assert_eq!(record["sizes"], json!([[1, 15], [1, 4], [1, 16], [1, 7], [1, 2], [1, 1]]));
    let shapes = json!([[1, [3, 5]], [1, [4]], [1, [2, 8]], [1, [7]], [1, [2]], [1, []]]);
    assert_eq!(record["shapes"], shapes);
    let note = stderr(&bench_model(folder.path()).output().unwrap());
    assert!(note.contains("6 elements") && note.contains("\"packed\" (U8)"), "{note}");
}

#[test]
fn a_sharded_model_is_read_through_its_index() {
    let folder = tempfile::tempdir().unwrap();
    let [index, first, second] = ["model.safetensors.index.json", "1.safetensors", "2.safetensors"]
        .map(|name| folder.path().join(name));
    write_model(&first, &[("a", "F32", &[2, 3]), ("tied", "F32", &[4])]);
    write_model(&second, &[("tied", "F32", &[4]), ("b", "BF16", &[5])]);
    assert_refused(&mut bench_model(folder.path()), "name one");
    let map = json!({"a": "1.safetensors", "b": "2.safetensors", "tied": "2.safetensors"});
    let text = format!("{:#}", json!({"metadata": {"total_size": 50}, "weight_map": map}));
    std::fs::write(&index, text).unwrap();
    for path in [&*index, folder.path()] {
        let record = &json_lines(&mut bench_model(path))[0];
        assert_eq!(record["shapes"], json!([[1, [2, 3]], [1, [4]], [1, [5]]]));
    }
    write_model(&second, &[("tied", "F32", &[4])]);
    assert_refused(&mut bench_model(&index), "lacks the tensor \"b\"");
}

#[test]
fn a_damaged_model_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(&mut bench_model(folder.path()), "without a safetensors file");
    let path = folder.path().join("model.safetensors");
    let huge = json!({"dtype": "F32", "shape": [1_u64 << 40], "data_offsets": [0, 1_u64 << 42]});
    write_header(&path, &json!({"weight": huge}), 0);
    assert_refused(&mut bench_model(&path), "truncated");
    write_model(&path, &[]);
    assert_refused(&mut bench_model(&path), "no parameters");
    std::fs::write(&path, "not a model at all").unwrap();
    assert_refused(&mut bench_model(&path), "not a safetensors file");
}
