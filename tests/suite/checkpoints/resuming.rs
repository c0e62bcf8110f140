//! A resumed run is the unbroken one.

use super::*;
use crate::support::{gpu, gpu_with, on_both};

const HALF: u32 = 5;

fn resumes_exactly<B: Backend>(
    new: impl Fn(Description) -> Result<Optimizer<B>>,
    description: Description,
) {
    let mut unbroken = trained(new(description.clone()), HALF);
    let mut resumed = loaded(new(description.clone()), &saved(&unbroken));
    train(&mut unbroken, HALF..2 * HALF);
    train(&mut resumed, HALF..2 * HALF);
    assert!(contents(&resumed) == contents(&unbroken), "{description:?}");
    assert_eq!(resumed.report().unwrap(), unbroken.report().unwrap());
    assert!(saved(&resumed) == saved(&unbroken), "{description:?}");
}

#[test]
fn every_rule_in_every_format_resumes_exactly_on_the_cpu() {
    for rule in Rule::variants() {
        for params in [Format::F32, Format::Bf16, Format::F16] {
            for state in [StateFormat::F32, StateFormat::Bf16, StateFormat::Int8] {
                for master_weights in [false, true].into_iter().filter(|_| rule.supports(state)) {
                    let precision =
                        Precision { params, grads: params, state, master_weights, ..MASTER };
                    let group = Group::new(rule.with_lr(0.01)).precision(precision);
                    resumes_exactly(CpuOptimizer::new, describe(group, training()));
                }
            }
        }
    }
}

#[test]
fn every_verified_rule_and_format_resumes_exactly_on_the_gpu() {
    for check in verify::checks() {
        let new = |description| GpuOptimizer::new(gpu(), description);
        resumes_exactly(new, describe(check.group, check.options));
    }
}

#[test]
fn a_run_moves_from_the_gpu_to_the_cpu_and_back() {
    for check in verify::checks() {
        let on_gpu = || GpuOptimizer::new(gpu(), check.description());
        let first = trained(on_gpu(), HALF);
        let mut second = loaded(CpuOptimizer::new(check.description()), &saved(&first));
        assert!(saved(&second) == saved(&first), "{}", check.name());
        train(&mut second, HALF..2 * HALF);
        let mut third = loaded(on_gpu(), &saved(&second));
        train(&mut third, 2 * HALF..3 * HALF);
        let reference = trained(Reference::new(check.description()), 3 * HALF);
        let comparison = compare(&third, &reference).unwrap();
        assert!(comparison.passed(), "{}: {comparison}", check.name());
    }
}

#[test]
fn limits_and_layout_leave_no_trace_in_the_file() {
    let small = wgpu::Limits { max_storage_buffer_binding_size: 4096, ..Default::default() };
    let mut description = describe(adamw(Precision::COMPACT), training());
    description.add_tensor(Tensor::new("split", [9001]));
    let original = trained(CpuOptimizer::new(description.clone()), HALF);
    let split = loaded(GpuOptimizer::new(&gpu_with(small), description), &saved(&original));
    assert!(split.weight_ranges(id(&split, "split")).unwrap().len() > 1);
    assert!(saved(&split) == saved(&original));
}

/// Names that look like keys, in two groups.
fn awkward(reversed: bool, lr: f64) -> Description {
    let mut groups = [
        (Rule::from(Adam { lr, ..Adam::default() }), ["__metadata__", "w", "exp_avg/w", ""]),
        (Rule::from(Lion { lr, ..Lion::default() }), ["checksum", "manifest", "step/w", "\"\n\\é"]),
    ];
    if reversed {
        groups.reverse();
    }
    let mut description = Description::new(groups[0].0);
    let ids = [GroupId::default(), description.add_group(groups[1].0)];
    for (group, (_, names)) in ids.into_iter().zip(groups) {
        for name in names {
            description.add_tensor(Tensor::new(name, [2, 3]).group(group));
        }
    }
    description
}

on_both! {
    fn tensors_and_groups_are_matched_by_name_and_take_the_saved_options(new) {
        let mut original = trained(new(awkward(false, 0.01)), 2);
        original.set_frozen(id(&original, "w"), true).unwrap();
        original.set_column_rates(id(&original, "step/w"), Some(&[0.0, 0.5, 2.0])).unwrap();
        original.set_options(StepOptions { lr_scale: 0.5, ..StepOptions::default() }).unwrap();
        // It has stepped, so whatever it has cached must go.
        let mut resumed = loaded(Ok(trained(new(awkward(true, 0.5)), 4)), &saved(&original));
        train(&mut original, 2..4);
        train(&mut resumed, 2..4);
        assert_eq!(contents(&resumed), contents(&original));
    }

    fn options_can_be_kept(new) {
        let original = trained(new(describe(adamw(MASTER), training())), HALF);
        let own = StepOptions { loss_scale: Some(LossScale::Fixed(8.0)), ..training() };
        let description = describe(Group::new(AdamW::default()).precision(MASTER), own);
        let mut tuned = new(description.clone()).unwrap();
        let keep = LoadOptions { keep_options: true, ..LoadOptions::default() };
        load_with(&mut tuned, &saved(&original), keep).unwrap();
        assert_eq!(tuned.description(), &description);
        let mut expected = contents(&original);
        expected.insert("loss scale".into(), vec![8_f32.to_bits()]);
        assert_eq!(contents(&tuned), expected);
    }

    fn an_average_that_has_not_started_stays_so(new) {
        let description = describe(adamw(MASTER), training());
        let mut original = new(description.clone()).unwrap();
        let mut resumed = loaded(Ok(trained(new(description), HALF)), &saved(&original));
        train(&mut original, 0..3);
        train(&mut resumed, 0..3);
        assert_eq!(contents(&resumed), contents(&original));
    }

    fn weights_can_be_left_out(new) {
        let description = describe(adamw(Precision::BF16), training());
        let original = trained(new(description.clone()), HALF);
        let bytes = saved_with(&original, Weights::None);
        let mut resumed = new(description.clone()).unwrap();
        refused(&mut resumed, &bytes, "without its weights");
        for (id, _) in description.tensors() {
            resumed.write_weights(id, &original.read_weights(id).unwrap()).unwrap();
        }
        let state_only = LoadOptions { weights: Weights::None, ..LoadOptions::default() };
        load_with(&mut resumed, &bytes, state_only).unwrap();
        assert_eq!(contents(&resumed), contents(&original));
    }

    fn a_mismatch_names_its_cause_and_changes_nothing(new) {
        let file = |rule: Rule, tensors: &[(&str, [usize; 2])]| {
            let mut description = Description::new(rule);
            for (name, shape) in tensors {
                description.add_tensor(Tensor::new(*name, shape));
            }
            description
        };
        let (adam, a, b) = (Rule::from(Adam::default()), ("a", [2, 3]), ("b", [2, 3]));
        let mut optimizer = trained(new(file(adam, &[a, b])), 1);
        let amsgrad = Adam { amsgrad: true, ..Adam::default() };
        let mut two_groups = file(adam, &[a]);
        let other = two_groups.add_group(adam.with_lr(0.5));
        two_groups.add_tensor(Tensor::new(b.0, b.1).group(other));
        for (description, cause) in [
            (file(AdamW::default().into(), &[a, b]), "the rule adamw"),
            (file(amsgrad.into(), &[a, b]), "max_exp_avg_sq"),
            (file(adam, &[a]), "\"b\" is not in the checkpoint"),
            (file(adam, &[a, b, ("c", [1, 1])]), "\"c\" is in the checkpoint"),
            (file(adam, &[a, ("b", [3, 2])]), "shape [3, 2]"),
            (two_groups, "shares a group"),
        ] {
            let bytes = saved(&trained(CpuOptimizer::new(description), 3));
            let error = refused(&mut optimizer, &bytes, cause);
            assert!(matches!(error, Error::CheckpointMismatch { .. }), "{error}");
        }
    }
}

#[test]
fn a_checkpoint_describes_its_resized_tensors() {
    let mut original = trained(CpuOptimizer::new(describe(adamw(MASTER), training())), HALF);
    original.resize_rows(&[id(&original, "matrix")], &[2, FRESH_ROW, 0, 0, 1]).unwrap();
    let bytes = saved(&original);
    let checkpoint = Checkpoint::from_bytes(&bytes).unwrap();
    assert_eq!(checkpoint.description(), original.description());
    let description = checkpoint.description().clone();
    let mut resumed = loaded(CpuOptimizer::new(description), &bytes);
    train(&mut original, HALF..2 * HALF);
    train(&mut resumed, HALF..2 * HALF);
    assert_eq!(contents(&resumed), contents(&original));
}

on_both! {
    fn going_back_drops_the_gradients_of_the_abandoned_step(new) {
        let options = StepOptions { zero_grads: true, ..StepOptions::default() };
        let mut optimizer = trained(new(describe(AdamW::default(), options)), 1);
        let (bytes, odd) = (saved(&optimizer), id(&optimizer, "odd"));
        optimizer.write_grads(odd, &[1e9; 37]).unwrap();
        load_with(&mut optimizer, &bytes, LoadOptions::default()).unwrap();
        assert_eq!(optimizer.read_grads(odd).unwrap(), [0.0; 37]);
    }

    fn weights_that_are_restored_after_the_load_keep_their_master_digits(new) {
        let description = describe(adamw(MASTER), training());
        let mut unbroken = trained(new(description.clone()), HALF);
        let (bytes, mut exported) = (saved_with(&unbroken, Weights::None), Vec::new());
        unbroken.export_weights_to(&mut exported, ExportOptions::default()).unwrap();
        let file = WeightsFile::from_bytes(&exported).unwrap();
        let how = LoadOptions { weights: Weights::None, ..LoadOptions::default() };
        let [mut by_file, mut by_hand] = [(); 2].map(|()| {
            let mut resumed = new(description.clone()).unwrap();
            load_with(&mut resumed, &bytes, how).unwrap();
            resumed
        });
        by_file.load_weights_from(&file).unwrap();
        for (id, tensor) in description.tensors() {
            by_hand.write_weights(id, &file.read(&tensor.name).unwrap()).unwrap();
        }
        assert!(contents(&by_file) == contents(&unbroken));
        assert!(contents(&by_hand) == contents(&unbroken));

        // Other weights take the place of the saved ones, and so do any once the run has gone on.
        let odd = id(&unbroken, "odd");
        for values in [[3.0; 37], [3.001; 37]] {
            by_file.write_weights(odd, &values).unwrap();
            assert_eq!(by_file.read_weights(odd).unwrap(), values);
        }
        train(&mut by_file, HALF..HALF + 1);
        by_file.write_weights(odd, &[3.001; 37]).unwrap();
        by_file.write_weights(odd, &[3.0; 37]).unwrap();
        assert_eq!(by_file.read_weights(odd).unwrap(), [3.0; 37]);
        train(&mut by_hand, HALF..2 * HALF);
        train(&mut unbroken, HALF..2 * HALF);
        assert!(contents(&by_hand) == contents(&unbroken));
    }
}

fn borrowed() -> (Description, TensorId) {
    let mut description = Description::new(adamw(MASTER));
    let id = description.add_tensor(Tensor::new("w", [3]).storage(Storage::Borrowed));
    (description, id)
}

#[test]
fn borrowed_weights_stay_with_the_caller_and_keep_their_master_copy() {
    let (description, id) = borrowed();
    let step = |optimizer: &mut CpuOptimizer, weights: &mut [half::bf16; 3]| {
        let mut grads = [half::bf16::ONE; 3];
        optimizer.step_lent([Lent::new(id).weights(weights).grads(&mut grads)]).unwrap();
    };
    let mut original = CpuOptimizer::new(description.clone()).unwrap();
    let mut weights = [1.0, 20.0, 300.0].map(half::bf16::from_f32);
    (0..3).for_each(|_| step(&mut original, &mut weights));
    assert!(
        original.save_to(Vec::new(), Weights::All).unwrap_err().to_string().contains("borrowed")
    );
    let mut resumed = loaded(CpuOptimizer::new(description), &saved(&original));
    let mut kept = weights;
    step(&mut original, &mut weights);
    step(&mut resumed, &mut kept);
    assert_eq!((kept, saved(&resumed)), (weights, saved(&original)));
}

#[test]
fn the_advice_on_missing_weights_does_not_lose_those_that_were_saved() {
    let (mut description, _) = borrowed();
    let owned = description.add_tensor(Tensor::new("owned", [2]));
    let mut original = CpuOptimizer::new(description.clone()).unwrap();
    original.write_weights(owned, &[1.0, 2.0]).unwrap();
    let bytes = saved(&original);

    let all_owned = Checkpoint::from_bytes(&bytes).unwrap().description().clone();
    refused(&mut CpuOptimizer::new(all_owned).unwrap(), &bytes, "`Storage::Borrowed`");
    let resumed = loaded(CpuOptimizer::new(description), &bytes);
    assert_eq!(resumed.read_weights(owned).unwrap(), [1.0, 2.0]);
}

#[test]
fn borrowed_buffers_are_saved_on_request_and_a_stale_master_stays_stale() {
    use wgpu::BufferUsages as Usage;
    let (description, id) = borrowed();
    let lend = |usage| {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size: 8, usage, mapped_at_creation: false };
        let buffer = gpu().device().create_buffer(&descriptor);
        let mut optimizer = GpuOptimizer::new(gpu(), description.clone()).unwrap();
        optimizer.bind_weights(id, BufferRange::new(&buffer, 0, 6)).unwrap();
        (optimizer, buffer)
    };
    let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
    let (mut original, buffer) = lend(usage);
    original.write_weights(id, &[1.001, 2.001, 3.001]).unwrap();
    gpu().queue().write_buffer(&buffer, 0, bytemuck::cast_slice(&[half::bf16::ONE; 2]));
    let (bytes, expected) = (saved_with(&original, Weights::All), [1.001, 1.0, 3.001]);

    for weights in [Weights::All, Weights::default()] {
        let how = LoadOptions { weights, ..LoadOptions::default() };
        let mut resumed = lend(usage).0;
        load_with(&mut resumed, &bytes, how).unwrap();
        assert_eq!(resumed.read_weights(id).unwrap(), expected);
        refused_with(&mut lend(Usage::STORAGE | Usage::COPY_SRC).0, &bytes, how, "COPY_DST");
    }
    refused(&mut GpuOptimizer::new(gpu(), description.clone()).unwrap(), &bytes, "none are bound");

    let mut wide = Description::new(adamw(Precision::default()));
    wide.add_tensor(Tensor::new("w", [3]));
    assert_eq!(loaded(CpuOptimizer::new(wide), &bytes).read_weights(id).unwrap(), expected);
}

#[test]
fn saved_weights_that_the_cpu_path_cannot_reach_are_handed_to_the_caller() {
    let describe = |storage| {
        let mut description = Description::new(adamw(MASTER));
        description.add_tensor(Tensor::new("first", [1]));
        description.add_tensor(Tensor::new("w", [600_000]).storage(storage));
        CpuOptimizer::new(description)
    };
    let original = trained(describe(Storage::Owned), 1);
    let (bytes, id) = (saved(&original), id(&original, "w"));
    let mut lending = describe(Storage::Borrowed).unwrap();
    refused(&mut lending, &bytes, "`Checkpoint::read_weights`");

    let checkpoint = Checkpoint::from_bytes(&bytes).unwrap();
    assert!(checkpoint.read_weights("w").unwrap() == original.read_weights(id).unwrap());
    assert!(checkpoint.read_weights("other").is_err());
    load_with(&mut lending, &bytes, LoadOptions { weights: Weights::Owned, ..Default::default() })
        .unwrap();
    assert!(lending.read_state(id).unwrap() == original.read_state(id).unwrap());
}

/// The fixture has every kind of array, and its JSON twin the `contents` when it was saved.
/// Neither may ever be regenerated.
#[test]
fn version_1_still_loads() {
    let checkpoint =
        Checkpoint::open(crate::support::in_repository("tests/fixtures/version-1.safetensors"))
            .unwrap();
    assert_eq!((checkpoint.version(), checkpoint.options()), (1, Some(training())));
    let saved = |name| checkpoint.tensors().find(|(tensor, _)| tensor.name == name).unwrap().1;
    assert!(saved("odd").frozen && !saved("sgd").frozen);
    assert_eq!(saved("sgd").column_rates, Some(vec![0.5, 2.0]));

    let description = checkpoint.description().clone();
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    optimizer.load_from(&checkpoint, LoadOptions::default()).unwrap();
    let expected: BTreeMap<String, Vec<u32>> =
        serde_json::from_str(include_str!("../../fixtures/version-1.json")).unwrap();
    assert_eq!(contents(&optimizer), expected);
    optimizer.step().unwrap();
    assert_eq!(optimizer.report().unwrap().lr_factor, training().schedule.factor(3) as f32);
}
