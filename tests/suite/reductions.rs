//! Rules that reduce over tensors, rows or columns are right in any shape, and stay batched.

use fusestep::*;

use crate::errors::refused;
use crate::rows::Resize;
use crate::runs::*;
use crate::support::{gpu, gpu_with, on_both};

fn by_row() -> Adam {
    Adam { lr: 0.01, row_moments: true, ..Adam::default() }
}

fn rules() -> [Rule; 3] {
    let lamb = Lamb { lr: 0.01, weight_decay: 0.1, ..Lamb::default() };
    [Adafactor::default().into(), lamb.into(), Adam { weight_decay: 0.1, ..by_row() }.into()]
}

fn with_shapes(group: impl Into<Group>, shapes: &[Vec<usize>]) -> Description {
    let mut description = Description::new(group);
    for (index, shape) in shapes.iter().enumerate() {
        description.add_tensor(Tensor::new(format!("{index}: {shape:?}"), shape));
    }
    description
}

/// Every small shape, and some that span the jobs, bands, strips and teams of both backends.
fn awkward_shapes() -> Vec<Vec<usize>> {
    let small = (0..64).map(|index| vec![1 + index / 16, 1 + index / 4 % 4, 1 + index % 4]);
    let large = [[2, 70_001], [1100, 132], [20_000, 5], [257, 1], [1, 257], [0, 3], [3, 0]];
    small.chain(large.map(Vec::from)).chain([vec![3, 300, 7], vec![77], vec![]]).collect()
}

on_both! {
    fn awkward_shapes_match_the_reference_and_repeat_exactly(new) {
        for rule in rules() {
            let description = with_shapes(rule, &awkward_shapes());
            let [first, second] = [(); 2].map(|()| trained(new(description.clone()), 3));
            assert_matches(&first, &trained(Reference::new(description), 3));
            Snapshot::of(&first).assert_within(&Snapshot::of(&second), rule);
        }
    }

    fn a_row_moment_is_the_mean_of_its_squared_gradients(new) {
        let rule = Adam { lr: 1.0, betas: (0.0, 0.5), eps: 0.0, ..by_row() };
        let (description, [id]) = describe(rule, StepOptions::default(), [&[3, 2]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_grads(id, &[1.0, 7.0, 9.0, 9.0, 2.0, -2.0]).unwrap();
        optimizer.write_mask(id, Some(&[1, 0, 1])).unwrap();
        optimizer.step().unwrap();
        for (got, expected) in optimizer.read_weights(id).unwrap().into_iter().zip([-0.2, -1.4, 0.0, 0.0, -1.0, 1.0]) {
            assert_close(got, expected, 1e-6);
        }
        assert_eq!(optimizer.read_state(id).unwrap().arrays["exp_avg_sq"], [12.5, 0.0, 2.0]);
        optimizer.resize(&[id], &[2, FRESH_ROW, 0, 0]).unwrap();
        assert_eq!(optimizer.read_state(id).unwrap().arrays["exp_avg_sq"], [2.0, 0.0, 12.5, 12.5]);
    }

    fn lamb_moves_by_its_rate_times_the_norm_of_the_weights(new) {
        let (description, [large, zero]) = describe(Lamb { lr: 0.5, ..Lamb::default() }, StepOptions::default(), [&[2], &[2]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_weights(large, &[30.0, 40.0]).unwrap();
        [large, zero].into_iter().for_each(|id| optimizer.write_grads(id, &[2.0, 0.0]).unwrap());
        optimizer.step().unwrap();
        let got = optimizer.read_weights(&[large, zero]).unwrap().concat();
        got.into_iter().zip([5.0, 40.0, -0.5, 0.0]).for_each(|(got, expected)| assert_close(got, expected, 2e-6));
    }

    fn extreme_gradients_keep_pooled_moments_finite(new) {
        let bare = Adafactor { eps: (Some(0.0), 0.0), ..Adafactor::default() };
        for rule in rules().into_iter().chain([bare.into()]) {
            let (description, [id]) = describe(rule, StepOptions::default(), [&[600, 260]]);
            let mut optimizer = trained(new(description), 0);
            let patterns: [fn(usize) -> f32; 4] = [
                |_| 0.0,
                |at| if at == 0 { f32::MAX } else { 1e-25 },
                |at| if at < 260 || at % 260 == 0 { -1e30 } else { 0.0 },
                |_| f32::MAX,
            ];
            for pattern in patterns {
                optimizer.write_grads(id, &Vec::from_iter((0..600 * 260).map(pattern))).unwrap();
                optimizer.step().unwrap();
                // A snapshot holds only finite values.
                assert!(!Snapshot::of(&optimizer).0.is_empty());
            }
        }
    }

    fn pooled_state_outlives_a_checkpoint_a_new_format_and_a_neighbour(new) {
        for rule in rules() {
            let narrow = Group::new(rule).precision(Precision { state: StateFormat::Bf16, ..F32 });
            let (description, [kept, gone]) = describe(narrow, StepOptions::default(), [&[700, 100], &[900, 90]]);
            let (original, mut bytes) = (trained(new(description.clone()), 2), Vec::new());
            original.save_to(&mut bytes, Weights::Owned).unwrap();
            let mut copy = new(description).unwrap();
            copy.load_from(&Checkpoint::from_bytes(bytes).unwrap(), LoadOptions::default()).unwrap();
            copy.replace_group(GroupId::default(), rule).unwrap();
            copy.remove_tensors(&[gone]).unwrap();
            let state = copy.read_state(kept).unwrap();
            assert_eq!(state, original.read_state(kept).unwrap());

            let mut reference = Reference::new(copy.description().clone()).unwrap();
            reference.write_weights(kept, &copy.read_weights(kept).unwrap()).unwrap();
            reference.write_state(kept, &state).unwrap();
            feed(&mut reference, 2);
            feed(&mut copy, 2);
            reference.step().and(copy.step()).unwrap();
            assert_matches(&copy, &reference);
        }
    }

    fn what_cannot_be_right_is_refused_by_name(new) {
        let matrix = |group: Group| new(describe(group, StepOptions::default(), [&[2, 32]]).0);
        refused!(matrix(Adam { amsgrad: true, ..by_row() }.into()), InvalidOption, "row_moments", "amsgrad");
        for rule in [Rule::from(by_row()), Adafactor::default().into()] {
            refused!(matrix(Group::new(rule).precision(Precision::COMPACT)), InvalidOption, "int8", rule.name());
        }
        let mut optimizer = matrix(Adafactor::default().into()).unwrap();
        let id = optimizer.find("t0").unwrap();
        refused!(optimizer.write_mask(id, Some(&[1, 0])), InvalidTensor, "adafactor", "mask");
        refused!(optimizer.resize(&[id], &[0]), InvalidTensor, "adafactor", "resize");
        let mut optimizer = matrix(by_row().into()).unwrap();
        refused!(optimizer.set_rule(GroupId::default(), Adam::default()), InvalidOption, "row moments");
    }
}

#[test]
fn pieces_shorter_than_a_row_add_up_and_a_pool_must_fit_a_binding() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() };
    let cramped = gpu_with(limits);
    let shapes = [vec![7, 5001], vec![5, 4004], vec![300, 61], vec![40_000]];
    for rule in rules() {
        let description = with_shapes(rule, &shapes);
        let optimizer = trained(GpuOptimizer::new(&cramped, description.clone()), 3);
        assert_matches(&optimizer, &trained(Reference::new(description), 3));
    }
    let mut optimizer =
        GpuOptimizer::new(&cramped, with_shapes(by_row(), &[vec![9000, 2]])).unwrap();
    refused!(optimizer.step(), TooLarge, "pooled moments", "[9000, 2]");
}

#[test]
fn a_thousand_matrices_and_vectors_take_at_most_eight_dispatches() {
    let shapes = Vec::from_iter((0..1000).map(|index| vec![8; 1 + index % 2]));
    for (rule, expected) in rules().into_iter().zip([8, 5, 5]) {
        let mut optimizer = GpuOptimizer::new(gpu(), with_shapes(rule, &shapes)).unwrap();
        assert_eq!(optimizer.dispatches().unwrap(), expected, "{rule:?}");
    }
}
