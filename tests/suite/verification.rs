//! Every rule, feature and format agrees with the f64 reference, and a wrong one would not.

use fusestep::verify::{self, Check};
use fusestep::*;

use crate::errors::refused;
use crate::runs::*;
use crate::support::gpu;

/// Runs `check` on a CPU optimizer whose rule has each number under `keys` multiplied by `factor`.
fn run_altered(check: &Check, keys: &[&str], factor: f64) -> Comparison {
    let mut fields = serde_json::to_value(check.group.rule).unwrap();
    for key in keys {
        if let Some(number) = fields.pointer_mut(key) {
            *number = (number.as_f64().unwrap() * factor).into();
        }
    }
    let group = Group { rule: serde_json::from_value(fields).unwrap(), ..check.group };
    check.run(CpuOptimizer::new(Check { group, ..*check }.description()).unwrap()).unwrap()
}

/// Whether only `f32` arithmetic separates the run from the reference.
fn is_exact(check: &Check) -> bool {
    let Precision { params, state, master_weights, .. } = check.group.precision;
    state == StateFormat::F32 && (params == Format::F32 || master_weights)
}

const FIRST_DECAY: [&str; 7] =
    ["/betas/0", "/beta", "/momentum", "/alpha", "/rho", "/etas/0", "/beta2_decay"];

/// The checks that mean something on the CPU.
fn cpu_checks() -> impl Iterator<Item = Check> {
    verify::checks().into_iter().filter(|check| !check.needs_gpu())
}

#[test]
fn every_check_passes_on_the_gpu() {
    for check in verify::checks() {
        let comparison = check.run_on(gpu()).unwrap();
        assert!(comparison.passed(), "{}: {comparison}", check.name());
    }
}

#[test]
fn every_check_passes_on_the_cpu() {
    for check in cpu_checks() {
        let comparison = check.run(CpuOptimizer::new(check.description()).unwrap()).unwrap();
        assert!(comparison.passed(), "{}: {comparison}", check.name());
    }
}

#[test]
fn checks_have_distinct_names() {
    let names: std::collections::BTreeSet<_> = verify::checks().iter().map(Check::name).collect();
    assert_eq!(names.len(), verify::checks().len());
}

#[test]
fn a_slightly_wrong_rule_is_caught_in_every_format() {
    let mut missed = Vec::new();
    for check in cpu_checks() {
        let factor = if is_exact(&check) { 0.999 } else { 0.99 };
        let decays = !matches!(check.group.rule.state_names()[..], [] | ["sum"] | ["ax", ..]);
        for keys in [&["/lr"][..]].into_iter().chain(decays.then_some(&FIRST_DECAY[..])) {
            let comparison = run_altered(&check, keys, factor);
            if comparison.passed() {
                missed.push(format!("{} of {}: {comparison}", keys[0], check.name()));
            }
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

/// A device may fuse multiplies with adds, and divide less exactly, which tips some roundings.
#[test]
fn other_last_digits_pass_in_narrow_formats() {
    for check in cpu_checks().filter(|check| !is_exact(check)) {
        for factor in [1.0 - 1.2e-7, 1.0 + 2.4e-7] {
            let comparison = run_altered(&check, &[&FIRST_DECAY[..3], &["/lr"]].concat(), factor);
            let twin = comparison
                .differences
                .iter()
                .find(|difference| difference.against == Yardstick::Cpu);
            assert!(
                comparison.passed() && twin.is_some_and(|twin| twin.error < 0.5 * twin.tolerance),
                "{}: {comparison}",
                check.name()
            );
        }
    }
}

#[test]
fn a_wrong_loss_scale_is_caught_behind_clipping() {
    let check =
        verify::checks().into_iter().find(|check| check.options.loss_scale.is_some()).unwrap();
    let mut description = check.description();
    description.options.loss_scale = Some(LossScale::Fixed(1.0));
    let comparison = check.run(CpuOptimizer::new(description).unwrap()).unwrap();
    assert_eq!(comparison.worst().unwrap().array, "loss_scale");
}

fn pair(group: Group, len: usize, steps: u32) -> (CpuOptimizer, Reference, TensorId) {
    let (description, [_, id]) = describe(group, StepOptions::default(), [&[3], &[len]]);
    let optimizer = trained(CpuOptimizer::new(description.clone()), steps);
    (optimizer, trained(Reference::new(description), steps), id)
}

#[test]
fn compare_names_the_worst_element_of_weights_state_and_counts() {
    let (mut optimizer, reference, id) = pair(Group::new(Adam::default()), 100, 5);
    let worst = |optimizer: &CpuOptimizer| {
        let comparison = compare(optimizer, &reference).unwrap();
        let worst = comparison.worst().filter(|_| !comparison.passed())?;
        Some(format!("{} {}[{}]", worst.tensor, worst.array, worst.index))
    };
    assert_eq!(worst(&optimizer), None);
    let mut weights = optimizer.read_weights(id).unwrap();
    weights[41] += 1e-5;
    optimizer.write_weights(id, &weights).unwrap();
    assert_eq!(worst(&optimizer).unwrap(), "t1 weights[41]");
    let mut state = optimizer.read_state(id).unwrap();
    state.arrays.get_mut("exp_avg_sq").unwrap()[99] *= 1.1;
    optimizer.write_state(id, &state).unwrap();
    assert_eq!(worst(&optimizer).unwrap(), "t1 exp_avg_sq[99]");
    optimizer.write_state(id, &State { step: 6, ..state }).unwrap();
    assert_eq!(worst(&optimizer).unwrap(), "t1 step[0]");
}

#[test]
fn compare_fails_weights_that_never_moved() {
    for state in [StateFormat::Bf16, StateFormat::Int8] {
        for steps in [1, 20, 2000] {
            let group = Group::new(Adam::default()).precision(Precision { state, ..F32 });
            let (mut optimizer, reference, id) = pair(group, 256, steps);
            assert_matches(&optimizer, &reference);
            optimizer
                .write_weights(id, &weights_of(reference.description().tensor(id).unwrap()))
                .unwrap();
            assert!(!compare(&optimizer, &reference).unwrap().passed(), "{state} after {steps}");
        }
    }
}

#[test]
fn compare_fails_one_block_that_never_moved() {
    for precision in [Precision::BF16, Precision { state: StateFormat::Bf16, ..F32 }] {
        let group = Group::new(Adam { lr: 0.05, ..Adam::default() }).precision(precision);
        let (mut optimizer, reference, id) = pair(group, 100_000, 20);
        assert_matches(&optimizer, &reference);
        let mut weights = optimizer.read_weights(id).unwrap();
        let start = weights_of(reference.description().tensor(id).unwrap());
        weights[99_968..].copy_from_slice(&start[99_968..]);
        optimizer.write_weights(id, &weights).unwrap();
        let comparison = compare(&optimizer, &reference).unwrap();
        assert!(
            !comparison.passed() && comparison.worst().unwrap().index >= 99_968,
            "{comparison}"
        );
    }
}

#[test]
fn compare_passes_right_runs_of_tiny_tensors() {
    for rule in Rule::variants() {
        for precision in PRECISIONS.into_iter().filter(|precision| rule.supports(precision.state)) {
            let (mut description, []) = describe(
                Group::new(rule.with_lr(0.01)).precision(precision),
                StepOptions::default(),
                [],
            );
            for index in 0..100 {
                let shape = &[1 + index % 3, 1][..1 + usize::from(rule.needs_matrices())];
                description.add_tensor(Tensor::new(index.to_string(), shape));
            }
            let optimizer = trained(CpuOptimizer::new(description.clone()), 30);
            let comparison =
                compare(&optimizer, &trained(Reference::new(description), 30)).unwrap();
            assert!(comparison.passed(), "{rule:?} in {precision}: {comparison}");
        }
    }
}

#[test]
fn compare_forgives_lion_a_rare_tie_and_no_more() {
    let (mut optimizer, reference, id) = pair(Group::new(Lion::default()), 1000, 5);
    let mut weights = optimizer.read_weights(id).unwrap();
    for (index, passes) in [(7, true), (8, false)] {
        weights[index] += 2e-4;
        optimizer.write_weights(id, &weights).unwrap();
        assert_eq!(compare(&optimizer, &reference).unwrap().passed(), passes);
    }
}

#[test]
fn compare_refuses_a_reference_of_other_tensors() {
    let (optimizer, ..) = pair(Group::new(Adam::default()), 4, 0);
    for (rule, len) in [(Rule::from(Adam::default()), 5), (Lion::default().into(), 4)] {
        let (_, reference, _) = pair(Group::new(rule), len, 0);
        assert!(matches!(compare(&optimizer, &reference), Err(Error::InvalidTensor { .. })));
    }
}

#[test]
fn plain_arrays_are_held_to_the_tolerance_that_the_caller_chose() {
    let rule = Momentum { lr: 1.0, beta: 0.5, ..Momentum::default() };
    let (description, [id]) = describe(rule, StepOptions::default(), [&[2]]);
    let mut reference = Reference::new(description).unwrap();
    reference.write_grads(id, &[2.0, 200.0]).unwrap();
    reference.step().unwrap();
    let tolerance = Tolerance { abs: 0.01, rel: 0.01 };
    let compare = |momentum: &[f32]| {
        let arrays = [("weights", &[-1.0, -100.0][..]), ("momentum_buffer", momentum)];
        compare_arrays(&reference, id, &arrays, tolerance)
    };
    assert!(compare(&[1.019, 101.0]).unwrap().passed());
    for (wrong, index) in [([1.021, 101.0], 0), ([1.0, 101.1], 1), ([f32::NAN, 100.0], 0)] {
        let comparison = compare(&wrong).unwrap();
        let worst = comparison.worst().unwrap();
        assert!(!comparison.passed() && (&*worst.array, worst.index) == ("momentum_buffer", index));
    }
    refused!(compare(&[1.0]), WrongLength);
    refused!(compare_arrays(&reference, id, &[], tolerance), InvalidTensor, "no array");
    let arrays = [("exp_avg", &[0.0; 2][..])];
    refused!(compare_arrays(&reference, id, &arrays, tolerance), InvalidTensor, "momentum_buffer");
    let careless = Tolerance { abs: f64::NAN, rel: 0.0 };
    refused!(compare_arrays(&reference, id, &arrays, careless), InvalidOption, "abs");
}
