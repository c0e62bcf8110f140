//! `fusestep bench`, as a user runs it.

mod workloads;

use serde_json::json;

use crate::command::{assert_refused, bench, fusestep, json_lines, number, stdout};

/// `--device` for the first adapter, by its kind.
fn adapter() -> String {
    let kind = json_lines(&mut fusestep("devices"))[0]["kind"].as_str().unwrap().to_owned();
    assert_ne!(kind, "cpu", "no adapter: run `scripts/test --install-driver`");
    format!("--device {kind}")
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
fn muon_is_timed_on_the_matrices_beside_a_plain_product() {
    let record =
        &json_lines(&mut bench(&format!("{} --rule muon --tensors 2x8x8,5x7", adapter())))[0];
    assert_eq!(
        (&record["tensors"], &record["params"]),
        (&json!("2x8x8,5x7 (matrices)"), &json!(128))
    );
    // Each of five steps has two triangles of 8·8·9 operations, and one whole product.
    let operations = number(record, "gflop_per_s") * number(record, "median_ms") * 1e6;
    assert_eq!(operations.round(), 2.0 * 5.0 * (2.0 * 576.0 + 1024.0));
    assert!(number(record, "product_gflop_per_s") > 0.0, "{record}");
}

#[test]
fn short_steps_share_a_submit_and_latency_is_timed_apart() {
    let record = &json_lines(&mut bench(&format!("{} --rule sgd --tensors 1x64", adapter())))[0];
    for key in ["steps_per_submit", "latency_ms", "host_ms"] {
        assert!(number(record, key) > 0.0, "{key} in {record}");
    }
    assert_ne!(record["latency_ms"], record["median_ms"]);
    let on_cpu = &json_lines(&mut bench("--device cpu --rule sgd --tensors 1x64"))[0];
    assert_eq!(
        (&on_cpu["latency_ms"], &on_cpu["steps_per_submit"]),
        (&on_cpu["median_ms"], &json!(1))
    );
}

#[test]
fn workloads_that_fit_a_cache_are_marked() {
    let arguments = "--device cpu --rule adam --tensors 1x65536 --tensors 1x8388608";
    let table = stdout(&mut bench(arguments));
    assert!(table.contains(" 1.0*") && table.contains(" 128.0 "), "{table}");
    assert!(table.contains("\n* Under 128 MiB"), "{table}");
    let record = &json_lines(&mut bench("--device cpu --rule sgd --tensors 1x1000 --clip 1"))[0];
    assert_eq!((&record["bytes_touched"], &record["fits_cache"]), (&json!(8000), &json!(true)));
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
    assert!(table.ends_with("rematches.\n"), "{table}");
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
        ("--tensors 1x4294967296x4294967296", "in one tensor are past the limit"),
        ("--tensors 2x3x", "COUNTxROWSxCOLUMNS"),
        ("--tensors 1024", "COUNTxELEMENTS"),
        ("--tensors 1x5x0", "no parameters"),
        ("--tensors gpt2 --max-params 1", "the smallest has 124439808"),
        ("--tensors 0x5", "no parameters"),
        ("--tensors gpt3", "COUNTxELEMENTS"),
        ("--rule adamant", "possible values"),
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
}

#[test]
fn a_chart_is_never_written_under_the_name_of_another_format() {
    let folder = tempfile::tempdir().unwrap();
    let draw = |name: &str| {
        let mut command = bench(&format!("--device cpu --rule sgd --tensors 1x99 --chart {name}"));
        command.current_dir(folder.path());
        command
    };
    for name in ["x.png", "x.PDF", "x.svgz"] {
        assert_refused(&mut draw(name), "name this one \"x.svg\"");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    stdout(&mut draw("x.SVG"));
    assert!(std::fs::read(folder.path().join("x.SVG")).unwrap().starts_with(b"<svg"));
}
