//! Muon's iteration is right for any matrix, and its batches are small in number and in memory.

use fusestep::*;

use crate::runs::*;
use crate::support::{gpu, gpu_with, on_both};

fn of_rank(rank: usize, [rows, columns]: [usize; 2]) -> Vec<f32> {
    let (left, right) = (uniform(1, (rows * rank) as u64), uniform(2, (columns * rank) as u64));
    let term = |at: usize, k| left[at / columns * rank + k] * right[at % columns * rank + k];
    (0..rows * columns).map(|at| (0..rank).map(|k| term(at, k)).sum()).collect()
}

fn matrices(group: impl Into<Group>, shapes: &[[usize; 2]]) -> Description {
    let mut description = Description::new(group);
    for (index, shape) in shapes.iter().enumerate() {
        description.add_tensor(Tensor::new(index.to_string(), shape));
    }
    description
}

/// The first step of weights that start at zero.
fn update<B: Backend>(optimizer: Result<Optimizer<B>>, grads: &[f32]) -> Vec<f32> {
    let mut optimizer = optimizer.unwrap();
    let id = optimizer.find("0").unwrap();
    optimizer.write_grads(id, grads).unwrap();
    optimizer.step().unwrap();
    optimizer.read_weights(id).unwrap()
}

/// In the Frobenius norm, as a share of `expected`. A NaN gives NaN.
fn error(got: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    let gap = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
    gap / norm(&mut expected.iter().copied()).max(1e-300)
}

on_both! {
    fn any_gradient_gives_the_step_of_the_iteration_in_f64(new) {
        for shape @ [rows, columns] in [[1, 1], [1, 9001], [7, 1], [5, 9], [150, 33], [101, 110], [98, 200]] {
            let len = rows * columns;
            let sized = |size: f32| uniform(3, len as u64).iter().map(|draw| draw * size).collect::<Vec<_>>();
            for (name, eps, grads) in [
                ("random", 1e-7, sized(1.0)),
                ("zero", 1e-7, sized(0.0)),
                ("zero without eps", 0.0, sized(0.0)),
                ("huge", 1e-7, sized(3e38)),
                ("below eps", 1e-7, sized(1e-25)),
                ("tiny without eps", 0.0, sized(1e-30)),
                ("constant", 1e-7, vec![0.3; len]),
                ("rank one", 1e-7, of_rank(1, shape)),
                ("rank three", 1e-7, of_rank(3, shape)),
            ] {
                let description = matrices(Muon { lr: 1.0, eps, ..Muon::default() }, &[shape]);
                let expected = update(Reference::new(description.clone()), &grads);
                let error = error(&update(new(description), &grads), &expected);
                assert!(error < 1e-3, "{name} {shape:?} is {error} off");
            }
        }
    }

    fn any_number_of_steps_matches_the_reference(new) {
        for ns_steps in [0, 1, 2, 3, 4, 6, 10] {
            let muon = Muon { lr: 0.1, ns_steps, ..Muon::default() };
            let description = matrices(muon, &[[9, 30], [30, 9], [10, 10]]);
            assert_matches(&trained(new(description.clone()), 3), &trained(Reference::new(description), 3));
        }
    }

    fn matrices_and_the_rest_share_one_step(new) {
        for precision in [F32, Precision::BF16, Precision::COMPACT] {
            let adamw = Group::new(AdamW { lr: 0.01, ..AdamW::default() }).precision(precision);
            let mut description = matrices(adamw, &[[20, 8], [8, 20], [20, 8], [40, 1700]]);
            description.options = StepOptions { statistics: true, ..all_kernels() };
            let [embedding, bias, kernel] = [("embedding", &[50, 32][..]), ("bias", &[8]), ("kernel", &[6, 3, 3, 3])]
                .map(|(name, shape)| description.add_tensor(Tensor::new(name, shape)));
            let muon = description.use_muon(Muon { lr: 0.02, ..Muon::default() }, &["embed"]).unwrap();
            let groups = [embedding, bias, kernel].map(|id| description.tensor(id).unwrap().group);
            assert_eq!(groups, [GroupId::default(), GroupId::default(), muon]);
            assert_eq!(description.group(muon).unwrap().precision.params, precision.params);

            let mut optimizer = trained(new(description.clone()), 4);
            let mut reference = trained(Reference::new(description), 4);
            assert_matches(&optimizer, &reference);
            // An overflow under either rule skips both.
            for id in [bias, kernel] {
                let before = Snapshot::of(&optimizer);
                feed(&mut optimizer, 4);
                let len = optimizer.description().tensor(id).unwrap().elements() as usize;
                optimizer.write_grads(id, &vec![f32::INFINITY; len]).unwrap();
                optimizer.step().unwrap();
                assert!(Snapshot::of(&optimizer).0 == before.0);
            }
            // A new iteration takes effect in the next step.
            let changed = Muon { lr: 0.02, ns_steps: 1, ..Muon::default() };
            let mut optimizer = trained(new(reference.description().clone()), 4);
            optimizer.set_rule(muon, changed).unwrap();
            reference.set_rule(muon, changed).unwrap();
            feed(&mut optimizer, 4);
            feed(&mut reference, 4);
            optimizer.step().unwrap();
            reference.step().unwrap();
            assert_matches(&optimizer, &reference);
        }
    }

    fn what_cannot_be_right_is_refused_by_name(new) {
        fn assert_refused<T>(result: Result<T>, words: &[&str]) {
            let message = result.err().expect("it is refused").to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
        let muon = Muon::default();
        for shape in [&[][..], &[4]] {
            let mut description = Description::new(muon);
            description.add_tensor(Tensor::new("bias", shape));
            assert_refused(new(description), &["bias", "muon", "adamw"]);
        }
        let diverging = Muon { ns_coefficients: (4.0, -1.0, 2.0), ..muon };
        assert_refused(new(matrices(diverging, &[])), &["ns_coefficients", "diverges"]);
        assert_refused(new(matrices(Muon { ns_steps: 100, ..muon }, &[])), &["ns_steps"]);
        assert_refused(new(matrices(Group::new(muon).precision(Precision::COMPACT), &[])), &["int8"]);
        assert_refused(matrices(AdamW::default(), &[[2, 2]]).use_muon(muon, &["wte"]), &["wte"]);
        assert_refused(matrices(AdamW::default(), &[]).use_muon(muon, &[]), &["no matrix"]);

        let mut optimizer = new(matrices(muon, &[[2, 3]])).unwrap();
        let id = optimizer.find("0").unwrap();
        assert_refused(optimizer.add_tensor(Tensor::new("bias", [3])), &["bias", "muon"]);
        assert_refused(optimizer.write_mask(id, Some(&[1, 0])), &["muon", "mask"]);
        assert_refused(optimizer.set_column_rates(id, Some(&[1.0; 3])), &["muon", "column rates"]);

        let first = GroupId::default();
        optimizer.replace_group(first, AdamW::default()).unwrap();
        optimizer.write_mask(id, Some(&[1, 0])).unwrap();
        assert_refused(optimizer.replace_group(first, muon), &["mask"]);
        optimizer.write_mask(id, None).unwrap();
        optimizer.set_column_rates(id, Some(&[1.0; 3])).unwrap();
        assert_refused(optimizer.replace_group(first, muon), &["column rates"]);
        optimizer.set_column_rates(id, None).unwrap();
        optimizer.add_tensor(Tensor::new("bias", [3])).unwrap();
        assert_refused(optimizer.replace_group(first, muon), &["bias"]);
        assert_eq!(optimizer.description().group(first).unwrap().rule.name(), "adamw");
    }
}

/// Its singular vectors are known, so no reference is needed. The products are cut among threads.
#[test]
fn a_large_matrix_of_rank_one_keeps_its_direction_on_the_cpu() {
    let muon = Muon { lr: 1.0, ..Muon::default() };
    let single = update(Reference::new(matrices(muon, &[[1, 1]])), &[1.0])[0];
    let grads = of_rank(1, [790, 1010]);
    let norm = grads.iter().map(|&grad| f64::from(grad).powi(2)).sum::<f64>().sqrt() as f32;
    let expected: Vec<_> = grads.iter().map(|grad| grad / norm * single).collect();
    let error =
        error(&update(CpuOptimizer::new(matrices(muon, &[[790, 1010]])), &grads), &expected);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn dispatches_follow_the_shapes_and_not_the_matrices() {
    let dispatches = |count| {
        let description = matrices(Muon::default(), &[[16, 16], [16, 64]].repeat(count));
        GpuOptimizer::new(gpu(), description).unwrap().dispatches().unwrap()
    };
    assert_eq!(dispatches(500), dispatches(1));
    assert!(dispatches(1) <= 2 + 2 * 22);
}

#[test]
fn gpt2_takes_few_operations_and_bounded_scratch_memory() {
    let shapes = [[768, 2304], [768, 768], [768, 3072], [3072, 768]].repeat(12);
    let rule = Rule::from(Muon::default());
    let operations = shapes.iter().map(|&[rows, columns]| rule.product_operations(rows, columns));
    assert!((690e9..700e9).contains(&(operations.sum::<u64>() as f64)));

    let mut optimizer = GpuOptimizer::new(gpu(), matrices(rule, &shapes)).unwrap();
    optimizer.dispatches().unwrap();
    let scratch = optimizer.held_bytes() - 12 * optimizer.description().elements();
    assert!((1 << 20..=256 << 20).contains(&scratch), "{scratch}");
}

#[test]
fn a_matrix_past_one_binding_is_refused_before_anything_changes() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() };
    let description = matrices(Muon::default(), &[[4, 4], [129, 128]]);
    let mut optimizer = trained(GpuOptimizer::new(&gpu_with(limits), description), 0);
    feed(&mut optimizer, 0);
    let before = Snapshot::of(&optimizer);
    let message = optimizer.step().unwrap_err().to_string();
    assert!(message.contains("\"1\"") && message.contains("binding"), "{message}");
    assert!(Snapshot::of(&optimizer).0 == before.0);
    optimizer.set_frozen(optimizer.find("1").unwrap(), true).unwrap();
    optimizer.step().unwrap();
}
