//! Every rule is right over long runs, at any size, and on extreme gradients.

use fusestep::*;

use crate::runs::*;
use crate::support::on_both;

/// One tensor of `len` elements for each of `rules` in each of `precisions` that it supports.
fn one_tensor_each(rules: &[Rule], precisions: &[Precision], len: usize) -> Description {
    let mut description = Description::new(rules[0]);
    for (index, rule) in rules.iter().enumerate() {
        for &precision in precisions.iter().filter(|precision| rule.supports(precision.state)) {
            let group = description
                .add_group(Group::new(rule.with_lr(rule.lr().max(0.01))).precision(precision));
            let name = format!("{index}: {} {precision}", rule.name());
            description.add_tensor(Tensor::new(name, [len]).group(group));
        }
    }
    description
}

/// Except for Muon, which has tests of its own.
fn every_rule(len: usize) -> Description {
    let mut rules = Rule::variants();
    rules.retain(|rule| !rule.needs_matrices());
    one_tensor_each(&rules, &[F32], len)
}

/// The rules that must take every format, and one that takes some.
fn every_format(len: usize) -> Description {
    let heavy = Sgd { momentum: 0.9, ..Sgd::default() };
    let rules =
        [heavy.into(), AdamW::default().into(), Lion::default().into(), Adagrad::default().into()];
    one_tensor_each(&rules, &[Precision::BF16, Precision::COMPACT], len)
}

fn thousand_steps<B: Backend>(optimizer: Result<Optimizer<B>>) -> Optimizer<B> {
    let mut optimizer = trained(optimizer, 0);
    for step in 0..1000 {
        // Uploads would take most of the time.
        if step % 4 == 0 {
            feed(&mut optimizer, step);
        }
        optimizer.step().unwrap();
    }
    optimizer
}

fn step_with<B: Backend>(optimizer: &mut Optimizer<B>, grads: &[f32]) {
    for (id, _) in tensors(optimizer) {
        optimizer.write_grads(id, grads).unwrap();
    }
    optimizer.step().unwrap();
}

on_both! {
    fn a_thousand_steps_match_the_reference(new) {
        for description in [every_rule(259), every_format(259)] {
            let reference = thousand_steps(Reference::new(description.clone()));
            assert_matches(&thousand_steps(new(description)), &reference);
        }
    }

    fn odd_sizes_match_the_reference_and_separate_runs(new) {
        let sizes = [0, 1, 2, 3, 4, 5, 31, 33, 0, 511, 513, 1023, 1025, 4097, 65_537];
        for precision in PRECISIONS {
            let group = Group::new(AdamW { lr: 0.05, ..AdamW::default() }).precision(precision);
            let describe = |tensors: &[Tensor]| {
                let (mut description, []) = describe(group, all_kernels(), []);
                tensors.iter().for_each(|tensor| _ = description.add_tensor(tensor.clone()));
                description
            };
            let mut tensors = vec![Tensor::new("scalar", [])];
            tensors.extend(sizes.iter().enumerate().map(|(index, &len)| Tensor::new(format!("{index}: {len}"), [len])));
            let batched = trained(new(describe(&tensors)), 3);
            assert_matches(&batched, &trained(Reference::new(describe(&tensors)), 3));
            let batched = Snapshot::of(&batched);
            for alone in tensors.chunks(1) {
                Snapshot::of(&trained(new(describe(alone)), 3)).assert_within(&batched, precision);
            }
        }
    }

    fn an_optimizer_with_nothing_to_update_steps(new) {
        let (nothing, []) = describe(Adam::default(), all_kernels(), []);
        let (empties, _) = describe(Adam::default(), all_kernels(), [&[0], &[3, 0], &[0, 3]]);
        for description in [nothing, empties] {
            let report = trained(new(description), 2).report().unwrap();
            assert_eq!((report.applied_steps, report.grad_norm), (2, Some(0.0)));
        }
    }

    fn finite_gradients_keep_everything_finite(new) {
        let grads = [1e30, -1e30, f32::MAX, f32::MIN, 3e38, 1e19, 1e-30, 1e-45, 0.0];
        for description in [every_rule(grads.len()), every_format(grads.len())] {
            let mut optimizer = trained(new(description), 0);
            for sign in [1.0, 1.0, 1.0, -1.0, 0.0, 1.0] {
                step_with(&mut optimizer, &grads.map(|grad| grad * sign));
            }
            // A snapshot holds only finite values.
            for ((name, array), bits) in Snapshot::of(&optimizer).0 {
                let start = weights_of(&Tensor::new(&name, [1]))[0];
                let moved = (f32::from_bits(bits[0]) - start).abs() > 0.005;
                assert!(array != "weights" || moved, "{name} ignored a gradient of 1e30");
            }
        }
    }

    fn extreme_values_in_full_vectors_keep_everything_finite(new) {
        const LEN: usize = 1024;
        let sizes = [0.0, 1e-45, 1e-38, 1e-20, 1e-3, 1.0, 6e4, 1e9, 1e18, 1e19, 1e30, 3e38, f32::MAX];
        let f16 = Precision { params: Format::F16, ..F32 };
        for (seed, lr) in [1e-2, 1e6].into_iter().enumerate() {
            let mut description = Description::new(Sgd::default());
            for (index, rule) in Rule::variants().into_iter().enumerate() {
                // No memory and no `eps` give the longest steps.
                let mut fields = serde_json::to_value(rule.with_lr(lr)).unwrap();
                for (key, value) in [("/eps/0", 0.0), ("/eps", 0.0), ("/betas/1", 0.0), ("/alpha", 0.0), ("/weight_decay", lr)] {
                    if let Some(option) = fields.pointer_mut(key).filter(|option| lr > 1.0 && !option.is_array()) {
                        *option = value.into();
                    }
                }
                let rule: Rule = serde_json::from_value(fields).unwrap();
                for precision in PRECISIONS.into_iter().chain([f16]).filter(|precision| rule.supports(precision.state)) {
                    let group = description.add_group(Group::new(rule).precision(precision));
                    description.add_tensor(Tensor::new(format!("{index}: {rule:?} {precision}"), [32, LEN / 32]).group(group));
                }
            }
            let (mut optimizer, random) = (new(description).unwrap(), &mut random(seed));
            // Most vectors hold one size throughout, so that no neighbour sends them to the guards.
            let mut extremes = |largest: f32| -> Vec<f32> {
                let mut draw = || random.choice(sizes).unwrap().min(largest) * random.choice([-1.0, 1.0]).unwrap();
                (0..LEN).step_by(32).flat_map(|at| if at < 256 { [(); 32].map(|()| draw()) } else { [draw(); 32] }).collect()
            };
            let largest = |optimizer: &Optimizer<_>, tensor: &Tensor| {
                let is_f16 = optimizer.description().group(tensor.group).unwrap().precision.params == Format::F16;
                if is_f16 { 65504.0 } else { 3.38e38 }
            };
            for (id, tensor) in tensors(&optimizer) {
                optimizer.write_weights(id, &extremes(largest(&optimizer, &tensor))).unwrap();
            }
            for _ in 0..6 {
                step_with(&mut optimizer, &extremes(f32::MAX));
            }
            // A snapshot holds only finite values.
            assert!(!Snapshot::of(&optimizer).0.is_empty());
            for (id, tensor) in tensors(&optimizer) {
                let limit = largest(&optimizer, &tensor) * 1.003;
                assert!(optimizer.read_weights(id).unwrap().iter().all(|weight| weight.abs() <= limit), "{}", tensor.name);
            }
        }
    }

    fn a_rate_of_zero_moves_nothing_however_long_the_step(new) {
        let rms_prop = RmsProp { alpha: 0.0, centered: true, eps: 1e-30, ..RmsProp::default() };
        let lion = Lion { weight_decay: 2.0, ..Lion::default() };
        let mut optimizer = new(one_tensor_each(&[rms_prop.into(), lion.into()], &[F32], 2)).unwrap();
        let ids: Vec<_> = tensors(&optimizer).into_iter().map(|(id, _)| id).collect();
        ids.iter().for_each(|&id| optimizer.write_weights(id, &[0.5, 3e38]).unwrap());
        optimizer.set_options(StepOptions { lr_scale: 0.0, ..StepOptions::default() }).unwrap();
        step_with(&mut optimizer, &[1e9, 1.0]);
        assert_eq!(optimizer.read_weights(&ids).unwrap(), [[0.5, 3e38]; 2]);
    }

    fn zero_over_zero_moves_nothing(new) {
        let rules = [
            Adam { eps: 0.0, ..Adam::default() }.into(),
            Adam { eps: 0.0, amsgrad: true, ..Adam::default() }.into(),
            RmsProp { eps: 0.0, momentum: 0.5, centered: true, ..RmsProp::default() }.into(),
            Adagrad { eps: 0.0, ..Adagrad::default() }.into(),
            Lion::default().into(),
        ];
        let mut optimizer = trained(new(one_tensor_each(&rules, &[F32, Precision::COMPACT], 2)), 0);
        let mut before = Snapshot::of(&optimizer);
        before.0.retain(|(_, array), _| array == "weights");
        step_with(&mut optimizer, &[0.0, -0.0]);
        before.assert_within(&Snapshot::of(&optimizer), ());
    }

    fn a_non_finite_gradient_leaves_its_element_alone(new) {
        // Some lie in full vectors, and the last ones in a ragged end.
        const BAD: [usize; 4] = [21, 70, 130, 131];
        let mut grads = [1.0; 133];
        for (index, grad) in BAD.into_iter().zip([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -f32::NAN]) {
            grads[index] = grad;
        }
        for description in [every_rule(grads.len()), every_format(grads.len())] {
            let mut optimizer = trained(new(description), 2);
            let before = Snapshot::of(&optimizer);
            step_with(&mut optimizer, &grads);
            for (key @ (name, array), after) in &Snapshot::of(&optimizer).0 {
                // An 8-bit block is coded anew as a whole.
                if after.len() == grads.len() && (array == "weights" || !name.ends_with("int8")) {
                    let untouched = |bits: &[u32]| BAD.map(|index| bits[index]);
                    assert_eq!(untouched(after), untouched(&before.0[key]), "{key:?}");
                }
                assert!(array != "weights" || !name.ends_with("f32") || *after != before.0[key]);
            }
            let bad = 4 * tensors(&optimizer).len() as u32;
            let report = optimizer.report().unwrap();
            assert_eq!((report.non_finite, report.skipped), (bad, false));
            step_with(&mut optimizer, &[0.0; 133]);
            let report = optimizer.report().unwrap();
            assert_eq!((report.non_finite, report.total_non_finite), (0, bad));
        }
    }

    fn written_state_continues_a_run(new) {
        let mut original = trained(new(every_rule(37)), 3);
        let mut copy = new(every_rule(37)).unwrap();
        for (id, _) in tensors(&original) {
            let weights = pollster::block_on(original.read_weights_async(id)).unwrap();
            copy.write_weights(id, &weights).unwrap();
            copy.write_state(id, &original.read_state(id).unwrap()).unwrap();
        }
        step_with(&mut original, &[0.5; 37]);
        step_with(&mut copy, &[0.5; 37]);
        Snapshot::of(&original).assert_within(&Snapshot::of(&copy), ());
    }
}
