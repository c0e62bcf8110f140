//! Recorded cases replay to their expected results, and a bad case is refused by name.

use fusestep::replay::{Case, Outcome};
use fusestep::{Backend, CpuOptimizer, Optimizer, Reference, Result, limits};
use serde_json::{Value, json};

use crate::support::{in_repository, on_both};

fn replay<B: Backend>(case: &Case, mut optimizer: Optimizer<B>) -> Result<Outcome> {
    case.write_weights(&mut optimizer)?;
    case.run(&mut optimizer)
}

fn replay_text(text: impl AsRef<[u8]>) -> Result<Outcome> {
    let case = Case::parse(text.as_ref())?;
    replay(&case, CpuOptimizer::new(case.description())?)
}

/// One step of SGD that ends at (0, 3), with `changes` in the place of its top-level keys.
fn case_with(changes: Value) -> String {
    let mut case = json!({
        "optimizer": {"rule": "sgd", "lr": 1, "momentum": 0.5},
        "tensors": [{"name": "w", "values": [1, 1]}],
        "steps": [{"grads": {"w": [1, -2]}}],
    });
    case.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    case.to_string()
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, cause: &str) {
    let message = replay_text(text).unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}

on_both! {
    fn the_projects_cases_pass(new) {
        let cases = in_repository("tests/cases");
        for folder in ["core", "training", "compact", "faults", "pytorch"] {
            let files: Vec<_> = cases.join(folder).read_dir().unwrap().collect();
            assert!(!files.is_empty());
            for path in files.into_iter().map(|entry| entry.unwrap().path()) {
                let case = Case::parse(&std::fs::read(&path).unwrap()).unwrap();
                let outcome = replay(&case, new(case.description()).unwrap()).unwrap();
                assert!(outcome.passed() && outcome.checked > 0, "{path:?}: {outcome}");
            }
        }
    }
}

#[test]
fn pytorchs_cases_pass_on_the_reference() {
    for entry in in_repository("tests/cases/pytorch").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let case = Case::parse(&std::fs::read(&path).unwrap()).unwrap();
        let outcome = replay(&case, Reference::new(case.description()).unwrap()).unwrap();
        assert!(outcome.passed() && outcome.checked > 0, "{path:?}: {outcome}");
    }
}

on_both! {
    fn pytorchs_results_are_within_the_default_tolerance(new) {
        let cases = in_repository("tests/cases/pytorch");
        for path in cases.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let mut file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            file.as_object_mut().unwrap().remove("tolerance");
            let case = Case::parse(file.to_string().as_bytes()).unwrap();
            let outcome = replay(&case, new(case.description()).unwrap()).unwrap();
            assert!(outcome.passed(), "{path:?}: {outcome}");
        }
    }
}

#[test]
fn the_default_tolerance_follows_the_size_of_each_array_and_the_distance_moved() {
    let passes = |key: &str, expected: Value| {
        let case = json!({
            "optimizer": {"rule": "adam", "lr": 1e-6, "eps": 1e-30},
            "steps": [{"grads": {"w": [1e-6, -1e-10]}}],
            "ema_decay": 0.5,
            "skip_non_finite": true,
            key: expected,
        });
        replay_text(case_with(case)).unwrap().passed()
    };
    for (array, right) in [("exp_avg", [1e-7, -1e-11]), ("exp_avg_sq", [1e-15, 1e-23])] {
        assert!(passes("expect_state", json!({"w": {array: right}})));
        for factors in [[0.0, 0.0], [100.0, 100.0], [1.001, 1.0], [1.0, 2.0]] {
            let wrong = [right[0] * factors[0], right[1] * factors[1]];
            assert!(!passes("expect_state", json!({"w": {array: wrong}})), "{array} {wrong:?}");
        }
    }
    for key in ["expect", "expect_average"] {
        assert!(passes(key, json!({"w": [1.0 - 1e-6, 1.0 + 1e-6]})));
        assert!(!passes(key, json!({"w": [1, 1]})));
        assert!(!passes(key, json!({"w": [1.0 + 1e-6, 1.0 - 1e-6]})));
    }
    assert!(passes("expect_report", json!({"grad_norm": 1e-6})));
    assert!(!passes("expect_report", json!({"grad_norm": 1.5e-6})));
}

#[test]
fn the_default_tolerance_allows_for_values_that_cancel() {
    let case = json!({
        "optimizer": {"rule": "sgd", "lr": 1, "momentum": 0.1},
        "tensors": [{"name": "w", "values": [0.7]}],
        "steps": [{"grads": {"w": [0.7]}}, {"grads": {"w": [-0.07]}}],
        "expect": {"w": [1e-8]},
        "expect_state": {"w": {"momentum_buffer": [1e-8]}},
    });
    assert!(replay_text(case.to_string()).unwrap().passed());
}

#[test]
fn names_may_be_in_any_letter_case() {
    let described = |[rule, other, half, byte, rounding, nan]: [&str; 6]| {
        let case = json!({
            "optimizer": {"rule": rule, "lr": 0.5},
            "precision": {"params": half, "state": byte, "rounding": rounding},
            "tensors": [
                {"name": "w", "values": [1], "options": {"rule": "adamw", "eps": 1}},
                {"name": "W", "values": [1], "options": {"rule": other}},
            ],
            "steps": [{"grads": {"w": [nan]}}],
        });
        Case::parse(case.to_string().as_bytes()).unwrap().description()
    };
    assert_eq!(
        described(["AdamW", "LION", "BF16", "Int8", "Nearest", "NaN"]),
        described(["adamw", "lion", "bf16", "int8", "nearest", "nan"])
    );
}

#[test]
#[cfg(feature = "cli")]
fn names_on_the_command_line_may_be_in_any_letter_case() {
    use crate::command::{fusestep, json_lines};
    let bench =
        "bench --device CPU --rule AdamW --params BF16 --state Int8 --tensors 1x64 --seconds 0";
    let line = json_lines(&mut fusestep(bench))[0].to_string();
    assert!(["adamw", "bf16", "int8"].iter().all(|name| line.contains(name)), "{line}");
}

#[test]
fn every_kind_of_expectation_can_fail() {
    let wrong = json!({
        "ema_decay": 0.5,
        "skip_non_finite": true,
        "expect": {"w": [0.001, 3.1]},
        "expect_state": {"w": {"momentum_buffer": [1.001, -2]}},
        "expect_average": {"w": [0, 2]},
        "expect_report": {"applied_steps": 2, "skipped_steps": 1, "loss_scale": 2, "grad_norm": 2},
    });
    let outcome = replay_text(case_with(wrong)).unwrap();
    let found: Vec<_> = outcome.mismatches.iter().map(|m| (&*m.array, m.index, m.count)).collect();
    let expected = [
        ("weights", 1, 2),
        ("momentum_buffer", 0, 1),
        ("average", 1, 1),
        ("applied_steps", 0, 1),
        ("skipped_steps", 0, 1),
        ("loss_scale", 0, 1),
        ("grad_norm", 0, 1),
    ];
    assert_eq!(found, expected);
    assert_eq!(outcome.params["w"], [0.0, 3.0]);
}

#[test]
fn a_skipped_step_has_no_norm_to_match() {
    let skipped = json!({
        "skip_non_finite": true,
        "steps": [{"grads": {"w": ["nan", 0]}}],
        "expect_report": {"grad_norm": 0},
    });
    assert!(!replay_text(case_with(skipped)).unwrap().passed());
}

#[test]
fn a_bad_case_is_refused_by_name() {
    let step = |step: Value| json!({"steps": [step]});
    let tensor =
        |key: &str, value: Value| json!({"tensors": [{"name": "w", "values": [1, 1], key: value}]});
    for (changes, cause) in [
        (json!({"expcet": {}}), "expcet"),
        (json!({"optimizer": {"rule": "adan"}}), "adan"),
        (json!({"optimizer": {"lr": 1}}), "`rule` is missing"),
        (json!({"optimizer": {"rule": "adam", "beta": 0.9}}), "`beta`"),
        (json!({"optimizer": {"rule": "adam", "eps": "1e-8"}}), "\"eps\""),
        (json!({"optimizer": {"rule": "adam", "lr": -1}}), "`lr`"),
        (json!({"precision": {"stat": "int8"}}), "stat"),
        (json!({"schedule": {"warmup": 1}}), "`warmup`"),
        (json!({"loss_scale": {"growth": 2}}), "`growth`"),
        (json!({"loss_scale": -1}), "`loss_scale` is -1.0"),
        (json!({"tolerance": {"rtol": 1}}), "rtol"),
        (json!({"tolerance": {"abs": -1}}), "negative"),
        (tensor("frozn", json!(true)), "frozn"),
        (tensor("shape", json!([3, 1])), "needs 3 values"),
        (tensor("shape", json!([u64::MAX, u64::MAX])), "\"w\""),
        (tensor("options", json!({"amsgrad": true})), "amsgrad"),
        (tensor("values", json!([1e39, 0])), "out of range"),
        (step(json!({"gradients": {}})), "gradients"),
        (step(json!({"grads": {"v": [1, 2]}})), "steps[0]: `grads` names \"v\""),
        (step(json!({"grads": {"w": [1]}})), "needs 2 gradients"),
        (step(json!({"grads": {"w": ["1", 2]}})), "\"1\""),
        (step(json!({"visible": {"v": [1, 1]}})), "\"v\""),
        (step(json!({"visible": {"w": [1, 2]}})), "0 or 1"),
        (step(json!({"column_rates": {"w": [1, 2]}})), "needs 1 column rates"),
        (step(json!({"options": {"beta": 0.5}})), "`beta`"),
        (step(json!({"options": {"momentum": 0}})), "cannot change"),
        (step(json!({"lr_scale": -1})), "steps[0]: step options: `lr_scale`"),
        (json!({"expect": {"v": []}}), "\"v\""),
        (json!({"expect": {"w": [0]}}), "needs 2 values in `expect`"),
        (json!({"expect_state": {"w": {"exp_avg": [0, 0]}}}), "exp_avg"),
        (json!({"expect_average": {"w": [0, 0]}}), "ema_decay"),
        (json!({"expect_report": {"grad_norm": 1}}), "max_grad_norm"),
        (json!({"expect_report": {"norm": 1}}), "`norm`"),
    ] {
        assert_refused(case_with(changes), cause);
    }
}

#[test]
fn a_repeated_key_or_name_is_refused() {
    let text = case_with(json!({}));
    for (entry, cause) in [
        (r#""lr":1"#, "duplicate key \"lr\""),
        (r#""w":[1,-2]"#, "duplicate key \"w\""),
        (r#""name":"w""#, "duplicate field `name`"),
        (r#"{"name":"w","values":[1,1]}"#, "\"w\" is given twice"),
    ] {
        assert_refused(text.replace(entry, &format!("{entry},{entry}")), cause);
    }
}

#[test]
fn a_case_past_the_limits_is_refused_before_it_runs() {
    let repeats = |repeat: u64| json!([{"repeat": repeat}, {"repeat": repeat}]);
    assert_refused(case_with(json!({"steps": repeats(u64::MAX)})), "steps is past the limit");
    let tensors = json!([{"name": "w", "values": vec![0; 50_000]}]);
    let steps = repeats(limits::MAX_CASE_STEPS / 2);
    assert_refused(case_with(json!({"tensors": tensors, "steps": steps})), "work");
    assert_refused(vec![0; limits::MAX_CASE_BYTES as usize + 1], "size in bytes");
}

#[test]
fn a_byte_order_mark_is_read_and_utf_16_is_named() {
    let text = format!("\u{feff}{}\r\n", case_with(json!({})));
    assert_eq!(replay_text(&text).unwrap().params["w"], [0.0, 3.0]);
    let utf_16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(utf_16, "UTF-16");
}

#[test]
fn what_lasts_one_step_ends_with_it() {
    let step = json!({"lr_scale": 0, "visible": {"w": [0, 0]}, "column_rates": {"w": [0]}});
    let case = Case::parse(case_with(json!({"steps": [step]})).as_bytes()).unwrap();
    let mut optimizer = CpuOptimizer::new(case.description()).unwrap();
    assert!(case.run(&mut optimizer).unwrap().passed());
    let (id, _) = optimizer.description().tensors().next().unwrap();
    optimizer.write_grads(id, &[1.0, 2.0]).unwrap();
    optimizer.step().unwrap();
    assert_eq!(optimizer.read_weights(id).unwrap(), [-1.0, -2.0]);
}
